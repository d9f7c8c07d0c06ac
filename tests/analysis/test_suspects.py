"""Suspects are the labels that were made wrong, and the outliers that move a fit."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.preprocessing import scale

from architectures import Custom
from leaveout_server.index.kinds import INDEXES
from leaveout_server.index.sketch import SketchIndex
from leaveout_server.plan import budgets, planner
from oracle import assert_close
from samples import log_loss, logistic, mlp, refitted, regression, trained
from texts import language_model, sentences, tokenizer

X, TRUTH = (part[:600] for part in load_digits(return_X_y=True))
FLIPPED = np.arange(600) % 10 == 3
LABELS = np.where(FLIPPED, (TRUTH + np.random.default_rng(0).integers(1, 10, 600)) % 10, TRUTH)


@pytest.mark.parametrize("index", ["auto", "sketch"])
def test_a_network_that_has_memorised_wrong_labels(client, monkeypatch, index):
    if index == "sketch":
        monkeypatch.setattr(planner, "choose_index", lambda *_: SketchIndex.kind)
    network = trained(mlp(64, 64, 10, activation=torch.nn.ReLU), X / 16, LABELS, steps=300)
    found = client.register(index, network, (X / 16, LABELS), loss="cross_entropy", curvature="ekfac").suspects(60)
    losses = torch.nn.functional.cross_entropy(
        network(torch.tensor(X / 16).float()), torch.tensor(LABELS), reduction="none"
    )
    assert FLIPPED[found.rows].mean() > max(0.85, FLIPPED[losses.topk(60).indices].mean())
    assert (found.suggested == TRUTH[found.rows])[FLIPPED[found.rows]].mean() > 0.9
    assert found.targets.tolist() == LABELS[found.rows].tolist()
    assert 1 >= found.scores[0] >= found.scores[-1] >= 0


def test_an_estimator_suggests_labels_as_the_user_has_them(either_client):
    names = np.array(["odd", "even"])
    truth, labels = names[1 - TRUTH % 2], names[(1 - TRUTH % 2) ^ FLIPPED]
    model = either_client.register("parity", logistic(C=0.01).fit(X, labels), (X, labels), ids=np.arange(600) + 1000)
    found = model.suspects(40, with_rows=True)
    assert (found.suggested == truth[found.rows]).mean() > 0.9
    assert np.array_equal(found.data["input"], X[found.ids - 1000])
    assert len(model.suspects(10**6).rows) == 600


def test_weaker_opinions_do_not_outvote_a_linear_model(client):
    pixels, digits = load_digits(return_X_y=True)
    by_suspects = by_loss = 0
    for seed in range(5):
        random = np.random.default_rng(seed)
        chosen = random.permutation(len(digits))[:400]
        x, y = scale(pixels[:, ::2])[chosen], digits[chosen]
        y[:20] = (y[:20] + random.integers(1, 10, 20)) % 10
        estimator = logistic().fit(x, y)
        by_suspects += (client.register("outvoted", estimator, (x, y)).suspects(20).rows < 20).sum()
        by_loss += (np.argsort(-log_loss(estimator, x, y))[:20] < 20).sum()
    assert by_suspects >= max(by_loss - 2, 75)  # of 100; the two rankings differ by a row or so at the cut


def test_a_regressions_suspects_are_the_rows_that_the_others_predict_worst(client):
    x, y = regression(60, 2)
    x[[7, 8]], y[[7, 8]] = [[0, 0], [4, 4]], [1 + 2.5, 4 + 4 * np.cos(1) + 1 + 3]  # the worse one drags the fit along
    found = client.register("outliers", Ridge().fit(x, y), (x, y)).suspects(2)
    assert (found.measure, found.rows.tolist()) == ("loss", [8, 7])
    without = np.array([refitted(Ridge(), x, y, [row]).predict(x[[row]])[0] for row in (8, 7)])
    assert_close(found.suggested, without)
    assert_close(found.scores, (without - y[[8, 7]]) ** 2)
    assert np.abs(Ridge().fit(x, y).predict(x) - y).argmax() == 7


def test_a_suggestion_is_in_the_targets_unit(client):
    x, _ = regression(300, 2)
    y = np.r_[200, np.random.default_rng(0).poisson(np.exp(3 + x[1:, 0] / 3))]
    counts = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(x, y)
    found = client.register("counts", counts, (x, y)).suspects(1)
    assert_close(found.suggested, refitted(counts, x, y, [0]).predict(x[:1]), 1e-3)


def test_a_language_model_has_scores_but_no_suggestions(client):
    model = client.register("prose", language_model(), sentences(30), loss="causal_lm", tokenizer=tokenizer())
    found, loo = model.suspects(5), model.leave_one_out()
    assert found.suggested is None
    assert_close(found.scores, np.sort(loo.loo_loss - loo.loss)[:-6:-1])


@pytest.mark.parametrize("costly", [False, True], ids=["cheap", "costly"])
@pytest.mark.parametrize("task", ["language", "classes"])
def test_every_index_gives_the_same_suspects(client, monkeypatch, task, costly):
    network, train, options = {
        "language": (language_model(), sentences(30), {"loss": "causal_lm", "tokenizer": tokenizer()}),
        "classes": (mlp(64, 8, 10), (X[:30] / 16, LABELS[:30]), {"loss": "cross_entropy"}),
    }[task]
    if costly:
        monkeypatch.setattr(budgets, "HELD_OUT_ELEMENTS", -1)
    scores = []
    for kind in INDEXES.values():
        monkeypatch.setattr(planner, "choose_index", lambda *_, kind=kind: kind.kind)
        name, weights = f"suspects-{kind.kind}-{costly}", np.geomspace(0.1, 10, 30)
        model = client.register(name, network, train, weights=weights, curvature="ekfac", **options)
        assert model.info.index == kind.kind
        found = model.suspects(30)
        scores.append(found.scores[found.rows.argsort()])
    assert_close(scores[1:], [scores[0]] * 2, 1e-4)
    if task == "language" and costly:  # a row's score for its own loss, in which its weight counts once
        assert_close(scores[0], np.diag(model.scores(train)), 1e-3)


def several_labels(threshold=0):
    x = torch.randn(400, 10)
    y = (x @ torch.randn(10, 5) * 2 > threshold).float()
    places = torch.arange(20), torch.randint(5, (20,))
    y[places] = 1 - y[places]
    return x, y, "binary_cross_entropy", F.binary_cross_entropy_with_logits


def several_targets():
    x = torch.randn(400, 10)
    y = x @ torch.randn(10, 5) + torch.randn(400, 5)
    y[torch.arange(20), torch.randint(5, (20,))] += 5
    return x, y * torch.tensor([0.5, 1, 1, 1, 2]), "mse", F.mse_loss


def token_labels():
    x = torch.randn(400, 12, 10)
    y = (x @ torch.randn(10, 5)).argmax(2)
    y[:20, 0] = (y[:20, 0] + torch.randint(1, 5, (20,))) % 5
    return x, y.masked_fill(torch.arange(12) > torch.randint(5, 12, (400, 1)), -100), "cross_entropy", F.cross_entropy


@pytest.mark.parametrize(
    ("make", "widths"),
    [
        (several_labels, (10, 5)),
        (several_labels, (10, 32, 5)),
        (lambda: several_labels(threshold=9), (10, 5)),
        (several_targets, (10, 5)),
        (token_labels, (10, 5)),
    ],
    ids=["labels", "memorised labels", "rare labels", "targets", "tokens"],
)
def test_one_wrong_target_among_several_is_found_more_often_than_by_the_loss(client, make, widths):
    """The first 20 rows have one each."""
    by_suspects = by_loss = 0
    for _ in range(3):
        x, y, name, loss = make()
        network = Custom(lambda m, x: m.inner(x).movedim(-1, 1), inner=mlp(*widths))
        optimiser = torch.optim.Adam(network.parameters(), 0.05)
        for _ in range(150):
            optimiser.zero_grad()
            loss(network(x), y).backward()
            optimiser.step()
        found = client.register("several", network, (x, y), loss=name).suspects(20)
        assert found.measure == "surprise"
        by_suspects += (found.rows < 20).sum()
        losses = loss(network(x), y, reduction="none").sum(1) / (y != -100).sum(1)
        by_loss += int((losses.topk(20).indices < 20).sum())
    assert by_suspects > max(by_loss, 40)


def test_rows_without_a_label_are_neither_suspected_nor_watched(client):
    labels = np.where(np.arange(60) % 3, LABELS[:60], -100)
    model = client.register("unlabelled", mlp(64, 10), (X[:60] / 16, labels), loss="cross_entropy", damping=0.1)
    assert sorted(model.suspects().rows) == np.flatnonzero(labels >= 0).tolist()
    assert model.validate(groups=3, steps=5).actual.shape == (3, 15)
