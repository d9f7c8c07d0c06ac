"""EK-FAC, its defaults, and refinement."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leaveout_server.curvature import calibration, damping, ekfac
from leaveout_server.plan import budgets
from leaveout_server.solvers.conjugate_gradients import conjugate_gradients
from oracle import Oracle, assert_close, margin, squared_error
from samples import classification, mlp, regression, trained
from texts import language_model, sentences, tokenizer

TRAIN, QUERIES = classification(60, classes=3), classification(5, classes=3, seed=1)


def plain_ekfac_scores(network, added):
    """EK-FAC for an MLP, from the textbook: Kronecker bases, then the true curvature's diagonal in them."""
    oracle = Oracle(network, TRAIN, F.cross_entropy)
    matrix, inverse = oracle.gauss_newton(), torch.zeros(len(oracle.theta), len(oracle.theta), dtype=torch.float64)
    places, hidden = oracle.named(torch.arange(len(oracle.theta))), torch.as_tensor(TRAIN[0])
    for number, layer in enumerate(oracle.module):
        if isinstance(layer, nn.Linear):
            inputs, biases = F.pad(hidden, (0, 1), value=1), places[f"{number}.bias"]
            factors = matrix[biases][:, biases], inputs.T @ inputs
            basis = torch.kron(*(torch.linalg.eigh(factor).eigenvectors.contiguous() for factor in factors))
            own = torch.cat([places[f"{number}.weight"], biases[:, None]], 1).flatten()
            eigenvalues = (basis.T @ matrix[own][:, own] @ basis).diagonal()
            inverse[own[:, None], own] = basis / (eigenvalues + added) @ basis.T
        hidden = layer(hidden).detach()
    return oracle.gradients(F.cross_entropy, QUERIES) @ inverse @ oracle.gradients(F.cross_entropy, TRAIN).T / 60


def test_before_its_corrections_it_is_textbook_ekfac(client, monkeypatch):
    monkeypatch.setattr(damping, "calibrate", lambda objective, inverse, added: inverse)
    network = trained(mlp(4, 6, 5, 3), *TRAIN)
    model = client.register("plain", network, TRAIN, loss="cross_entropy", curvature="ekfac", damping=0.01, l2=0.02)
    assert (model.info.curvature, model.info.regime, model.info.temperature) == ("ekfac", "proximal", 1)
    assert_close(model.scores(QUERIES), plain_ekfac_scores(network, 0.03), 1e-3)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("task", ["language", "regression"])
def test_giving_the_default_damping_gives_the_default_scores(client, task):
    network, train, options = {
        "language": (language_model(), sentences(60, longest=12), {"loss": "causal_lm", "tokenizer": tokenizer()}),
        "regression": (mlp(4, 30, 30, 1), regression(100), {"loss": "mse"}),
    }[task]
    default = client.register("default", network, train, curvature="ekfac", **options)
    given = client.register("given", network, train, curvature="ekfac", damping=default.info.damping, **options)
    assert any("scaled by 0." in note for note in given.info.notes)
    assert distance(given.scores(train), default.scores(train)) < 0.01


def wide_mlp():
    x, y = classification(2000, 40, 4)
    return trained(mlp(40, 128, 96, 4, activation=nn.ReLU), x, y), x, y


def sampled_cnn():
    """Its 40 classes make the Fisher matrix a random estimate."""
    network = nn.Sequential(nn.Conv1d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 40))
    x, y = classification(300, 8, 40)
    return trained(network, x[:, None], y), x[:, None], y


def copied_rows():
    x, y = classification(30, 8, 40)
    return mlp(8, 10, 40), np.tile(x, (10, 1)), np.tile(y, 10)


@pytest.mark.parametrize("make", [wide_mlp, sampled_cnn, copied_rows])
def test_the_order_of_the_rows_changes_no_score(client, monkeypatch, make):
    network, x, y = make()
    if make is not wide_mlp:  # as for a model so large that a sample stands for its rows
        sampling = {"FISHER_PRODUCTS": 0, "FACTOR_ROWS": 100, "EIGENVALUE_ROWS": 100}
        for name, value in sampling.items():
            monkeypatch.setattr(budgets, name, value)
    order, options = np.random.default_rng(0).permutation(len(y)), {"loss": "cross_entropy", "curvature": "ekfac"}
    plain, shuffled = (client.register("order", network, rows, **options) for rows in ((x, y), (x[order], y[order])))
    assert distance(shuffled.scores((x[:20], y[:20])), plain.scores((x[:20], y[:20]))[:, order]) < 0.01


def test_other_random_draws_change_an_mlps_scores_little(client, monkeypatch):
    network, x, y = wide_mlp()
    first = client.register("first", network, (x, y), loss="cross_entropy").scores((x[:20], y[:20]))
    signs = calibration.seeded_signs
    monkeypatch.setattr(calibration, "seeded_signs", lambda seeds, *rest: signs(seeds + 1, *rest))
    second = client.register("second", network, (x, y), loss="cross_entropy").scores((x[:20], y[:20]))
    assert 1e-4 < distance(second, first) < 0.05


@pytest.mark.parametrize(("widths", "curvature"), [((4, 20, 3), "exact"), ((4, 300, 300, 3), "ekfac")])
def test_auto_chooses_by_cost(client, widths, curvature):
    assert (
        client.register("auto", mlp(*widths), classification(3000, classes=3), loss="cross_entropy").info.curvature
        == curvature
    )


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_the_reported_defaults_define_the_scores(client, curvature):
    network = trained(mlp(4, 12, 3), *TRAIN)
    model = client.register("defaults", network, TRAIN, loss="cross_entropy", curvature=curvature)
    heat = model.info.temperature
    assert 1 < heat < 2
    oracle = Oracle(network, TRAIN, lambda logits, labels: heat**2 * F.cross_entropy(logits / heat, labels))
    expected = oracle.scores(QUERIES, F.cross_entropy, damping=model.info.damping)
    assert_close(model.scores(QUERIES, refine=100), expected, 1e-4)
    # Unrefined, the size must hold as well as the order.
    found = model.scores(QUERIES)
    assert 0.7 < (found * expected).sum() / (found * found).sum() < 1.4
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.8

    loo = model.leave_one_out(method="first_order")
    assert_close(loo.loss, oracle.values(F.cross_entropy, TRAIN, oracle.theta), 1e-5)
    assert_close(loo.loo_loss - loo.loss, np.diag(model.scores(TRAIN)), 1e-4)


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_default_scores_follow_the_losss_unit(client, curvature):
    network, train = mlp(4, 8, 1), regression()
    scores = [
        client.register(
            "unit", network, train, loss=lambda o, t, k=k: k * squared_error(o, t), curvature=curvature
        ).scores(train)
        for k in (1, 1e4)
    ]
    assert_close(scores[1], 1e4 * scores[0], 1e-2)


@pytest.mark.parametrize("loss", ["cross_entropy", lambda o, t: 2 * F.cross_entropy(o, t)], ids=["built in", "custom"])
def test_sampling_many_outputs_agrees_with_the_exact_fisher(client, monkeypatch, loss):
    monkeypatch.setattr(ekfac, "WIDEST_SIDE", 100)  # or the two would differ in their bases as well
    monkeypatch.setattr(damping, "calibrate", lambda objective, inverse, added: inverse)  # and in their corrections
    network, train = mlp(4, 6, 300), (np.random.default_rng(0).normal(size=(600, 4)), np.arange(600) % 300)
    options = {"loss": loss, "curvature": "ekfac", "damping": 1e-3}
    sampled = client.register("sampled", network, train, **options)
    assert "seeded sample" in sampled.info.notes[0]
    monkeypatch.setattr(budgets, "FEW_OUTPUTS", 1000)
    exact = client.register("unsampled", network, train, **options)
    assert "is exact" in exact.info.notes[0]
    found, expected = sampled.scores(QUERIES), exact.scores(QUERIES)
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_a_very_wide_layer_gets_a_diagonal_factor(client):
    x, y = torch.randn(40, 8), torch.randint(50000, (40,))
    model = client.register("wide", nn.Linear(8, 50000), (x, y), loss="cross_entropy")
    assert "weight is 50000 wide, so its output factor is diagonal" in model.info.notes
    assert [top.rows[0] for top in model.influence((x[:5], y[:5]), select="positive")] == [0, 1, 2, 3, 4]
    loo = model.leave_one_out([0, 1])
    assert (loo.loo_loss > loo.loss).all()


def test_too_few_steps_show_in_the_residual(client):
    network = trained(mlp(4, 10, 10, 3), *TRAIN)
    model = client.register("stiff", network, TRAIN, loss="cross_entropy", curvature="ekfac", damping=1e-3)
    expected = Oracle(network, TRAIN, F.cross_entropy).scores(QUERIES, damping=1e-3)
    assert next(model.influence(QUERIES)).residual is None
    few, many = (next(model.influence(QUERIES, refine=steps)) for steps in (2, 5000))
    assert (few.steps, few.converged, many.converged) == (2, False, True)
    assert few.residual > 0.01 > 1e-5 >= many.residual
    assert many.steps < 200
    errors = [np.linalg.norm(model.scores(QUERIES, refine=steps) - expected) for steps in (1, 4, 16, 64)]
    assert errors == sorted(errors, reverse=True)


def test_conjugate_gradients_survive_a_singular_matrix_and_tiny_targets():
    matrix = torch.diag(torch.tensor([1e6, 1, 1e-6, 0]))
    targets = torch.tensor([[1.0, 1, 1, 0], [0, 0, 0, 0], [1e-30, 1e-30, 0, 0], [0, 0, 0, 1]])
    solution = conjugate_gradients(lambda x, _: x @ matrix, lambda x: x.clone(), targets, 100)
    assert solution.converged.tolist() == [True, True, True, False]
    assert solution.residuals[3] == 1
    expected = torch.tensor([[1e-6, 1, 1e6, 0], [0, 0, 0, 0], [1e-36, 1e-30, 0, 0], [0, 0, 0, 0]])
    torch.testing.assert_close(solution.vectors, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("method", ["newton", "refit"])
def test_explicit_methods_equal_those_with_exact_curvature(client, method):
    network, options = trained(mlp(4, 6, 3), *TRAIN), {"loss": "cross_entropy", "damping": 0.3}
    exact, factored = (client.register("methods", network, TRAIN, curvature=c, **options) for c in ("exact", "ekfac"))
    expected, found = (model.leave_one_out(range(10), method=method) for model in (exact, factored))
    assert set(found.method) == {method}
    assert_close(found.loo_loss - found.loss, expected.loo_loss - expected.loss, 5e-3)
    expected, found = (model.without([1, 2, 3], QUERIES, method=method) for model in (exact, factored))
    assert_close(found.change, expected.change, 5e-3)


def test_defaults_track_real_retraining(client):
    """A network trained well, though not to a minimum, against warm refits with the same penalty."""
    train = classification(150, classes=3)
    oracle = Oracle(mlp(4, 4, 3), train, F.cross_entropy, 0.02)
    network = oracle.train_to_minimum().float()
    with torch.no_grad():
        network[0].bias += 0.02
    model = client.register("retrained", network, train, loss="cross_entropy", l2=0.02, curvature="ekfac")

    group = next(model.influence(QUERIES, measure="margin", select="negative", top_k=8)).rows
    actual = np.subtract(
        *(oracle.values(margin, QUERIES, at) for at in (oracle.refit(oracle.without(group)), oracle.theta))
    )
    effect = model.without(group, QUERIES, measure="margin")
    assert effect.method == "refined_step"
    assert np.linalg.norm(effect.change - actual) < 0.4 * np.linalg.norm(actual)

    loo = model.leave_one_out(group[:4])
    after = [oracle.values(F.cross_entropy, train, oracle.refit(oracle.without([row])))[row] for row in loo.rows]
    assert set(loo.method) == {"capped_newton"}
    ratios = (loo.loo_loss - loo.loss) / (after - oracle.values(F.cross_entropy, train, oracle.theta)[loo.rows])
    assert ((ratios > 0.5) & (ratios < 2)).all()
