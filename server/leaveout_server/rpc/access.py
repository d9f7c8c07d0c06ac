"""Who may call what, and how many calls run at once."""

import hmac
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc

from leaveout.wire import errors

# These change the store, probe it, or run a graph that the caller supplies.
_WRITES = {"RegisterModel", "DeleteModel", "FindMissingBlobs", "EstimateModel"}
STALLED_SECONDS = 5.0


class Tokens:
    """Each list is separated by commas, so that a token can be replaced without a gap."""

    def __init__(self, read_write: str | None, read_only: str | None) -> None:
        self._writers, self._readers = (_credentials(tokens) for tokens in (read_write, read_only))

    def __bool__(self) -> bool:
        return bool(self._writers or self._readers)

    def check(self, offered: str, method: str) -> None:
        def among(credentials: list[bytes]) -> bool:
            return sum(hmac.compare_digest(offered.encode(), known) for known in credentials) > 0

        if not self or among(self._writers):
            return
        if not among(self._readers):
            raise errors.Unauthenticated("the token is missing or wrong; send 'authorization: Bearer TOKEN'")
        if method in _WRITES:
            raise errors.PermissionDenied(f"the token is read-only, and {method} needs one that may write")


def _credentials(tokens: str | None) -> list[bytes]:
    # A secret that was read from a file often ends in a line break.
    found = [f"Bearer {token.strip()}".encode() for token in (tokens or "").split(",") if token.strip()]
    if tokens and not found:
        raise errors.InvalidArgument("the token is empty; set one, or leave the option out")
    if not all(token.isascii() and token.decode().isprintable() for token in found):
        raise errors.InvalidArgument(
            "a token travels in a header, so it must be printable ASCII; separate several by commas"
        )
    return found


@dataclass(eq=False)
class AdmittedCall:
    context: grpc.ServicerContext
    waiting_since: float | None = None  # set while it waits for its caller to read or to send


class Admissions:
    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._calls: set[AdmittedCall] = set()

    def __len__(self) -> int:
        return len(self._calls)

    @contextmanager
    def admit(self, context: grpc.ServicerContext) -> Iterator[AdmittedCall]:
        """At the limit, cancels a call whose caller has stalled, which its client can resume; or else refuses."""
        own = AdmittedCall(context)
        with self._lock:
            if len(self._calls) >= self._most:
                now = time.monotonic()
                stalest = min(self._calls, key=lambda call: call.waiting_since or now)
                if now - (stalest.waiting_since or now) < STALLED_SECONDS:
                    raise errors.Overloaded(f"the server has {self._most} calls in progress; try again shortly")
                self._calls.remove(stalest)
                stalest.context.cancel()
            self._calls.add(own)
        try:
            yield own
        finally:
            with self._lock:
                self._calls.discard(own)
