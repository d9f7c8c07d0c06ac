"""The real server, inside the caller's process."""

import os
import shutil
import weakref
from contextlib import ExitStack
from pathlib import Path

from leaveout.client import Client
from leaveout.wire.extras import needs_extra


class _LocalClient(Client):
    def __init__(self, address: str, running: ExitStack) -> None:
        super().__init__(address, retry_seconds=5)
        self._stop = weakref.finalize(self, running.close)

    def close(self) -> None:
        super().close()
        self._stop()


def local(store: str | os.PathLike[str] | None = None, redis: str | None = None, device: str = "auto") -> Client:
    """Starts a server that only this user can reach, and returns its client. Closing the client stops it.

    By default the store is temporary, and the cache is a Redis from PATH or else a temporary folder.
    """
    with needs_extra("server"):
        from leaveout_server.rpc.server import Config, Server
        from leaveout_server.storage.embedded import private_folder

    with ExitStack() as stack:
        folder = private_folder()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        kept_in = folder / "store" if store is None else Path(store).expanduser().absolute()
        server = Server(Config(f"unix:{folder / 'server.sock'}", kept_in, redis=redis, device=device))
        stack.callback(server.close, 1)  # without a moment's grace, gRPC logs the connection's end as an error
        return _LocalClient(server.address, stack.pop_all())
