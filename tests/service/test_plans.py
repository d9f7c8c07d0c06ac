"""A version's plan: made once, stored, and the same on any server."""

from dataclasses import replace

import pytest

from leaveout_server.plan import budgets
from oracle import assert_close
from samples import classification, mlp, trained
from servers import serving

TRAIN = classification(600, 20, 40)


@pytest.mark.parametrize(("width", "curvature", "precision"), [(4, "exact", "float64"), (400, "ekfac", "float32")])
def test_the_estimate_has_the_plan_that_is_built(client, width, curvature, precision):
    network = trained(mlp(20, width, 40), *TRAIN)
    plan = client.register("planned", network, TRAIN, loss="cross_entropy").info.plan
    assert plan == client.estimate(network, TRAIN, loss="cross_entropy").plan
    assert (plan.backend, plan.curvature, plan.precision) == ("graph", curvature, precision)
    assert (plan.fisher_samples, plan.eigenvalue_rows) == ((1, 600) if curvature == "ekfac" else (0, 0))


def test_a_version_keeps_its_plan_and_its_answers_under_other_budgets(tmp_path, monkeypatch):
    network, queries = trained(mlp(20, 400, 40), *TRAIN), (TRAIN[0][:3], TRAIN[1][:3])
    with serving(tmp_path) as (_, client):
        model = client.register("kept", network, TRAIN, loss="cross_entropy")
        plan, scores = model.info.plan, model.scores(queries)
    for name, value in {"FISHER_PRODUCTS": 0, "FACTOR_ROWS": 50, "EIGENVALUE_ROWS": 50}.items():
        monkeypatch.setattr(budgets, name, value)
    with serving(tmp_path, memory=2**29) as (_, client):  # and an empty cache
        assert_close(client.model("kept").scores(queries), scores, 1e-3)
        assert client.model("kept").info.plan == replace(plan, batch_bytes=2**26)
        assert client.register("new", network, TRAIN, loss="cross_entropy").info.plan.eigenvalue_rows == 50
