"""A version that was stored without a plan gets one when it is first described."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from leaveout.v1.model_service_pb2 import Plan
from leaveout_server.runtime.build import Builder
from leaveout_server.storage import store as storing
from leaveout_server.storage.store import Store
from oracle import assert_close
from servers import metric, serving

STORES = Path(__file__).parent / "stores"


def copied(tmp_path, sample="format-1", name="store"):
    return shutil.copytree(STORES / sample, tmp_path / name)


def stored(root):
    store = Store(root)
    return {key.name: store.ready_info(key) for key in store.all_versions()}


def fail(*_):
    raise OSError(30, "Read-only file system")


@pytest.mark.parametrize("sample", ["format-1", "format-1-prepared", "format-1-trained"])
def test_the_plan_keeps_the_stored_choices_and_outlives_a_restart(tmp_path, monkeypatch, sample):
    before = stored(root := copied(tmp_path, sample))
    assert before and not any(info.HasField("plan") for info in before.values())
    with serving(root) as (server, client):
        first = client.model(min(before)).info
        listed = client.models()
        assert first in listed
        assert metric(server, "leaveout_builds_total") == metric(server, "leaveout_loaded_models") == 0
    assert all((info.plan.curvature, info.plan.index) == (info.curvature, info.index) for info in listed)
    for name, info in stored(root).items():
        assert (info.plan.curvature, info.plan.index) == (before[name].curvature, before[name].index)
        info.ClearField("plan")
        assert info == before[name]
    monkeypatch.setattr(Builder, "with_plan", fail)
    with serving(root) as (_, client):
        assert client.models() == listed


def test_the_answers_are_those_of_a_store_that_was_never_migrated(tmp_path, monkeypatch):
    queries = json.loads((STORES / "format-1-trained/answers.json").read_text())

    def answers(root):
        with serving(root) as (_, client):
            plans = [info.plan for info in client.models()]
            asked = {name: (np.array(x["inputs"]), np.array(x["targets"])) for name, x in queries.items()}
            return plans, [client.model(name).scores(query) for name, query in asked.items()]

    plans, migrated = answers(root := copied(tmp_path, "format-1-trained"))
    monkeypatch.setattr(Builder, "with_plan", fail)
    none, expected = answers(other := copied(tmp_path, "format-1-trained", "other"))
    assert all(plans) and not any(none)
    assert [info.plan for info in stored(root).values()] == [info.plan for info in stored(other).values()]
    for found, truth in zip(migrated, expected, strict=True):
        assert_close(found, truth, 1e-5)


@pytest.mark.parametrize("failing", ["planning", "writing"])
def test_a_failure_stops_no_call_and_is_not_repeated(tmp_path, monkeypatch, failing):
    before, calls = stored(root := copied(tmp_path)), []
    owner, name = (Builder, "with_plan") if failing == "planning" else (storing, "write_atomically")
    monkeypatch.setattr(owner, name, lambda *_: calls.append(1) or fail())
    with serving(root) as (_, client):
        for _ in range(2):
            infos = [*client.models(), client.model(min(before)).info]
            assert [bool(info.plan) for info in infos] == [failing == "writing"] * (len(before) + 1)
    assert len(calls) == len(before) and stored(root) == before


def test_the_first_plan_that_is_stored_stays(tmp_path):
    key = (store := Store(copied(tmp_path))).all_versions()[0]
    for rows in (1, 2):
        store.add_plan(key, Plan(chunk_rows=rows))
    assert store.ready_info(key).plan.chunk_rows == 1
