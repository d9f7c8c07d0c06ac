import os
import shutil
from pathlib import Path

import pytest
import redis
import torch

import leaveout
from leaveout_server.storage.embedded import EmbeddedRedis
from servers import Process


def pytest_configure():
    """Without a Redis, servers would quietly cache on disk, and the tests would not try what they say."""
    os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[1] / ".tools/programs/bin")
    if not (shutil.which("redis-server") or shutil.which("valkey-server")):
        raise pytest.UsageError("the tests need redis-server or valkey-server; `make test` installs one")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def client():
    """A real server with a real Redis. It takes the GPU, if there is one."""
    with leaveout.local() as client:
        yield client


@pytest.fixture(scope="session")
def remote(tmp_path_factory):
    with Process(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture(params=["local", "remote"])
def either_client(request):
    if request.param == "local":
        yield request.getfixturevalue("client")
    else:
        with leaveout.Client(request.getfixturevalue("remote").address) as client:
            yield client


@pytest.fixture
def cache():
    """A connection to a Redis that outlives the servers of a test. Its address is `.url`."""
    embedded = EmbeddedRedis(2**30)
    with redis.Redis.from_url(embedded.url) as connection:
        connection.url = embedded.url
        yield connection
    embedded.close()
