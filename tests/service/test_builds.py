"""Builds run in the background, in bounded memory, and stop and resume."""

import itertools
import os
import subprocess
import sys
import time

import grpc
import pytest
import torch
from torch import nn

import leaveout
from leaveout.v1.model_service_pb2 import WatchModelRequest
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub
from leaveout_server.backends.graph.network import GraphNetwork
from leaveout_server.curvature import ekfac
from leaveout_server.passes import checkpoints, rows
from leaveout_server.runtime.scheduler import compute_thread
from oracle import assert_close
from samples import WORKED_QUERY, WORKED_ROWS, WORKED_SCORES, Constant, classification, mlp
from servers import metric, serving, wait_until

TRAIN, QUERIES = classification(3 * rows.BLOCK_ROWS, classes=3), classification(3, classes=3, seed=1)
OPTIONS = {"loss": "cross_entropy", "curvature": "ekfac", "damping": 0.01}


class Gate:
    """Holds every pass over TRAIN once it reaches a stage and a row, as a very long one would, and logs progress."""

    def __init__(self, monkeypatch, stage=None, row=0, rows=None):
        self.closed, self.reached, self.log = True, False, []
        pause = compute_thread().pause

        def gated(now="", done=0, total=0):
            self.log.append((now, done))
            pause(now, done, total)
            while self.closed and now == stage and done >= row and total == (rows or len(TRAIN[1])):
                self.reached = True
                time.sleep(0.002)
                pause(now, done, total)

        monkeypatch.setattr(compute_thread(), "pause", gated)


def test_queries_go_on_and_progress_shows_during_a_build(tmp_path, monkeypatch):
    with serving(tmp_path) as (server, client), grpc.insecure_channel(server.address) as channel:
        old = client.register("m", Constant(), WORKED_ROWS, loss="mse")
        gate = Gate(monkeypatch, "eigenvalues", rows.BLOCK_ROWS)
        new = client.register("m", mlp(4, 8, 3), TRAIN, wait=False, **OPTIONS)
        wait_until(lambda: gate.reached)
        assert (new.info.state, new.info.regime, new.info.rows) == ("building", None, len(TRAIN[1]))
        assert client.model("m").info == old.info
        assert_close(old.scores(WORKED_QUERY), WORKED_SCORES)
        assert client.register("other", Constant(), WORKED_ROWS, loss="mse").info.state == "ready"

        updates = ModelServiceStub(channel).WatchModel(WatchModelRequest(model={"name": "m"}))
        first = next(updates)
        assert (first.stage, first.done, first.total) == ("eigenvalues", rows.BLOCK_ROWS, len(TRAIN[1]))
        gate.closed = False
        assert list(updates)[-1].info.version == new.wait().info.version == client.model("m").info.version


@pytest.mark.parametrize(("count", "batch"), [(512, 128), (len(TRAIN[1]), 1536)])
@pytest.mark.parametrize("stage", ["factors", "eigenvalues", "index"])
def test_a_stopped_build_resumes_from_its_finished_work(tmp_path, cache, client, monkeypatch, stage, count, batch):
    network, train = mlp(4, 8, 3), (TRAIN[0][:count], TRAIN[1][:count])
    expected = client.register("undisturbed", network, train, **OPTIONS).scores(QUERIES)
    monkeypatch.setattr(checkpoints, "_SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(rows.Rows, "fitting", lambda *_: batch)
    gate = Gate(monkeypatch, stage, count // 2, count)
    with serving(tmp_path, redis=cache.url) as (_, stopped):
        version = stopped.register("m", network, train, wait=False, **OPTIONS).info.version
        wait_until(lambda: gate.reached)

    gate.closed, traced, trace, finished = False, {}, GraphNetwork.trace, gate.log[-1][1]

    def counted(self, rows):
        now = next(name for name, _ in reversed(gate.log) if name)
        traced[now] = traced.get(now, 0) + len(rows)
        return trace(self, rows)

    gate.log.append(("loading", 0))
    monkeypatch.setattr(GraphNetwork, "trace", counted)
    with serving(tmp_path, redis=cache.url) as (_, resumed):
        model = resumed.model("m", version).wait()
        passes = [traced.get(name, 0) for name in ("factors", "eigenvalues", "index")]
        assert_close(model.scores(QUERIES), expected, 1e-4)
    left = count - finished
    assert passes == {"factors": [left, count, count], "eigenvalues": [0, left, count], "index": [0, 0, left]}[stage]
    assert not cache.keys("*-sums*")


def test_a_build_stopped_among_its_eigenvectors_keeps_the_finished_ones(tmp_path, cache, client, monkeypatch):
    network, found, find = mlp(4, 8, 3), [], ekfac._eigenvectors
    expected = client.register("undisturbed", network, TRAIN, **OPTIONS).scores(QUERIES)
    monkeypatch.setattr(checkpoints, "_SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(ekfac, "_eigenvectors", lambda factor: (found.append(factor.shape[1]), find(factor))[1])
    gate = Gate(monkeypatch, "eigenvectors", 2, 4)
    with serving(tmp_path, redis=cache.url) as (_, stopped):
        version = stopped.register("m", network, TRAIN, wait=False, **OPTIONS).info.version
        wait_until(lambda: gate.reached)
    gate.closed = False
    with serving(tmp_path, redis=cache.url) as (_, resumed):
        assert_close(resumed.model("m", version).wait().scores(QUERIES), expected, 1e-4)
    assert found == [8, 5, 3, 9]


def test_deleting_a_version_stops_its_build(tmp_path, cache, monkeypatch):
    gate = Gate(monkeypatch, "index", rows.BLOCK_ROWS)
    with serving(tmp_path, redis=cache.url) as (_, client):
        model = client.register("m", mlp(4, 8, 3), TRAIN, wait=False, **OPTIONS)
        wait_until(lambda: gate.reached)
        client.delete("m", all_versions=True)
        with pytest.raises(leaveout.NotFound):
            model.wait()
    assert cache.keys() == []


def test_a_bad_row_found_by_a_background_build_reaches_the_caller(client):
    labels = TRAIN[1].copy()
    labels[5000] = 7
    model = client.register("late", mlp(4, 3), (TRAIN[0], labels), loss="cross_entropy", wait=False)
    for _ in range(2):
        with pytest.raises(leaveout.InvalidArgument, match="training row 5000"):
            model.wait()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.OutOfMemoryError, "out of memory"),
        (torch.AcceleratorError, "CUDA error: out of memory"),
        (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        (RuntimeError, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        (RuntimeError, "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`"),
    ],
    ids=["allocator", "driver", "cuBLAS", "cuDNN", "cuSOLVER"],
)
def test_batches_are_halved_when_memory_runs_out(client, monkeypatch, kind, message):
    network, trace, most = mlp(4, 8, 3), GraphNetwork.trace, 300
    nn.init.constant_(network[0].bias, len(message) / 100)  # or the build would come from the cache

    def limited(self, batch):
        if len(batch) > most:
            raise kind(message)
        return trace(self, batch)

    expected = client.register("roomy", network, TRAIN, **OPTIONS).scores(QUERIES)
    monkeypatch.setattr(GraphNetwork, "trace", limited)
    model = client.register("cramped", network, TRAIN, **OPTIONS)
    assert_close(model.scores(QUERIES), expected, 1e-4)
    most = 0
    with pytest.raises(leaveout.ResourceExhausted):
        model.scores(QUERIES)


def test_a_devices_other_faults_are_not_taken_for_lack_of_memory():
    assert not rows.is_out_of_memory(torch.AcceleratorError("CUDA error: an illegal memory access was encountered"))
    assert not rows.is_out_of_memory(leaveout.InvalidArgument("there is no class 'DISK_ALLOC_FAILED'"))


def test_work_stops_at_the_deadline(tmp_path, monkeypatch):
    with serving(tmp_path) as (server, client):
        model = client.register("m", mlp(4, 8, 3), TRAIN, **OPTIONS)
        gate = Gate(monkeypatch, "", 0)
        with pytest.raises(leaveout.DeadlineExceeded):
            model.scores(QUERIES, refine=5, timeout=0.5)
        wait_until(lambda: metric(server, "grpc_server_handled_total", grpc_code="DEADLINE_EXCEEDED") == 1)
        steps = len(gate.log)
        assert compute_thread().run(lambda: len(gate.log)) == steps
        gate.closed = False
        assert model.scores(QUERIES).shape == (3, len(TRAIN[1]))


def test_a_slow_reader_holds_nobody_up(client):
    model = client.register("m", mlp(4, 8, 3), TRAIN, **OPTIONS)
    unread = model.influence(classification(5000, classes=3), top_k=1000)
    assert model.scores(QUERIES).shape == (3, len(TRAIN[1]))
    assert len(list(itertools.islice(unread, 300))) == 300


MEASURE_MEMORY = r"""
import re, sys, pathlib, torch, leaveout
from leaveout_server.rpc.server import Config, Server
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Conv1d(1, 256, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(256 * 30, 3))
x, y = torch.randn(10000, 1, 32), torch.randint(3, (10000,))
server = Server(Config("127.0.0.1:0", pathlib.Path(sys.argv[1]), device="cpu", memory=2**26))
with leaveout.Client(server.address) as client:
    for rows, queries, steps in ((100, 1, 10), (10000, 1, 0), (100, 1000, 0), (100, 1, 5000)):
        model = client.register("m", net, (x[:rows], y[:rows]), loss="cross_entropy", curvature="ekfac", damping=1e-9)
        list(model.influence((x[:queries], y[:queries]), refine=steps))
        peak = 1024 * int(re.findall(r"VmHWM:.\s*(\d+)", open("/proc/self/status").read())[0])
        print((peak - max(info.index_bytes for info in client.models())) >> 20)  # only the index may grow
server.close()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_working_memory_does_not_grow_with_rows_queries_or_steps(tmp_path):
    # glibc would otherwise keep 30 to 120 MiB of freed blocks, depending on how the threads interleave.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
    peaks = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, tmp_path], env=environment)
    small, *larger = map(int, peaks.split())
    assert max(larger) - small < 60  # MiB; holding every row's activations would take 600


def test_a_restart_with_too_little_memory_keeps_an_unfinished_version(tmp_path, monkeypatch):
    gate = Gate(monkeypatch, "factors")
    with serving(tmp_path) as (_, client):
        version = client.register("m", mlp(4, 500, 3), TRAIN, wait=False, **OPTIONS).info.version
        wait_until(lambda: gate.reached)
    gate.closed = False
    with serving(tmp_path, memory=2**20) as (_, client), pytest.raises(leaveout.ResourceExhausted):
        client.model("m", version).wait()
    with serving(tmp_path) as (_, client):
        assert client.model("m", version).wait().info.state == "ready"
