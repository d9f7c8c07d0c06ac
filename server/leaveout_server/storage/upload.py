"""The blobs of one registration, on their way into the store."""

import hashlib
import re
from concurrent.futures import Executor, Future
from pathlib import Path

from leaveout.v1.model_service_pb2 import ModelSpec
from leaveout.wire.errors import Aborted, DataLoss, InvalidArgument
from leaveout_server.storage.files import sync

DIGEST = re.compile(r"[0-9a-f]{64}")


def check_digest(digest: str) -> str:
    if not DIGEST.fullmatch(digest):
        raise InvalidArgument(f"{digest[:80]!r} is not a blob's digest; use its SHA-256 in lower-case hex")
    return digest


def blobs_of(spec: ModelSpec) -> set[str]:
    return {*spec.weights, *spec.rows, *filter(None, [spec.row_weights, spec.ids, spec.preparation.text.tokenizer])}


class Upload:
    """Checks each blob against its digest. Nothing is visible until the store commits it."""

    def __init__(self, folder: Path, stored: Path, spec: ModelSpec, flusher: Executor) -> None:
        self._flusher, self._flushes = flusher, list[Future[None]]()
        self.folder, self.spec, self._stored = folder, spec, stored
        self._wanted = {check_digest(digest) for digest in blobs_of(spec)}
        self.received: dict[str, hashlib._Hash] = {}

    def write(self, digest: str, data: bytes) -> None:
        if digest not in self._wanted:
            raise InvalidArgument(f"the header does not name the blob {digest[:80]!r}")
        if digest not in self.received and self.received:
            # The disk takes the last blob while the next arrives. The commit makes sure of each again.
            self._flushes.append(self._flusher.submit(sync, self.folder / next(reversed(self.received))))
        self.received.setdefault(digest, hashlib.sha256()).update(data)
        with (self.folder / digest).open("ab") as file:
            file.write(data)

    def finish(self) -> None:
        for flush in self._flushes:
            flush.result()  # a failed write is reported only once
        for digest, hasher in self.received.items():
            if hasher.hexdigest() != digest:
                raise DataLoss(f"the blob {digest} arrived incomplete or damaged; register again")
        self.check_complete()

    def check_complete(self) -> None:
        for digest in self._wanted:
            if not self.path(digest).exists():
                raise Aborted(f"the blob {digest} was not uploaded and is not in the store; register again")

    def path(self, digest: str) -> Path:
        return (self.folder if digest in self.received else self._stored) / digest
