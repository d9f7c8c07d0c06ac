"""The manual's examples run."""

import re
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import Parse
from sklearn.datasets import load_iris

import leaveout
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub
from samples import logistic

ROOT = Path(__file__).parent.parent


@pytest.mark.filterwarnings("error::leaveout.NotAtOptimumWarning")
@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/data.md"])
def test_python_examples(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), {})
    assert "score" in capsys.readouterr().out


def test_json_examples(remote):
    iris = load_iris()
    train = iris.data, iris.target_names[iris.target]
    with leaveout.Client(remote.address) as client:
        client.register("iris", logistic().fit(*train), train)
    examples = re.findall(r"-d '(.*?)' \S+ \S+/(\w+)", (ROOT / "docs/grpc.md").read_text(), re.DOTALL)
    with grpc.insecure_channel(remote.address) as channel:
        stub = InfluenceServiceStub(channel)
        (top,), (effect,) = (
            getattr(stub, call)(Parse(body, getattr(pb, f"{call}Request")())) for body, call in examples
        )
    assert 83 in top.results[0].rows  # the query is that row
    assert effect.group.change[0] > 0
