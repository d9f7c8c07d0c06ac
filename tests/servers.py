"""Real servers for tests: `leaveout serve` in its own process, and the same server in this one."""

import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, nullcontext
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from prometheus_client.parser import text_string_to_metric_families

import leaveout
from leaveout.v1 import influence_service_pb2 as influence_pb
from leaveout.v1 import model_service_pb2 as models_pb
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub
from leaveout_server.rpc.server import Config, Server

COMMAND = str(Path(sys.executable).with_name("leaveout"))


class Process:
    def __init__(self, store, *options, command=(COMMAND,), log=None):
        arguments = [*command, "serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--store", store]
        with open(log, "w") if log else nullcontext() as errors:
            self.process = subprocess.Popen(
                [*map(str, [*arguments, *options])], stdout=subprocess.PIPE, stderr=errors, text=True
            )
        greeting = self.process.stdout.readline()
        self.address, self.metrics_address = re.findall(r"127\.0\.0\.1:\d+", greeting)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        self.process.communicate(timeout=60)


@contextmanager
def serving(store, **options):
    """Yields a server on loopback, and its client."""
    server = Server(Config("127.0.0.1:0", Path(store), "127.0.0.1:0", **options))
    try:
        with leaveout.Client(server.address) as client:
            yield server, client
    finally:
        server.close()


def scrape(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"http://{server.metrics_address}/metrics").read().decode()


def metric(server, name, **labels):
    """The sum of the matching samples in a real scrape."""
    text = scrape(server)
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def asked_in_json(address, method, body):
    """Calls a streaming method with bare stubs, and returns its replies as JSON would give them."""
    for messages, stub in ((influence_pb, InfluenceServiceStub), (models_pb, ModelServiceStub)):
        if request := getattr(messages, f"{method}Request", None):
            with grpc.insecure_channel(address) as channel:
                return [MessageToDict(reply) for reply in getattr(stub(channel), method)(ParseDict(body, request()))]
    raise KeyError(method)


def scores_by_stubs(client, name, queries):
    replies = asked_in_json(
        client.address, "ScoreInfluence", {"model": {"name": name}, "queries": queries, "allScores": True}
    )
    return [result["scores"] for reply in replies for result in reply["results"]]
