"""Redis spares work, and losing any of it costs only time."""

import logging
import threading
import time

import pytest

import leaveout
from leaveout_server.backends.graph.network import GraphNetwork
from leaveout_server.rpc import server as rpc_server
from leaveout_server.runtime.device import Device
from leaveout_server.storage.redis_cache import RedisCache
from oracle import assert_close
from samples import classification, mlp
from servers import Process, metric, serving, wait_until

TRAIN, QUERIES = classification(2100, classes=3), classification(4, classes=3, seed=1)


def register(client, curvature="auto", name="m"):
    return client.register(name, mlp(4, 30, 3), TRAIN, loss="cross_entropy", curvature=curvature)


def test_a_restart_reloads_from_redis_and_a_flush_rebuilds_from_the_store(tmp_path, cache):
    with Process(tmp_path, "--redis", cache.url) as server, leaveout.Client(server.address) as client:
        expected = register(client).scores(QUERIES)
        assert metric(server, "leaveout_builds_total") == 1
    for builds in (0, 1):
        with Process(tmp_path, "--redis", cache.url) as server, leaveout.Client(server.address) as client:
            for _ in range(3):
                assert_close(client.model("m").scores(QUERIES), expected, 1e-12)
            assert metric(server, "leaveout_builds_total") == builds
            assert (metric(server, "leaveout_cache_lookups_total", tier="redis", result="miss") > 0) == builds
            assert metric(server, "leaveout_cache_lookups_total", tier="device", result="hit") == 2
        cache.flushall()


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
@pytest.mark.parametrize("lost", ["*:curvature*", "*:curvature#*", "*:0#*", "*:1", "corrupt"])
def test_a_half_evicted_or_corrupt_cache_gives_the_same_scores(tmp_path, cache, curvature, lost):
    with serving(tmp_path, redis=cache.url) as (_, client):
        expected = register(client, curvature).scores(QUERIES)
    count = cache.dbsize()
    for key in cache.keys("*#*" if lost == "corrupt" else lost):
        cache.setrange(key, 200, b"damage") if lost == "corrupt" else cache.delete(key)
    with serving(tmp_path, redis=cache.url) as (server, client):
        assert_close(client.model("m").scores(QUERIES), expected, 1e-5)
        assert metric(server, "leaveout_builds_total") == 1
    assert cache.dbsize() == count


@pytest.mark.parametrize("redis", ["missing", "broken", "down", "small"])
def test_the_disk_takes_what_redis_cannot(tmp_path, cache, monkeypatch, caplog, redis):
    """Half of the index is beyond the device, so each answer reads it from the cache."""
    with serving(tmp_path / "store") as (_, client):
        roomy = register(client, "ekfac")
        expected, size = roomy.scores(QUERIES), roomy.info.index_bytes
        assert not any("disk" in note for note in roomy.info.notes)
    monkeypatch.setattr(Device, "index_bytes", size // 2)
    monkeypatch.setattr(Device, "overflow_bytes", 0)
    monkeypatch.setenv("PATH", str(tmp_path))
    if redis == "broken":
        (tmp_path / "redis-server").symlink_to("/usr/bin/false")
    cache.config_set("maxmemory", cache.info()["used_memory_startup"] + size // 2)
    url = {"down": f"unix://{tmp_path}/none.sock", "small": cache.url}.get(redis)
    caplog.set_level(logging.INFO, "leaveout_server")
    with serving(tmp_path / "store", redis=url, cache_dir=tmp_path / "cache") as (server, client):
        client.model("m").scores(QUERIES)
        model = client.model("m")
        wait_until(lambda: metric(server, "leaveout_disk_cache_bytes") > size // 4, 10)
        misses = metric(server, "leaveout_cache_lookups_total", result="miss")
        assert_close(model.scores(QUERIES), expected, 1e-4)
        assert metric(server, "leaveout_cache_lookups_total", result="miss") == misses
        assert metric(server, "leaveout_cache_lookups_total", tier="disk", result="hit") > 0
        assert (metric(server, "leaveout_redis_faults_total", kind="unreachable") > 0) == (redis == "down")
        assert ("as Redis had no room" if url else "there is no Redis") in model.info.notes[-1]
        assert "disk" in caplog.text
        client.delete("m", all_versions=True)
        assert [path.name for path in tmp_path.glob("cache/*/*")] == cache.keys() == []
    assert not list(tmp_path.glob("cache/*"))


@pytest.mark.parametrize("pending_bytes", [2**30, 1], ids=["room", "no room"])
def test_an_answer_does_not_wait_for_the_cache_to_be_written(tmp_path, cache, monkeypatch, pending_bytes):
    with serving(tmp_path, redis=cache.url) as (_, client):
        expected = register(client).scores(QUERIES)
    count, put, opened = cache.dbsize(), RedisCache.put, threading.Event()
    cache.flushall()
    monkeypatch.setattr(RedisCache, "put", lambda *arguments: opened.wait(60) and put(*arguments))
    monkeypatch.setattr(rpc_server, "host_bytes", lambda: 16 * pending_bytes)
    with serving(tmp_path, redis=cache.url) as (_, client):
        assert_close(client.model("m").scores(QUERIES), expected, 1e-5)
        assert cache.keys("leaveout:*") == [] and cache.keys("leaveout-lease:*")
        opened.set()
    assert cache.dbsize() == (count if pending_bytes > 1 else 2)


def test_a_build_that_outruns_the_cache_loses_nothing(tmp_path, cache, monkeypatch):
    put = RedisCache.put
    monkeypatch.setattr(RedisCache, "put", lambda *arguments: time.sleep(0.03) or put(*arguments))
    monkeypatch.setattr(rpc_server, "host_bytes", lambda: 16)
    for builds in (1, 0):
        with serving(tmp_path, redis=cache.url) as (server, client):
            (register(client) if builds else client.model("m")).scores(QUERIES)
            assert metric(server, "leaveout_builds_total") == builds


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_a_query_never_runs_the_model_on_training_rows(client, monkeypatch, curvature):
    model, nouns = register(client, curvature), []
    for method in ("trace", "outputs"):
        original = getattr(GraphNetwork, method)
        monkeypatch.setattr(
            GraphNetwork, method, lambda self, batch, run=original: (nouns.append(batch.noun), run(self, batch))[1]
        )
    list(model.influence(QUERIES))
    model.scores(QUERIES, aggregate=True)
    assert set(nouns) == {"query"}


def test_models_are_evicted_and_reloaded_under_the_budget(tmp_path):
    with serving(tmp_path, memory=3 * 2**20) as (server, client):
        models = [register(client, "ekfac", f"m{number}") for number in range(6)]
        assert 0 < metric(server, "leaveout_loaded_models") < 6
        first, second = ([model.scores(QUERIES) for model in models] for _ in range(2))
        assert_close(first, second, 1e-12)
        assert metric(server, "leaveout_builds_total") == 6
        assert metric(server, "leaveout_device_memory_bytes", use="models") < 3 * 2**20
        with pytest.raises(leaveout.ResourceExhausted, match=r"needs .* GiB.*use curvature='ekfac'"):
            client.register("big", mlp(4, 200, 3), TRAIN, loss="cross_entropy", curvature="exact")
        assert len(client.models()) == 6


def test_a_version_answers_alike_whatever_the_budget_of_the_server_that_loads_it(tmp_path, cache):
    with serving(tmp_path, redis=cache.url, memory=2**21) as (_, client):
        model = register(client)
        expected = model.scores(QUERIES)
        assert model.info.curvature == "ekfac"
    with serving(tmp_path, redis=cache.url) as (server, client):
        assert_close(client.model("m").scores(QUERIES), expected, 1e-5)
        assert metric(server, "leaveout_builds_total") == 0
        assert register(client, name="anew").info.curvature == "exact"
