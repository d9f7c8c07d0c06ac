"""Several ranks give one process's answers, and recover when one of them is killed."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import leaveout
from architectures import Custom
from oracle import assert_close
from redises import Redis, free_port
from samples import WORKED_QUERY, WORKED_ROWS, WORKED_SCORES, Constant, classification, logistic, mlp, trained
from servers import COMMAND, Process, metric, serving, wait_until

BUDGET = 2**26
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def torchrun(*options, interface="lo", master="127.0.0.1"):
    environment = ["env", f"GLOO_SOCKET_IFNAME={interface}", "OMP_NUM_THREADS=1"]
    return [
        *environment,
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr",
        master,
        *options,
        "--no-python",
        COMMAND,
    ]


def group(size, store, redis, *options, restarts=0):
    command = torchrun("--nproc-per-node", size, "--master-port", free_port(), "--max-restarts", restarts)
    return Process(
        store, "--redis", redis.url, "--device", "cpu", "--memory", str(BUDGET / 2**30), *options, command=command
    )


def rank(server, number):
    return next(x for x in psutil.Process(server.process.pid).children() if x.environ().get("RANK") == str(number))


def cases():
    """700 rows are three chunks, so the shares are uneven."""
    torch.manual_seed(0)
    (x, y), ids = classification(700, classes=3), torch.randint(200, (700, 8))
    dated = x + np.array([0, 0, 0, 500])
    parts = {"table": nn.Embedding(200, 32), "mix": mlp(32, 96, 32), "head": nn.Linear(32, 3)}
    reader = Custom(lambda m, x: m.head(m.mix(m.table(x)).tanh().mean(1)), **parts)
    return {
        "whole": (logistic().fit(dated, y), (dated, y), {}),
        "factored": (trained(mlp(4, 120, 120, 3), x, y), (x, y), {"loss": "cross_entropy", "curvature": "ekfac"}),
        "sketch": (reader, (ids, ids[:, 0] % 3), {"loss": "cross_entropy", "curvature": "ekfac"}),
    }


def answers(model, train):
    queries, some = tuple(part[:2] for part in train), [699, 3, 300, 512]
    tops = list(model.influence(queries, top_k=3))
    return [
        model.scores(queries),
        model.scores(queries, rows=some, refine=1),
        [top.scores for top in tops],
        [top.rows for top in tops],
        [top.rows for top in model.influence(queries, rows=some, top_k=2)],
        model.leave_one_out(some).loo_loss,
        model.without(some, queries).change,
        model.score_new(queries, queries),
        model.suspects(3).scores,
        [model.smallest_flip(queries[0][:1], max_rows=2).after],
        model.validate(groups=3, steps=5).predicted,
    ]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("alone"), memory=BUDGET, device="cpu") as (_, client):
        return {
            kind: answers(client.register(kind, model, train, **options), train)
            for kind, (model, train, options) in cases().items()
        }


def test_three_ranks_build_and_any_number_serve(tmp_path, alone):
    store, built = tmp_path / "store", {}
    with Redis(tmp_path) as redis:
        with group(3, store, redis) as server, leaveout.Client(server.address) as client:
            assert metric(server, "leaveout_ranks") == 3
            for kind, (module, train, options) in cases().items():
                model = client.register(kind, module, train, **options)
                assert model.info.index == kind
                built[kind] = answers(model, train)
                for found, expected in zip(built[kind], alone[kind], strict=True):
                    # Sums in another order round otherwise, and EK-FAC's eigenvectors follow.
                    assert_close(found, expected, 1e-6 if kind == "whole" else 2e-2)

            x, y = classification(700)
            with pytest.raises(leaveout.InvalidArgument, match="training row 650: a label is outside"):
                client.register("bad", mlp(4, 2), (x, np.where(np.arange(700) == 650, 5, y)), loss="cross_entropy")
            with pytest.raises(leaveout.DeadlineExceeded):
                model.leave_one_out(method="refit", timeout=0.3)
            few = client.register("few", Constant(0.5), (WORKED_ROWS[0][:2], WORKED_ROWS[1][:2]), loss="mse")
            assert_close(few.scores(WORKED_QUERY), [[0.25, -0.25]])
            client.delete("sketch", all_versions=True)
            client.register("sketch", *cases()["sketch"][:2], **cases()["sketch"][2])

        def serves_what_was_built(server, size):
            with leaveout.Client(server.address) as client:
                for kind, (_, train, _) in cases().items():
                    for found, expected in zip(answers(client.model(kind), train), built[kind], strict=True):
                        assert_close(found, expected, 1e-3)
            assert (metric(server, "leaveout_builds_total"), metric(server, "leaveout_ranks")) == (0, size)

        with group(2, store, redis) as server:
            serves_what_was_built(server, 2)
            rank(server, 1).terminate()
            assert server.process.wait(25) == 1  # so that torchrun would restart the group
        with serving(store, redis=redis.url, device="cpu") as (server, _):
            serves_what_was_built(server, 1)


def test_a_rank_that_is_killed_in_a_build_and_in_a_query(tmp_path, client):
    torch.manual_seed(0)
    network, train, queries = mlp(4, 400, 400, 3), classification(30_000, classes=3), classification(3, classes=3)
    options = {"loss": "cross_entropy", "curvature": "ekfac", "damping": 0.1}
    listening = "--listen", f"127.0.0.1:{free_port()}", "--metrics", f"127.0.0.1:{free_port()}", "--memory", "1"
    with (
        Redis(tmp_path) as redis,
        group(2, tmp_path / "store", redis, *listening, restarts=2) as server,
        leaveout.Client(server.address, retry_seconds=120) as patient,
        ThreadPoolExecutor() as pool,
    ):
        model, victim = patient.register("m", network, train, wait=False, **options), rank(server, 1)
        wait_until(lambda: redis.client.keys("*:factored:*[0-9]"))
        victim.kill()
        finished = redis.client.keys("*:factored:*#*")
        assert not list(tmp_path.glob("store/models/m/*/info.pb"))
        expected = client.register("m", network, train, **options).scores(queries)
        assert_close(model.wait().scores(queries), expected, 1e-2)
        assert redis.client.exists(*finished) == len(finished)
        assert metric(server, "leaveout_cache_lookups_total", tier="redis", result="hit") > 0

        before, impatient = model.scores(queries), leaveout.Client(server.address, retry_seconds=0)
        doomed = pool.submit(impatient.model("m").scores, queries, refine=10**6)
        wait_until(lambda: metric(server, "leaveout_calls", state="in_progress") == 1)
        rank(server, 1).kill()
        assert isinstance(doomed.exception(10), leaveout.Unavailable)
        assert_close(model.scores(queries), before, 1e-5)
        assert metric(server, "leaveout_builds_total") == 0


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_two_nodes_in_network_namespaces(tmp_path, cache):
    """The ranks meet only over their own link. The client and Redis use Unix sockets."""
    names, addresses = [f"leaveout{os.getpid()}{side}" for side in "ab"], ["10.231.0.1", "10.231.0.2"]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    with ExitStack() as stack:
        for name in names:
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("cannot make a network namespace here")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
        for number, (name, address) in enumerate(zip(names, addresses, strict=True)):
            for line in (f"address add {address}/30 dev link0", "link set link0 up", "link set lo up"):
                ip(f"-n {name} {line}")
            command = torchrun(
                "--nnodes=2", f"--node-rank={number}", f"--local-addr={address}", interface="link0", master=addresses[0]
            )
            options = [
                "--listen",
                f"unix:{tmp_path}/api",
                "--metrics=",
                "--store",
                tmp_path / "store",
                "--redis",
                cache.url,
            ]
            node = stack.enter_context(
                subprocess.Popen(["ip", "netns", "exec", name, *command, "serve", "--device=cpu", *options])
            )
            stack.callback(node.terminate)
        wait_until((tmp_path / "api").exists, 120)
        module, train, _ = cases()["whole"]
        with leaveout.Client(f"unix:{tmp_path}/api") as client, leaveout.local() as local:
            assert_close(
                client.register("worked", Constant(), WORKED_ROWS, loss="mse").scores(WORKED_QUERY), WORKED_SCORES
            )
            assert_close(*(each.register("m", module, train).scores(train[0][:3]) for each in (client, local)))
