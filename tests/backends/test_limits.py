"""Graphs that are too large, or that would harm the process, are refused with a leaveout error."""

import resource

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from architectures import ARCHITECTURES, Custom
from leaveout import InvalidArgument, ResourceExhausted
from leaveout.export import serialise
from leaveout.v1 import data_pb2
from leaveout.v1.graph_pb2 import Argument, ArgumentList, Graph, Node
from leaveout.wire import tensors
from leaveout_server.backends.graph import guard, limits, sizes
from leaveout_server.backends.graph.execution import Execution
from leaveout_server.backends.graph.network import GraphNetwork, run_rows
from leaveout_server.backends.graph.program import Program
from leaveout_server.passes.batches import Batch

HUGE, X, CPU = 2**20, Argument(input=0), torch.device("cpu")
ones, tensor = torch.ones, torch.tensor


@pytest.fixture
def capped():
    """If a limit fails, the test fails rather than the machine."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**32, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


class Built:
    """A graph written call by call. Tensors among the arguments become its weights."""

    def __init__(self):
        self.graph, self.weights = Graph(), {}

    def _argument(self, value):
        if isinstance(value, torch.Tensor):
            self.weights[name := str(len(self.weights))] = value
            return Argument(weight=name)
        if isinstance(value, list):
            return Argument(list=ArgumentList(items=map(self._argument, value)))
        return value if isinstance(value, Argument) else serialise._argument(value)

    def __call__(self, operator, *arguments, **keywords):
        name = operator if operator.startswith("python.") else f"aten.{operator}{'.default' * ('.' not in operator)}"
        named = {key: self._argument(value) for key, value in keywords.items()}
        self.graph.nodes.append(Node(operator=name, arguments=map(self._argument, arguments), keywords=named))
        self.graph.output.node = len(self.graph.nodes) - 1
        return Argument(node=self.graph.output.node)

    def program(self, device=CPU):
        return Program(self.graph, 1, self.weights, torch.float32, device, limits.LEAST_BUDGET)

    def run(self, rows=None, program=None):
        rows = ones(1, 2) if rows is None else rows
        batch = Batch([rows], None, ones(len(rows)), torch.arange(len(rows)), "row")
        return run_rows(program or self.program(), Execution(), self.weights, batch, [rows])


def built(write):
    graph = Built()
    write(graph)
    return graph


def first(g, results):
    return g("python.getitem", results, 0)


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("write", "what"),
    [
        (lambda g: g.graph.nodes.extend([Node()] * (limits.MOST_NODES + 1)), "nodes"),
        (lambda g: g("zeros", nested(limits.DEEPEST_NESTING + 1)), "lists inside each other"),
        (lambda g: g("cat", [X] * (limits.LONGEST_LIST + 1)), "items in one list"),
        (lambda g: g("einsum", "i" * (limits.LONGEST_TEXT + 1), [X]), "characters"),
    ],
)
def test_an_oversized_graph_is_refused_when_read(write, what):
    with pytest.raises(InvalidArgument, match=f"too many {what}"):
        built(write).program()


def test_arguments_and_kernel_calls_are_counted_over_the_whole_graph(monkeypatch):
    graph = built(lambda g: [g("sin", X) for _ in range(10)])
    monkeypatch.setattr(limits, "MOST_KERNEL_CALLS", 9)
    with pytest.raises(InvalidArgument, match="too many kernel calls"):
        graph.run()
    monkeypatch.setattr(limits, "MOST_ARGUMENTS", 9)
    with pytest.raises(InvalidArgument, match="too many arguments"):
        graph.program()


def column(g):
    return g("ones", [HUGE, 1])


OVERSIZED = {
    "zeros": lambda g: g("zeros", [HUGE, HUGE]),
    "an empty tensor with long axes": lambda g: g("zeros", [HUGE, HUGE, 0]),
    "empty": lambda g: g("empty.memory_format", [HUGE, HUGE]),
    "expand": lambda g: g("expand", X, [HUGE, HUGE, 2]),
    "repeat": lambda g: g("repeat", X, [HUGE, HUGE]),
    "repeat_interleave": lambda g: g("repeat_interleave.Tensor", tensor([2**62] * 4 + [1])),
    "pad": lambda g: g("pad", X, [HUGE] * 4),
    "upsample": lambda g: g("upsample_nearest2d.vec", ones(1, 1, 2, 2), None, [1e6, 1e6]),
    "arange": lambda g: g("arange.start_step", 0, 1, 1e-12),
    "eye": lambda g: g("eye", HUGE),
    "one_hot": lambda g: g("one_hot", tensor([0]), HUGE**2),
    "outer": lambda g: g("outer", ones(HUGE), ones(HUGE)),
    "broadcasting": lambda g: g("add.Tensor", column(g), ones(HUGE)),
    "linear": lambda g: g("linear", column(g), column(g)),
    "bilinear": lambda g: g("bilinear", column(g), column(g), ones(HUGE, 1, 1)),
    "indexing": lambda g: g("index.Tensor", ones(1, HUGE), [ones(HUGE).long() * 0]),
    "embedding": lambda g: g("embedding", ones(1, HUGE), ones(HUGE).long()),
    "patches": lambda g: g("conv1d", ones(1, 1, 2 * HUGE), ones(1, 1, HUGE)),
    "inside einsum": lambda g: g("einsum", "i,j,i,j->", [ones(HUGE)] * 4),
    "inside attention": lambda g: g("scaled_dot_product_attention", *[column(g)] * 3),
    "a computed size": lambda g: g("zeros", [g("python.pow", g("sym_size.int", X, 1), 40)]),
}


@pytest.mark.usefixtures("capped")
@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_tensor_is_refused_before_it_is_made(name):
    with pytest.raises(ResourceExhausted, match=r"a tensor of .* where the limit is 0\.25 GiB"):
        built(OVERSIZED[name]).run()


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(limits, "LEAST_BUDGET", 2**20)


@pytest.mark.usefixtures("small_budget")
def test_only_tensors_that_are_held_together_add_up():
    def parts(g):
        return (g("ones", [2**15]) for _ in range(20))

    assert built(lambda g: g("stack", [g("sum", part) for part in parts(g)])).run().sum() == 20 * 2**15
    with pytest.raises(ResourceExhausted, match="tensors that together take"):
        built(lambda g: g("stack", [g("sum", part) for part in list(parts(g))])).run()


@pytest.mark.usefixtures("small_budget")
def test_a_batch_that_is_too_large_asks_to_be_halved():
    graph = built(lambda g: g("repeat", X, [1, 2**13]))
    program = graph.program()
    assert len(graph.run(ones(1, 2), program)) == 1
    assert len(graph.run(ones(4, 2), program)) == 4
    with pytest.raises(torch.OutOfMemoryError):
        graph.run(ones(5, 2), program)


@pytest.mark.usefixtures("capped")
def test_a_size_that_comes_from_the_data_is_checked_every_time():
    graph = built(lambda g: g("zeros", [g("item", X)]))
    program = graph.program()
    assert graph.run(tensor([[3]]), program).shape == (1, 3)
    with pytest.raises(ResourceExhausted):
        graph.run(tensor([[2**40]]), program)


def lstm(g, x, layers=1):
    state, weights = ones(1, 1, 1), [ones(4, 1), ones(4, 1)]
    return first(g, g("lstm.input", x, [state, state], weights, False, layers, 0.0, False, False, False))


IMAGE = ones(1, 1, 1, 1)
HARMFUL = {
    "strides": (lambda g: g("as_strided", X, [9], [9]), "allow-list"),
    "a file": (lambda g: g("from_file", "weights"), "allow-list"),
    "unchecked indexing": (lambda g: g("_unsafe_index.Tensor", X, [tensor([9])]), "allow-list"),
    "an out overload": (lambda g: g("sin.out", X, out=X), "allow-list"),
    "a TorchScript overload": (lambda g: g("to.prim_dtype", X, 99), "allow-list"),
    "pieces counted by a tensor": (lambda g: g("tensor_split.tensor_indices_or_sections", X, X), "allow-list"),
    "an out keyword": (lambda g: g("empty.memory_format", [2], out=ones(2)), "keyword 'out'"),
    "a device by name": (lambda g: g("zeros", [2], device="meta"), "type Optional.Device"),
    "a dtype by number": (lambda g: g("_to_copy", X, dtype=12), "type Optional.ScalarType"),
    "a layout by number": (lambda g: g("zeros", [2], layout=1), "type Optional.Layout"),
    "a tensor as a size": (lambda g: g("zeros", [tensor(2)]), "'size'"),
    "getitem on a tensor": (lambda g: g("python.getitem", X, tensor([9])), "'items'"),
    "a repeated list": (lambda g: g("python.mul", [1], 2**40), "type number"),
    "a formatted string": (lambda g: g("python.mod", "%999999999d", 1), "type number"),
    "a tower of powers": (lambda g: g("zeros", [g("python.pow", g("python.pow", 9, 64), 64)]), "below 2"),
    "a huge exponent": (lambda g: g("zeros", [g("python.pow", 9, 2**62)]), "range"),
    "a size over zero": (lambda g: g("zeros", [g("python.floordiv", 1, 0)]), "by zero"),
    "an integer over zero": (lambda g: g("div.Tensor_mode", tensor([1]), 0, rounding_mode="trunc"), "ZeroDivision"),
    "a zero stride": (lambda g: g("conv2d", IMAGE, IMAGE, None, [0, 0]), "'stride'"),
    "a computed zero stride": (lambda g: g("conv2d", IMAGE, IMAGE, None, [g("python.sub", 1, 1)]), "'stride'"),
    "a factor whose square overflows": (lambda g: g("pixel_shuffle", IMAGE, 2**32), "'upscale_factor'"),
    "an unknown mode": (lambda g: g("grid_sampler", IMAGE, ones(1, 1, 1, 2), 7, 0, False), "'interpolation_mode'"),
    "a window of padding": (lambda g: g("max_pool2d", IMAGE, [2, 2], [1, 1], [1, 1], [2, 2]), "dilation"),
    "a scale unlike the size": (lambda g: g("upsample_nearest2d", IMAGE, [4, 4], 1e-9, 1e-9), "does not resize"),
    "no indices": (lambda g: g("index_put", X, [None] * 4, X), "needs 1 to 2 indices"),
    "an index into nothing": (lambda g: g("index_select", ones(0), 0, tensor([0])), "empty axis"),
    "too few class weights": (lambda g: g("nll_loss", X, tensor([1]), ones(1)), "invalid for input of size 1"),
    "too few values": (lambda g: g("masked_scatter", X, tensor([True, True]), ones(1)), "more places"),
    "a quantile above 1": (lambda g: g("quantile", X, tensor(2.0)), "quantile is outside"),
    "negative repeats": (lambda g: g("repeat_interleave.Tensor", tensor([2, -1]), output_size=1), "0 or more"),
    "endless differences": (lambda g: g("diff", ones(HUGE), HUGE), "'n'"),
    "endless padding": (lambda g: g("max_pool2d", IMAGE, [2**24] * 2, [1, 1], [2**23] * 2), "'padding'"),
    "endless sections": (lambda g: first(g, g("tensor_split.sections", X, 2**40)), "'sections'"),
    "endless pieces": (lambda g: first(g, g("unbind.int", ones(HUGE))), "too many pieces"),
    "endless steps": (lambda g: lstm(g, ones(HUGE, 1, 1)), "steps of a sequence"),
    "endless layers": (lambda g: lstm(g, ones(1, 1, 1), 2**40), "numbers of layers"),
    "no layers": (lambda g: lstm(g, ones(1, 1, 1), 0), "numbers of layers"),
    "an error that only mentions CUDA": (lambda g: g("linalg_svdvals", ones(2, 2), driver="gesvd"), "driver="),
    "too many axes": (lambda g: g("ones", [1] * 40), "too many axes"),
}


@pytest.mark.usefixtures("capped")
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", HARMFUL)
def test_a_harmful_call_is_refused(name, rows):
    write, reason = HARMFUL[name]
    with pytest.raises(InvalidArgument, match=reason):
        built(write).run(ones(rows, 2))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_truncating_division_survives_the_least_integer(dtype):
    least = torch.iinfo(dtype).min
    x, other = tensor([least, 7, -7, 7, -7], dtype=dtype), tensor([-1, 2, 2, -2, -2], dtype=dtype)
    quotients = built(lambda g: g("div.Tensor_mode", x, other, rounding_mode="trunc")).run()
    assert quotients.tolist() == [[least, 3, -3, -3, 3]]


def test_masked_scatter_and_quantile_equal_pytorchs():
    x, mask, shares = torch.randn(2, 3), tensor([True, False, True]), tensor([0.0, 0.3, 1.0])
    assert built(lambda g: g("masked_scatter", x, mask, -x)).run()[0].equal(x.masked_scatter(mask, -x))
    assert built(lambda g: g("quantile", x, shares, 1)).run()[0].equal(x.quantile(shares, 1))


def test_a_new_tensor_is_made_on_the_programs_device():
    graph = built(lambda g: g("zeros", [2], pin_memory=True))
    assert graph.run(program=graph.program(torch.device("meta"))).is_meta


def test_groups_must_divide_the_filters():
    graph = built(lambda g: g("conv1d", X, ones(4, 1, 1), None, [1], [0], [1], 3))
    with pytest.raises(InvalidArgument, match="3 groups"):
        GraphNetwork(graph.program(), graph.weights, ["0"])


def test_a_tensor_with_a_long_shape_is_refused_before_the_shape_is_multiplied():
    with pytest.raises(InvalidArgument, match="20,000 axes"):
        tensors.decode(data_pb2.Tensor(shape=[2**62] * 20_000))


def test_packed_booleans_become_0_or_1():
    flags = tensors.decode(data_pb2.Tensor(dtype=data_pb2.D_TYPE_BOOL, packed=bytes([0, 1, 7])))
    assert flags.dtype == bool and flags.tobytes() == bytes([0, 1, 1])


def attending():
    def forward(m, ids):
        x = m.table(ids)
        return m.head(F.scaled_dot_product_attention(x, x, x).mean(1))

    module = Custom(forward, table=nn.Embedding(5, 2), head=nn.Linear(2, 3))
    return module, (torch.randint(5, (4, 3)), torch.arange(4) % 3)


def test_a_query_of_a_million_tokens_is_refused(client):
    module, train = attending()
    model = client.register("long", module, train, loss="cross_entropy", damping=0.1)
    with pytest.raises(ResourceExhausted, match="shorten the row"):
        model.scores((torch.zeros(1, 10**6, dtype=torch.int64), train[1][:1]))
    assert model.scores(train).shape == (4, 4)


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("role", ["loss", "measure"])
def test_losses_and_measures_have_the_same_limits(client, monkeypatch, role):
    def spread(outputs, targets):
        return outputs[:, :1, None].expand(-1, 2**10, 2**10).sin().mean()

    # The client runs the function too, so the budget shrinks rather than the tensor growing.
    monkeypatch.setattr("leaveout_server.backends.graph.program.Guard", lambda budget, *rest: guard.Guard(0, *rest))
    train = torch.randn(4, 2), torch.randn(4, 3)
    options = {"loss": spread} if role == "loss" else {"loss": "mse", "measures": {"spread": spread}}
    with pytest.raises(ResourceExhausted, match="the graph needs a tensor of"):
        client.register("spread", nn.Linear(2, 3), train, damping=0.1, **options).scores(train, measure="spread")


@pytest.mark.parametrize("name", ["GPT-2", "BERT"])
def test_only_a_new_length_is_guarded_and_without_the_meta_device(client, monkeypatch, name):
    module, (inputs, targets), loss, _ = ARCHITECTURES[name]()
    targets = None if loss == "causal_lm" else targets
    model = client.register("guarded", module, (inputs, targets), loss=loss, curvature="ekfac")
    meters, kernels = [], []
    monkeypatch.setattr(guard, "_push_mode", lambda meter, push=guard._push_mode: (meters.append(meter), push(meter)))
    monkeypatch.setattr(guard, "formula", lambda kernel: kernels.append(kernel) or sizes.formula(kernel))
    ids = torch.arange(1, 9)[None]
    query = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, None if targets is None else targets[:1]
    model.scores(query)
    assert len(meters) == 1 and kernels
    assert [x for x in set(kernels) if getattr(sizes.formula(x), "func", None) is sizes._on_meta] == []
    model.scores(({**query[0], "input_ids": ids.flip(1)}, query[1]))
    assert len(meters) == 1
