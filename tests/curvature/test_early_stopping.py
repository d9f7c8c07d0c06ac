"""A linear model that stopped short of its minimum, against running the same training again."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return nn.Linear(64, 10), x.float() / 16, y, "cross_entropy"


def frozen_features():
    _, x, y, loss = digits()
    return nn.Sequential(nn.Linear(64, 48).requires_grad_(False), nn.ReLU(), nn.Linear(48, 10)), 4 * x, y, loss


def fading_columns():
    x = torch.randn(500, 100) / torch.arange(1, 101)
    return nn.Linear(100, 1), x, x @ torch.randn(100, 1) + 0.3 * torch.randn(500, 1), "mse"


@pytest.mark.parametrize(
    ("make", "optimiser", "rate", "steps", "curvature"),
    [
        (digits, torch.optim.Adam, 0.01, 100, "exact"),
        (digits, torch.optim.Adam, 0.01, 100, "ekfac"),
        (digits, torch.optim.Adam, 0.05, 100, "exact"),
        (digits, torch.optim.SGD, 0.5, 200, "exact"),
        (frozen_features, torch.optim.Adam, 0.01, 200, "exact"),
        (fading_columns, torch.optim.SGD, 0.1, 300, "exact"),
        (fading_columns, torch.optim.SGD, 0.1, 300, "ekfac"),
    ],
)
def test_leaving_rows_out_is_within_a_factor_of_two(client, make, optimiser, rate, steps, curvature):
    start, x, y, name = make()
    loss, (queries, x), (answers, y) = (
        getattr(F, name.replace("mse", "mse_loss")),
        x.tensor_split([50]),
        y.tensor_split([50]),
    )

    def fitted(removed):
        kept, module = torch.ones(len(x), dtype=torch.bool).index_fill(0, removed, False), copy.deepcopy(start)
        inputs, targets, stepper = x[kept], y[kept], optimiser(module.parameters(), rate)
        for _ in range(steps):
            stepper.zero_grad()
            loss(module(inputs), targets).backward()
            stepper.step()
        return module, loss(module(queries), answers, reduction="none").detach().flatten()

    module, before = fitted(torch.arange(0))
    model = client.register("probe", module, (x, y), loss=name, curvature=curvature)
    assert (model.info.regime, model.info.temperature) == ("proximal", 1)
    for at in before.topk(2).indices:
        query = queries[at, None], answers[at, None]
        group = next(model.influence(query, top_k=20, select="positive")).rows
        actual = float(fitted(torch.tensor(group))[1][at] - before[at])
        assert 0.5 < model.without(group, query).change[0] / actual < 2


def test_a_linear_model_near_its_minimum_is_hardly_damped(client):
    module, x, y, _ = fading_columns()
    best = torch.linalg.lstsq(F.pad(x, (0, 1), value=1), y).solution
    module.load_state_dict({"weight": 1.1 * best[:-1].T, "bias": best[-1]})
    info = client.register("near", module, (x, y), loss="mse").info
    assert info.regime == "proximal"
    assert info.damping < 1e-9
