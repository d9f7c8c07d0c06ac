"""A Redis of the server's own, on a private socket, and folders that go when the server's process does."""

import select
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from leaveout.wire.errors import Unavailable

# The shell holds the reading end of a pipe, so it also learns of a parent that was killed outright.
_WATCHDOG = """
folder=$1; shift
if [ $# != 0 ]; then "$@" </dev/null & fi
exec >&-; read _; kill -9 $! 2>/dev/null; wait; command -p rm -rf "$folder"
"""
_LONGEST_SOCKET_PATH = 100
_START_SECONDS = 20


def private_folder() -> Path:
    """A folder that only this user can enter, with a path short enough for a Unix socket."""
    short = len(tempfile.gettempdir().encode()) + len("/leaveout-12345678/server.sock") <= _LONGEST_SOCKET_PATH
    return Path(tempfile.mkdtemp(prefix="leaveout-", dir=None if short else "/tmp"))


class Watchdog:
    """Runs a command, if given one. On `close`, or when this process dies, it kills that and removes the folder."""

    def __init__(self, folder: Path, *command: str) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "sh", str(folder), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def command_ends_within(self, seconds: float) -> bool:
        """For a command that prints nothing: it alone holds the pipe open."""
        assert self._shell.stdout
        pipe = select.poll()
        pipe.register(self._shell.stdout, select.POLLIN)
        return bool(pipe.poll(1000 * seconds))

    def close(self) -> None:
        self._shell.communicate(b"\n")


class EmbeddedRedis:
    def __init__(self, most_bytes: int) -> None:
        binary = shutil.which("redis-server") or shutil.which("valkey-server")
        if binary is None:
            raise Unavailable("there is no redis-server or valkey-server on PATH")
        folder = private_folder()
        path = folder / "redis.sock"
        self.url = f"unix://{path}"
        options = {
            "port": 0,
            "unixsocket": path,
            "unixsocketperm": 700,
            "dir": folder,
            "save": "",
            "logfile": "/dev/null",
            "maxmemory": most_bytes,
            "maxmemory-policy": "allkeys-lru",
        }
        arguments = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
        self._watchdog = Watchdog(folder, binary, *arguments)
        deadline = time.monotonic() + _START_SECONDS
        while not _listening(path):
            if self._watchdog.command_ends_within(0.005) or time.monotonic() > deadline:
                self.close()
                raise Unavailable(f"{binary} did not start")

    def close(self) -> None:
        self._watchdog.close()


def _listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
