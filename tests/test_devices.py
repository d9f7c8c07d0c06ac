"""The same code on another device."""

import subprocess
import sys

import pytest
import torch

import leaveout
from architectures import ARCHITECTURES
from leaveout_server.passes.rows import Rows
from leaveout_server.plan import planner
from leaveout_server.runtime.scheduler import compute_thread
from oracle import assert_close
from samples import classification, logistic, mlp

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")

CASES = {
    **{name: lambda make=make: make()[:3] for name, make in ARCHITECTURES.items()},
    "optimum": lambda: (logistic().fit(*classification(classes=3)), classification(classes=3), None),
    "row space": lambda: (logistic(solver="newton-cg").fit(*classification(20, 600)), classification(20, 600), None),
    "shortlist": lambda: (mlp(40, 60, 3), classification(500, 40, 3), "cross_entropy"),
}


def last_parameter(module):
    if not isinstance(module, torch.nn.Module):
        return "coef"
    return [name for name, parameter in module.named_parameters() if parameter.requires_grad][-1]


def answers(client, name, curvature, index=None):
    torch.manual_seed(0)
    module, train, loss = CASES[name]()
    model = client.register("device", module, train, loss=loss, curvature=curvature)
    assert (model.info.curvature, model.info.index) == (curvature, index or model.info.index)
    return [
        model.scores(train, rows=[1, 2, 5]),
        model.scores(train, aggregate=True, refine=2),
        [top.scores for top in model.influence(train, top_k=3, select="positive")],
        *(model.leave_one_out([0, 3], method=method).loo_loss for method in ("auto", "first_order", "newton")),
        model.without([0, 3], train).change,
        model.score_new(train, train, aggregate=True),
        model.suspects(3).scores,
        model.validate(groups=3, group_size=1, steps=2).predicted,
        [model.smallest_flip(None, measure=leaveout.Parameter(last_parameter(module)), max_rows=2).after],
    ]


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
@pytest.mark.parametrize("name", ["optimum", "row space", "shortlist", "LSTM", "GPT-2", "grouped convolution"])
def test_no_tensor_is_made_on_the_default_device(name, curvature):
    """With `meta` as the default, a tensor that ignores the engine's device fails as it would on a GPU."""
    with leaveout.local(device="cpu") as client:
        expected = answers(client, name, curvature)
    compute_thread().run(lambda: torch.set_default_device("meta"))
    try:
        with leaveout.local(device="cpu") as client:
            for found, wanted in zip(answers(client, name, curvature), expected, strict=True):
                assert_close(found, wanted, 1e-4)
    finally:
        compute_thread().run(lambda: torch.set_default_device(None))


METHODS = [("exact", "whole"), ("exact", "factored"), ("ekfac", "whole"), ("ekfac", "factored"), ("ekfac", "sketch")]
# Without a GPU the same comparison still runs, against other batches on the CPU, in which each method meets one model.
ON_THE_CPU = zip(["optimum", "grouped convolution", "GPT-2", "shortlist", "LSTM"], METHODS, strict=True)
# Row space is a form of exact curvature. With EK-FAC, rounding would choose most of that model's eigenvectors.
ON_A_GPU = [(name, method) for name in CASES for method in METHODS if name != "row space" or method[0] == "exact"]
COMPARISONS = [
    *(pytest.param("cuda", name, *method, marks=needs_gpu) for name, method in ON_A_GPU),
    *(("cpu", name, *method) for name, method in ON_THE_CPU),
]


@pytest.mark.parametrize(("device", "name", "curvature", "index"), COMPARISONS)
def test_a_device_gives_the_cpus_answers(monkeypatch, device, name, curvature, index):
    monkeypatch.setattr(planner, "choose_index", lambda *_: index)
    with leaveout.local(device="cpu") as client:
        expected = answers(client, name, curvature, index)
    if device == "cpu":
        monkeypatch.setattr(Rows, "fitting", lambda rows, _: max(2, len(rows) // 3))
    with leaveout.local(device=device) as client:
        found = answers(client, name, curvature, index)
        assert client.model("device").info.device.startswith(device)
    for own, wanted in zip(found, expected, strict=True):
        assert_close(own, wanted, 1e-3 if curvature == "exact" else 1e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_bad_token_leaves_the_device_usable(device):
    module, train, loss, _ = ARCHITECTURES["LSTM"]()
    with leaveout.local(device="cpu") as client:
        expected = client.register("device", module, train, loss=loss).scores(train)
    with leaveout.local(device=device) as client:
        model = client.register("device", module.to(device), (train[0].to(device), train[1].to(device)), loss=loss)
        with pytest.raises(leaveout.InvalidArgument, match="token id"):
            model.scores((train[0] + 100, train[1]))
        assert_close(model.scores(train), expected, 1e-3)


def test_a_tuned_server_still_multiplies_in_float32():
    script = """
import torch
from leaveout_server.runtime import process
process.tune()
for shape in ((1, 900, 900), (700, 700, 700), (4000, 40, 300)):
    a, b = torch.randn(3, *shape[:2]), torch.randn(3, *shape[1:])
    for x, y in ((a, b), (a[0], b[0])):
        print(float(torch.dist(exact := x.double() @ y.double(), x @ y) / exact.norm()))
"""
    assert max(map(float, subprocess.check_output([sys.executable, "-c", script]).split())) < 1e-5
