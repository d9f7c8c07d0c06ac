import pytest
import redis
import torch

import leaveout
from leaveout_server.storage.embedded import EmbeddedRedis
from servers import Process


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
