"""Real processes that fail, ending in the same answers as an undisturbed run."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import torch

import leaveout
from leaveout.export.registration import prepare
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub
from oracle import assert_close
from redises import VALKEY, Redis, cluster, free_port
from samples import classification, mlp
from servers import Process, metric, serving, wait_until

TRAIN, QUERIES = classification(6200, classes=3), classification(3, classes=3, seed=1)
OPTIONS = {"loss": "cross_entropy", "curvature": "ekfac", "damping": 0.01}


def network():
    torch.manual_seed(0)
    return mlp(4, 30, 3)


def register(client, name="m", **options):
    return client.register(name, network(), TRAIN, **OPTIONS, **options)


@pytest.fixture(scope="module")
def undisturbed(client):
    expected = register(client).scores(QUERIES)
    return lambda model: assert_close(model.scores(QUERIES), expected, 1e-4)


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as redis:
        yield redis


@pytest.mark.parametrize("kind", ["redis", "valkey", "cluster"])
def test_each_kind_of_redis_caches_and_forgets(tmp_path, undisturbed, kind):
    with ExitStack() as stack:
        if kind == "cluster":
            nodes = stack.enter_context(cluster(tmp_path))
        else:
            nodes = [stack.enter_context(Redis(tmp_path, binary=VALKEY if kind == "valkey" else None))]
        for builds in (1, 0):
            with serving(tmp_path / "store", redis=nodes[0].url) as (server, client):
                undisturbed(register(client))
                assert (metric(server, "leaveout_builds_total"), metric(server, "leaveout_redis_faults_total")) == (
                    builds,
                    0,
                )
                if builds:
                    register(client, "other")
                    wait_until(lambda: all(node.client.dbsize() for node in nodes))
                    client.delete("other", all_versions=True)
                    assert not any(node.client.keys("*other*") for node in nodes)
        nodes[-1].kill()
        with serving(tmp_path / "store", redis=nodes[0].url) as (server, client):
            undisturbed(client.model("m"))
            wait_until(lambda: metric(server, "leaveout_redis_faults_total", kind="unreachable"))


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-random"])
def test_a_full_redis(tmp_path, redis, undisturbed, policy):
    redis.client.config_set("maxmemory-policy", policy, "maxmemory", redis.client.info()["used_memory"] + 2**20)
    for _ in range(2):
        with serving(tmp_path / "store", redis=redis.url) as (server, client):
            undisturbed(register(client))
            assert metric(server, "leaveout_builds_total") == 1
            wait_until(lambda server=server: metric(server, "leaveout_disk_cache_bytes"))


def test_redis_dies_under_an_index_that_is_scanned_from_it_and_comes_back(tmp_path, redis, undisturbed):
    with serving(tmp_path / "store", redis=redis.url) as (_, client):
        assert register(client).info.index_bytes > 2**20
    with serving(tmp_path / "store", redis=redis.url, memory=2**21) as (server, client):
        undisturbed(model := client.model("m"))
        redis.kill()
        undisturbed(model)
        wait_until(lambda: metric(server, "leaveout_redis_up") == 0)
        redis.start()
        wait_until(lambda: metric(server, "leaveout_redis_up") == 1)
        undisturbed(model)
        wait_until(redis.client.dbsize)


def test_a_deletion_reaches_every_replica_and_a_redis_that_was_away(tmp_path, redis):
    store = tmp_path / "store"
    with Process(store, "--redis", redis.url) as other, leaveout.Client(other.address) as reader:
        with serving(store, redis=redis.url) as (_, client):
            register(client)
        reader.model("m").scores(QUERIES)
        assert metric(other, "leaveout_loaded_models") == 1
        with serving(store, redis=f"unix://{tmp_path}/away.sock") as (_, client):
            client.delete("m", all_versions=True)
        wait_until(lambda: not redis.client.dbsize() and not metric(other, "leaveout_loaded_models"))
        wait_until(lambda: not list(store.glob("*/*")))


def test_one_replica_builds_and_the_other_loads(tmp_path, redis, undisturbed):
    with ExitStack() as stack:
        replicas = [stack.enter_context(serving(tmp_path / "store", redis=redis.url)) for _ in range(2)]
        module = network()
        for expected in (1, 2):
            first = replicas[0][1].register("m", module, TRAIN, wait=False, **OPTIONS)
            for model in (replicas[1][1].model("m", first.info.version), first):
                undisturbed(model)
            assert sum(metric(server, "leaveout_builds_total") for server, _ in replicas) == expected
            replicas[0][1].delete("m", all_versions=True)
            wait_until(lambda: not any(metric(server, "leaveout_loaded_models") for server, _ in replicas))


# A server that ends itself with SIGKILL on the given call of a function.
DYING = """
import os, signal, sys, pkgutil, itertools
owner, name, fatal = sys.argv.pop(1).split()
owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
def dying(*arguments, original=getattr(owner, name)):
    return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == int(fatal) else original(*arguments)
setattr(owner, name, dying)
from leaveout.cli import main
main()
"""
STORE, CACHE = "leaveout_server.storage.store", "leaveout_server.storage.cache"


@pytest.mark.parametrize(
    ("point", "stored"),
    [
        ("leaveout_server.storage.upload:Upload write 2", False),
        (f"{STORE} write_atomically 2", False),  # its blobs are in place, and its folder is not
        (f"{CACHE}:Cache put 4", True),  # part of the index is cached
        (f"{STORE}:Store mark_ready 1", True),
    ],
    ids=["uploading", "committing", "building", "finishing"],
)
def test_a_killed_server_loses_nothing_that_it_acknowledged(tmp_path, redis, undisturbed, point, stored):
    """The replica that is left also takes the dead one's build over, once its lease has lapsed."""
    store = tmp_path / "store"
    with serving(store, redis=redis.url) as (_, survivor):
        earlier = survivor.register("m", mlp(4, 3), QUERIES, loss="cross_entropy")
        with Process(store, "--redis", redis.url, command=[sys.executable, "-c", DYING, point]) as dying:
            with leaveout.Client(dying.address, retry_seconds=0) as client, pytest.raises(leaveout.Unavailable):
                register(client)
            assert dying.process.wait() == -signal.SIGKILL
        assert survivor.model("m").info == earlier.info
        assert len(survivor.models()) == 1 + stored
        if stored:
            if "mark_ready" in point:  # one case waits for the lease to lapse by itself; that is enough
                redis.client.delete(*redis.client.keys("leaveout-lease:*"))
            wait_until(lambda: survivor.model("m").info != earlier.info)
        undisturbed(survivor.model("m") if stored else register(survivor))
        assert not list(store.glob("incoming/*"))


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="mounts a small file system, which needs root")
def test_a_full_disk_loses_nothing(tmp_path, undisturbed):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]).returncode:
        pytest.skip("cannot mount a file system here")
    try:
        with serving(tmp_path) as (server, client), grpc.insecure_channel(server.address) as channel:
            register(client)
            large = classification(30_000, classes=3)
            with pytest.raises(leaveout.ResourceExhausted, match="disk is full"):
                client.register("large", network(), large, **OPTIONS)
            # Without a declared size, the disk fills during the upload.
            upload = prepare(network(), large, **OPTIONS).with_blobs()
            messages = [{"header": {"name": "large", "spec": upload.spec}}]
            messages += [{"chunk": {"digest": digest, "data": blob.read()}} for digest, blob in upload.blobs.items()]
            with pytest.raises(grpc.RpcError, match="disk is full"):
                ModelServiceStub(channel).RegisterModel(pb.RegisterModelRequest(**message) for message in messages)
            register(client, "second")
        subprocess.run(["dd", "if=/dev/zero", f"of={tmp_path}/filler"], capture_output=True)
        with serving(tmp_path) as (_, client):
            undisturbed(client.model("m"))
            with pytest.raises(leaveout.ResourceExhausted, match="disk is full"):
                register(client, "third")
            client.delete("second", all_versions=True)
            assert [info.name for info in client.models()] == ["m"]
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_sigterm_drains_and_a_stream_resumes_after_a_kill(tmp_path, redis, client):
    queries, options = (
        classification(800, classes=3, seed=2),
        ("--listen", f"127.0.0.1:{free_port()}", "--redis", redis.url),
    )
    top_rows = {"top_k": 5000, "select": "positive"}  # by magnitude, rounding could swap two of opposite sign
    expected = np.array([top.scores for top in register(client).influence(queries, **top_rows)])

    def start():
        return stack.enter_context(Process(tmp_path / "store", *options))

    with ExitStack() as stack:
        server = start()
        model = register(stack.enter_context(leaveout.Client(server.address, retry_seconds=60)))
        stream = model.influence(queries, **top_rows)
        tops = [next(stream) for _ in range(50)]
        server.process.kill()
        restarted = ThreadPoolExecutor().submit(start)
        assert_close([top.scores for top in [*tops, *stream]], expected, 1e-4)
        server = restarted.result()
        assert metric(server, "grpc_server_started_total", grpc_method="ScoreInfluence") == 1

        impatient = stack.enter_context(leaveout.Client(server.address, retry_seconds=0))
        stream = impatient.model("m").influence(queries, **top_rows)
        server.process.terminate()
        threading.Event().wait(0.5)
        assert server.process.poll() is None
        assert_close([top.scores for top in stream], expected, 1e-4)
        assert server.process.wait(15) == 0
