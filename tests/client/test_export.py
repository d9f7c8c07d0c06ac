"""What exporting a module must keep, and what it must refuse."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leaveout
from architectures import ScaledGradient, bert
from oracle import Oracle, assert_close
from samples import classification, mlp

TRAIN = classification(10, classes=3)


class Wrapped(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.step = nn.Linear(4, 5), nn.Linear(5, 3), forward

    def forward(self, x):
        return self.step(self, x)


def stopped(m, x):
    hidden = m.first(x).tanh()
    with torch.no_grad():
        size = hidden.square().sum(1, keepdim=True)
    hidden = hidden * size + hidden.detach().sin()
    hidden[:, 0] = 2 * hidden[:, 1]
    return m.second(hidden)


def ragged(m, x):
    hidden = m.first(x)
    kept = torch.zeros_like(hidden)
    kept[hidden > 0] = hidden[hidden > 0].square()
    return m.second(kept)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.second(m.first(x.view(len(x), -1)).tanh()),
        lambda m, x: m.second(m.first(x).tanh()).squeeze(),
        lambda m, x: m.second(m.first(x).squeeze()).log_softmax(1),
        lambda m, x: {"logits": m.second(m.first(x))},
        lambda m, x: m.second(m.first(x) * torch.tensor([1.0, 2, 3, 4, 5])),
        lambda m, x: m.second(m.first(x).tanh() @ m.second.weight.T @ m.second.weight),
        stopped,
        ragged,
    ],
    ids=["len", "last squeeze", "inner squeeze", "dict", "constant", "mixed uses", "stopped gradients", "ragged"],
)
def test_ordinary_habits_equal_the_oracle(client, forward):
    module = Wrapped(forward)

    class AsBatch(Wrapped):
        def forward(self, x):
            result = forward(self, torch.cat([x, x]))
            return (result["logits"] if isinstance(result, dict) else result)[:1]

    plain = AsBatch(None)
    plain.load_state_dict(module.state_dict())
    model = client.register("habits", module, TRAIN, loss="cross_entropy", damping=0.1)
    assert_close(model.scores(TRAIN), Oracle(plain, TRAIN, F.cross_entropy).scores(TRAIN, damping=0.1))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.second(m.first(x) if x.sum() > -99 else x), "cannot be exported.*torch.where"),
        (lambda m, x: m.second(ScaledGradient.apply(m.first(x), -1)), "gradient of 'first.weight'.*autograd.Function"),
        (lambda m, x: m.second(m.first(x - x.mean(0))), "depend on the other rows"),
        (lambda m, x: m.second(F.dropout(m.first(x))), "random in evaluation mode"),
        (lambda m, x: (m.second(m.first(x)), x), "returns tuple; wrap it"),
        (lambda m, x: m.second(m.first(x)).sum(), "first axis must count the rows"),
        (lambda m, x: m.second(x), "fails on rows of torch.float32 \\[4\\]"),
        (lambda m, x: m.second(m.first(torch.special.bessel_j0(x))), "special_bessel_j0.* not on the server's allow"),
    ],
)
def test_what_cannot_be_scored_is_refused_with_its_cause(client, forward, message):
    with pytest.raises(leaveout.InvalidArgument, match=message):
        client.register("refused", Wrapped(forward), TRAIN, loss="cross_entropy")
    assert "refused" not in [info.name for info in client.models()]


def test_a_loss_that_holds_the_penalty_is_refused(client):
    network = mlp(4, 3)
    with pytest.raises(leaveout.InvalidArgument, match="pass it as l2"):
        client.register("penalty", network, TRAIN, loss=lambda o, t: F.cross_entropy(o, t) + network[0].weight.norm())


def test_the_callers_module_and_random_state_are_untouched(client):
    module = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3))
    module[0].requires_grad_(False)
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        client.register("untouched", module, TRAIN, loss="cross_entropy", parameters=["0.*", "3.bias"])
    assert all(part.training for part in module.modules())
    assert all(torch.equal(tensor, module.state_dict()[name]) for name, tensor in before.items())
    assert [(p.requires_grad, p.grad) for p in module.parameters()] == [(False, None)] * 2 + [(True, None)] * 4
    assert torch.equal(random_state, torch.get_rng_state())


class Branching(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.table, self.condition = nn.Embedding(9, 3), condition

    def forward(self, ids):
        return self.table(ids).mean(1) * (2 if self.condition(ids.shape[1]) else 1)


@pytest.mark.parametrize(
    ("condition", "accepted"),
    [
        (lambda n: True, range(1, 14)),
        (lambda n: n > 1, range(2, 14)),
        (lambda n: n > 4, range(5, 14)),
        (lambda n: n < 11, range(1, 11)),
        (lambda n: n == 9, range(1, 9)),
        (lambda n: n % 4 == 0, range(5, 8)),
    ],
)
def test_a_branch_on_length_is_right_or_refused(client, condition, accepted):
    module, train = Branching(condition), (torch.randint(9, (8, 6)), torch.randint(3, (8,)))
    model = client.register("branch", module, train, loss="cross_entropy", damping=0.1)
    oracle = Oracle(module, train, F.cross_entropy)
    for length in range(1, 14):
        query = torch.randint(9, (2, length)), train[1][:2]
        if length in accepted:
            assert_close(model.scores(query), oracle.scores(query, damping=0.1))
        else:
            with pytest.raises(leaveout.InvalidArgument, match="holds only for lengths"):
                model.scores(query)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_half_precision_weights_are_scored_in_full_precision(client, dtype, curvature):
    module, x = nn.Linear(4, 1).to(dtype), (torch.randn(100, 4) * 3).to(dtype)
    train = x, np.full(100, 15.0)
    model = client.register("half", module, train, loss="mse", damping=0.01, curvature=curvature)
    oracle = Oracle(module, train, lambda o, t: (o - t).square())
    assert_close(model.scores(train), oracle.scores(train, damping=0.01), 1e-4)


def test_threads_can_register_at_once(client):
    networks = [mlp(4, 3 + width, 3) for width in range(4)]
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda net: client.register("threads", net, TRAIN, loss="cross_entropy"), networks))
    assert [model.info.parameters for model in models] == [27, 35, 43, 51]
    assert torch.backends.mha.get_fastpath_enabled()


def test_an_adapters_trained_biases_are_scored(client):
    import peft

    base, train, loss, _ = bert()
    module = peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["query"], bias="all"))
    trained = module.get_nb_trainable_parameters()[0]
    assert client.register("biases", module.requires_grad_(False), train, loss=loss).info.parameters == trained
