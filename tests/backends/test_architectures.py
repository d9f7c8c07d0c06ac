"""Every architecture equals the oracle, with exact curvature and with EK-FAC refined to convergence."""

import pytest
import torch

from architectures import ARCHITECTURES
from oracle import Oracle, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_scores_equal_the_oracle(client, name):
    module, train, loss, plain_loss = ARCHITECTURES[name]()
    oracle = Oracle(module, train, plain_loss, l2=0.01)
    expected = oracle.scores(train, damping=0.05)

    exact = client.register("exact", module, train, loss=loss, l2=0.01, damping=0.05, curvature="exact")
    assert exact.info.parameters == len(oracle.theta)
    assert_close(exact.scores(train), expected)

    factored = client.register("ekfac", module, train, loss=loss, l2=0.01, damping=0.05, curvature="ekfac")
    assert_close(factored.scores(train, refine=300), expected, 1e-4)
    assert all(top.converged and top.steps < 300 for top in factored.influence(train, refine=300))


@pytest.mark.parametrize("name", ["GPT-2", "BERT"])
@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_padding_changes_no_score(client, name, curvature):
    module, (inputs, targets), loss, _ = ARCHITECTURES[name]()
    targets = None if loss == "causal_lm" else targets
    model = client.register("padding", module, (inputs, targets), loss=loss, curvature=curvature)

    def scores(ids):
        ids = torch.tensor(ids)
        queries = {"input_ids": ids, "attention_mask": (ids > 0).long()}
        return model.scores((queries, None if targets is None else targets[: len(ids)]))[0]

    alone = scores([[3, 1, 4]])
    assert_close(scores([[3, 1, 4, 0, 0, 0, 0, 0]]), alone, 1e-4)
    assert_close(scores([[3, 1, 4, 0, 0, 0, 0, 0, 0], [1, 5, 9, 2, 6, 5, 3, 5, 8]]), alone, 1e-4)

    wider = {key: torch.nn.functional.pad(x, (0, 3)) for key, x in inputs.items()}
    model = client.register("padding", module, (wider, targets), loss=loss, curvature=curvature)
    assert_close(scores([[3, 1, 4]]), alone, 1e-3)


def test_a_recurrent_model_takes_other_lengths(client):
    module, train, loss, plain_loss = ARCHITECTURES["LSTM"]()
    query = torch.randint(11, (2, 9)), train[1][:2]
    model = client.register("lengths", module, train, loss=loss, damping=0.05)
    assert_close(model.scores(query), Oracle(module, train, plain_loss).scores(query, damping=0.05))
