"""Callers that have only the protos, or only reflection, get the Python client's numbers."""

import json
import re

import numpy as np
import pytest
from sklearn.datasets import load_iris

import leaveout
from deploy.programs import ROOT, program, run
from samples import logistic
from servers import serving

QUERY = np.array([[6.0, 2.7, 5.1, 1.6]])


def registered(client):
    iris = load_iris()
    train = iris.data, iris.target_names[iris.target]
    return client.register("iris", logistic().fit(*train), train)


@pytest.fixture(scope="module")
def model(remote):
    with leaveout.Client(remote.address) as client:
        yield registered(client)


@pytest.fixture
def node():
    if not (ROOT / "examples/node/node_modules").exists():
        pytest.skip("the packages of examples/node are not installed; run .ci/tools")
    return "node", ROOT / "examples/node/ask.js", "iris", *QUERY[0]


def test_grpcurl_as_documented(remote, model):
    program("grpcurl")
    commands = re.findall(r"^grpcurl .*?Service/\w+$", (ROOT / "docs/grpc.md").read_text(), re.DOTALL | re.MULTILINE)
    scored, left_out = (json.loads(run("sh", "-c", c.replace("127.0.0.1:50051", remote.address))) for c in commands)
    (top,) = model.influence((QUERY, ["versicolor"]), top_k=3)
    assert list(map(int, scored["results"][0]["rows"])) == top.rows.tolist()
    assert scored["results"][0]["scores"] == pytest.approx(top.scores, rel=1e-9)
    assert left_out["group"]["change"] == pytest.approx(model.without([70, 83], QUERY).change, rel=1e-9)


def test_node_example(node, remote, model):
    answer = json.loads(run(*node, env={"LEAVEOUT_ADDRESS": remote.address}))
    (top,) = model.influence(QUERY, top_k=3)
    assert (answer["measure"], answer["rows"]) == (top.measure, top.rows.tolist())
    expected = [top.value, *top.scores, *model.without(top.rows, QUERY).change]
    assert [answer["value"], *answer["scores"], answer["changeWithout"]] == pytest.approx(expected, rel=1e-9)


def test_node_example_sends_its_token(node, tmp_path):
    with serving(tmp_path, token="writer", read_token="reader") as (server, _):
        with leaveout.Client(server.address, token="writer") as client:
            registered(client)
        address = {"LEAVEOUT_ADDRESS": server.address}
        assert run(*node, env=address, fails=True).startswith("UNAUTHENTICATED")
        assert len(json.loads(run(*node, env=address | {"LEAVEOUT_TOKEN": "reader"}))["rows"]) == 3
