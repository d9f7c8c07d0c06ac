"""Redis spares work, and losing any of it costs only time."""

import pytest

import leaveout
from leaveout_server.graph.network import Network
from oracle import assert_close
from samples import classification, mlp
from servers import Process, metric, serving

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


def test_it_serves_with_redis_down(tmp_path):
    with serving(tmp_path, redis=f"unix://{tmp_path}/none.sock") as (server, client):
        assert register(client).scores(QUERIES).shape == (4, 2100)
        assert metric(server, "leaveout_redis_faults_total", kind="unreachable") > 0


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_a_query_never_runs_the_model_on_training_rows(client, monkeypatch, curvature):
    model, nouns = register(client, curvature), []
    for method in ("trace", "outputs"):
        original = getattr(Network, method)
        monkeypatch.setattr(
            Network, method, lambda self, batch, run=original: (nouns.append(batch.noun), run(self, batch))[1]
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
