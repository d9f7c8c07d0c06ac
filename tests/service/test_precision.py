"""The server works in float32 whatever its process allows, and a user's settings stay as they were."""

import subprocess
import sys

import pytest
import torch

from leaveout_server.backends.graph.network import GraphNetwork
from leaveout_server.passes import precision
from leaveout_server.runtime.scheduler import compute_thread
from samples import classification, mlp

BACKENDS = torch.backends
NEWER = [BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv]
OLDER = [torch.get_float32_matmul_precision, lambda: BACKENDS.cudnn.allow_tf32, lambda: BACKENDS.cuda.matmul.allow_tf32]


def settings():
    older = []
    for read in OLDER:
        try:
            older.append(read())
        except RuntimeError:
            older.append("unreadable")
    return [switch.fp32_precision for switch in NEWER], older


def is_exact(state):
    return set(state[0]) <= {"ieee", "none"}


@pytest.fixture(autouse=True)
def restored():
    before = settings()
    yield
    BACKENDS.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    BACKENDS.cudnn.allow_tf32 = True
    for switch, value in zip(NEWER, before[0], strict=True):
        switch.fp32_precision = value
    assert settings() == before


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
        lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS.cudnn.rnn, "fp32_precision", "ieee"),
    ],
    ids=["defaults", "medium", "allow_tf32", "general switch", "one switch"],
)
def test_each_step_is_exact_and_the_settings_come_back(monkeypatch, choose):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    choose()
    before, compute = settings(), compute_thread()
    assert not is_exact(before)
    for during in compute.run(lambda: (settings(), compute.pause() or settings())):
        assert is_exact(during)
        assert "unreadable" in before[1] or "unreadable" not in during[1]  # torch.compile and export read them
    assert settings() == before
    with pytest.raises(ZeroDivisionError):
        compute.run(lambda: 1 / 0)
    assert settings() == before


def test_a_setting_that_the_user_makes_during_a_step_stays(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with precision.float32_products():
        torch.set_float32_matmul_precision("high")
    assert settings()[1] == ["high", True, True]


def test_local_runs_a_model_in_float32_beside_a_user_who_allows_bfloat16(client, monkeypatch):
    seen, trace = [], GraphNetwork.trace
    monkeypatch.setattr(GraphNetwork, "trace", lambda self, batch: (seen.append(settings()), trace(self, batch))[1])
    torch.set_float32_matmul_precision("medium")
    before, rows = settings(), classification(classes=3)
    client.register("float32", mlp(4, 8, 3), rows, loss="cross_entropy", curvature="ekfac").scores(rows)
    assert seen and all(map(is_exact, seen)) and settings() == before


def test_a_server_of_its_own_turns_tf32_off():
    script = """
import torch
from leaveout_server.runtime import process
process.tune()
assert not torch.backends.cudnn.allow_tf32 and torch.backends.cudnn.conv.fp32_precision != "tf32"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
