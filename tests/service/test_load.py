"""Many callers at once: batched, shed when there are too many, and never mixed up."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import scipy.sparse
from grpc_health.v1 import health_pb2, health_pb2_grpc
from sklearn.linear_model import Ridge

import leaveout
from leaveout.export.registration import prepare
from leaveout.wire.limits import MOST_QUERIES
from leaveout_server.rpc import access
from leaveout_server.runtime import contents
from leaveout_server.runtime.scheduler import compute_thread
from oracle import assert_close
from samples import WORKED_QUERY, WORKED_ROWS, WORKED_SCORES, Constant, classification, mlp, regression
from servers import asked_in_json, metric, serving, wait_until

X, Y = classification(600, classes=3)
OPTIONS = {"loss": "cross_entropy", "curvature": "ekfac", "damping": 0.01}


@contextmanager
def device_busy():
    free = threading.Event()
    compute_thread().submit(free.wait, lambda: True)
    try:
        yield
    finally:
        free.set()


def in_progress(server):
    return metric(server, "leaveout_calls", state="in_progress")


@pytest.mark.parametrize("bad", [None, 7], ids=["all sound", "one at fault"])
def test_waiting_queries_are_answered_together_and_each_gets_its_own(tmp_path, bad):
    with serving(tmp_path) as (server, client), ThreadPoolExecutor(24) as pool:
        model = client.register("m", mlp(4, 30, 3), (X, Y), **OPTIONS)

        def ask(caller, label=None):
            rows = slice(3 * caller, 3 * caller + 1 + caller % 3)
            queries = X[rows], Y[rows] if label is None else np.r_[Y[rows][:-1], label]
            return [(top.rows, top.scores, top.target) for top in model.influence(queries, top_k=3 + caller % 2)]

        expected, before = [ask(caller) for caller in range(24)], metric(server, "leaveout_batch_calls_count")
        with device_busy():
            answers = [pool.submit(ask, caller, 9 if caller == bad else None) for caller in range(24)]
            wait_until(lambda: metric(server, "leaveout_stage_seconds_count", stage="decode") == 48)
        for caller, answer in enumerate(answers):
            if caller == bad:
                assert "query 1: a label is outside" in str(answer.exception())
                continue
            for (rows, scores, target), truth in zip(answer.result(), expected[caller], strict=True):
                assert (rows.tolist(), target) == (truth[0].tolist(), truth[2])
                assert_close(scores, truth[1], 1e-4)
        assert metric(server, "leaveout_batch_calls_count") - before <= 4


def test_a_full_queue_sheds_calls_but_not_health_checks(tmp_path):
    with serving(tmp_path, max_calls=3) as (server, client), ThreadPoolExecutor() as pool:
        model = client.register("m", Constant(), WORKED_ROWS, loss="mse")
        with device_busy(), grpc.insecure_channel(server.address) as channel:
            admitted = [pool.submit(model.scores, WORKED_QUERY) for _ in range(3)]
            wait_until(lambda: in_progress(server) == 3)
            with (
                leaveout.Client(server.address, retry_seconds=0) as hasty,
                pytest.raises(leaveout.ResourceExhausted, match="3 calls"),
            ):
                hasty.models()
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10).status == 1
            patient = pool.submit(model.scores, WORKED_QUERY)
            wait_until(lambda: metric(server, "grpc_server_handled_total", grpc_code="RESOURCE_EXHAUSTED") > 2)
        for answer in (*admitted, patient):
            assert_close(answer.result(), WORKED_SCORES)


def test_stalled_readers_give_way_and_resume_without_gaps(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "STALLED_SECONDS", 0.2)
    x, y = regression(30_000, 2)
    with serving(tmp_path, max_calls=1) as (server, client), leaveout.Client(server.address) as other:
        model = client.register("m", Ridge().fit(x, y), (x, y))
        expected = model.scores((x[:150], y[:150]))
        stream = model.influence((x[:150], y[:150]), top_k=len(x), select="negative")
        tops = list(itertools.islice(stream, 5))
        assert len(other.models()) == 1
        assert_close([top.scores for top in [*tops, *stream]], np.sort(expected))
        assert metric(server, "grpc_server_handled_total", grpc_method="ScoreInfluence", grpc_code="CANCELLED") == 1


def test_the_asyncio_twin_answers_alike_and_its_cancellation_stops_the_work(tmp_path):
    async def main(server, expected):
        async with leaveout.AsyncClient(server.address) as client:
            model = await client.model("m")
            lines = await asyncio.gather(*(model.scores((X[[row]], Y[[row]])) for row in range(20)))
            assert_close(np.concatenate(lines), expected, 1e-4)
            assert [top.rows[0] async for top in model.influence((X[:20], Y[:20]))] == np.abs(expected).argmax(
                1
            ).tolist()
            with pytest.raises(leaveout.NotFound):
                await client.model("none")

            endless = asyncio.create_task(model.validate(steps=10**6))
            await asyncio.to_thread(wait_until, lambda: in_progress(server) == 1)
            assert len((await model.leave_one_out([1, 2])).rows) == 2
            endless.cancel()
            await asyncio.to_thread(wait_until, lambda: in_progress(server) == 0 and not compute_thread()._queue)
            assert metric(server, "leaveout_stage_seconds_count", stage="validate") == 1

    with serving(tmp_path) as (server, client):
        asyncio.run(main(server, client.register("m", mlp(4, 30, 3), (X, Y), **OPTIONS).scores((X[:20], Y[:20]))))


def test_the_twins_have_the_same_calls():
    for blocking, twin in ((leaveout.Client, leaveout.AsyncClient), (leaveout.Model, leaveout.AsyncModel)):
        assert {name for name in dir(blocking) if name[0] != "_"} == {name for name in dir(twin) if name[0] != "_"}


def test_limits_refuse_with_their_figures(tmp_path):
    with serving(tmp_path, max_upload=2**14) as (server, client):
        with pytest.raises(leaveout.ResourceExhausted, match="raise --max-upload"):
            client.register("m", mlp(4, 3), (X, Y), **OPTIONS)
        client.register("m", mlp(4, 3), (X[:9], Y[:9]), **OPTIONS)
        empty_rows = {"inputs": {"input": {"shape": [MOST_QUERIES + 1, 4], "positions": {}}}}
        with pytest.raises(grpc.RpcError, match="1,048,576 queries at most"):
            asked_in_json(server.address, "ScoreInfluence", {"model": {"name": "m"}, "queries": empty_rows})


def test_five_retrainings_under_live_queries(tmp_path, cache):
    x, y = regression(3000)
    fits = [Ridge(alpha=10.0**power).fit(x, y) for power in range(6)]
    body = {"model": {"name": "m"}, "queries": {"inputs": {"input": {"values": x[0].tolist()}}}, "topK": 1}
    with (
        serving(tmp_path, redis=cache.url, keep_versions=2) as (first, client),
        serving(tmp_path, redis=cache.url, keep_versions=2) as (second, _),
        ThreadPoolExecutor() as pool,
    ):
        versions, done = [client.register("m", fits[0], (x, y)).info.version], threading.Event()

        def keep_asking(server, seen):
            while not done.is_set():
                (reply,) = asked_in_json(server.address, "ScoreInfluence", body)
                seen.append((reply["provenance"]["version"], reply["results"][0]["value"]))

        answers = [], []
        callers = [pool.submit(keep_asking, *pair) for pair in zip((first, second), answers, strict=True)]
        try:
            for fit in fits[1:]:
                versions.append(client.register("m", fit, (x, y)).info.version)
                wait_until(
                    lambda: (
                        any(caller.done() for caller in callers)
                        or all(seen and seen[-1][0] == versions[-1] for seen in answers)
                    )
                )
        finally:
            done.set()
        for caller, seen in zip(callers, answers, strict=True):
            caller.result()
            order = [versions.index(version) for version, _ in seen]
            assert order == sorted(order)
            assert_close([value for _, value in seen], [fits[at].predict(x[:1])[0] for at in order])
        assert [info.version for info in client.models()] == versions[-2:]
        wait_until(lambda: {key.split(b":")[3].decode() for key in cache.keys("leaveout:*")} == set(versions[-2:]))
        assert len(list((tmp_path / "blobs").iterdir())) == 3  # the rows, and two sets of weights


def test_a_small_upload_cannot_stand_for_endless_rows(client, monkeypatch):
    monkeypatch.setattr(contents, "host_bytes", lambda: 2**26)
    hollow = scipy.sparse.csr_array((2**16, 4)), np.zeros(2**16)
    registration = prepare(Ridge().fit(*regression()), hollow, damping=1).with_blobs()
    registration.spec.rows.extend(list(registration.spec.rows) * 20)
    with pytest.raises(leaveout.ResourceExhausted, match="too many for this server"):
        client._upload("endless", registration)
