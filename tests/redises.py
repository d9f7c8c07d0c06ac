"""Real Redis servers on loopback, for tests that stop, fill or cluster them."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import redis

from servers import wait_until

VALKEY = "valkey-server"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Redis:
    def __init__(self, folder, *options, binary=None, tls=None):
        if binary and not shutil.which(binary):
            pytest.skip(f"{binary} is not installed; run .ci/tools")
        binary, self.port = binary or shutil.which("redis-server") or VALKEY, free_port()
        (folder := Path(folder) / f"redis-{self.port}").mkdir()
        listening, self.url = ["--port", self.port], f"redis://127.0.0.1:{self.port}"
        if tls:
            listening = ["--port", 0, "--tls-port", self.port, "--tls-cert-file", tls[0], "--tls-key-file", tls[1]]
            listening += ["--tls-auth-clients", "no"]
            self.url = f"rediss://127.0.0.1:{self.port}?ssl_ca_certs={tls[0]}"
        self._command = [
            *map(str, [binary, "--bind", "127.0.0.1", "--dir", folder, "--save", "", *listening, *options])
        ]
        self.client = redis.Redis(host="127.0.0.1", port=self.port)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.kill()


@contextmanager
def cluster(folder):
    """Three nodes, each with a third of the slots."""
    with ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        nodes = [stack.enter_context(Redis(folder, "--cluster-enabled", "yes", "--cluster-port", bus)) for bus in buses]
        for number, node in enumerate(nodes):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_until(lambda: all("cluster_state:ok" in str(x.client.execute_command("CLUSTER", "INFO")) for x in nodes))
        yield nodes
