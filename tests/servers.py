"""Real servers for tests: `leaveout serve` in its own process, and the same server in this one."""

import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import leaveout
from leaveout_server.rpc.server import Config, Server

COMMAND = str(Path(sys.executable).with_name("leaveout"))


class Process:
    def __init__(self, store, *options):
        arguments = [COMMAND, "serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--store", store]
        self.process = subprocess.Popen([*map(str, arguments), *options], stdout=subprocess.PIPE, text=True)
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
        with leaveout.Client(server.address, token=options.get("token")) as client:
            yield server, client
    finally:
        server.close()


def metric(server, name, **labels):
    """The sum of the matching samples in a real scrape."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(f"http://{server.metrics_address}/metrics").read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
