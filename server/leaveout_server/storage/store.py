"""The durable store: what users gave, in immutable versions that share equal blobs.

blobs/DIGEST                      weights, rows, row weights, ids and tokenizers
models/NAME/VERSION/spec.pb       the ModelSpec, which VERSION is a digest of
models/NAME/VERSION/record.json   the format, and when the version was last registered
models/NAME/VERSION/info.pb       a checksum and the ModelInfo of its last build; absent until it is ready
incoming/                         uploads under way
deleted/NAME@VERSION              a deleted version that may still be in Redis
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from xxhash import xxh3_64_digest

from leaveout.v1.model_service_pb2 import STATE_READY, ModelInfo, ModelSpec, Plan
from leaveout.wire.errors import DataLoss, Error, FailedPrecondition, InvalidArgument, NotFound
from leaveout_server.storage.blob import Blob, damaged, is_intact, unreadable
from leaveout_server.storage.files import locked, sync, write_atomically
from leaveout_server.storage.upload import DIGEST, Upload, blobs_of, check_digest

FORMAT = 2  # its specs have fields that the first release would ignore, and so answer wrongly
_NAME = re.compile(r"[A-Za-z0-9_-]([A-Za-z0-9_.-]{0,126}[A-Za-z0-9_-])?")
_VERSION = re.compile(r"[0-9a-f]{16}")
# The tag of a fixed64 with the highest field number, so that a file with a checksum is still a ModelInfo.
_CHECKSUM_TAG = b"\xf9\xff\xff\xff\x0f"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Key:
    name: str
    version: str

    @property
    def prefix(self) -> str:
        """Of the names of its values in the cache."""
        return f"{self.name}:{self.version}:"

    @staticmethod
    def of(name: str, spec: ModelSpec) -> "Key":
        return Key(check_name(name), _version_of(spec.SerializeToString(deterministic=True)))


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{name[:200]!r} is not a model name; use up to 128 letters, digits, '-', '_' and inner dots"
        )
    return name


def _version_of(spec: bytes) -> str:
    return hashlib.sha256(spec).hexdigest()[:16]


def _with_checksum(info: bytes) -> bytes:
    return _CHECKSUM_TAG + xxh3_64_digest(info) + info


def _describe(key: Key, file: str) -> str:
    return f"{file} of the model {key.name!r}, version {key.version},"


class Store:
    """Several processes may share one. Changes are made under a lock, and appear by renaming."""

    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._blobs, self._models, self._incoming = (root / name for name in ("blobs", "models", "incoming"))
        self._lock, self._deleted = root / "lock", root / "deleted"
        for folder in (self._blobs, self._models, self._incoming, self._deleted):
            folder.mkdir(mode=0o700, exist_ok=True)
        with locked(self._lock):
            self._drop_abandoned_uploads()
            self._drop_unused_blobs()

    def _drop_abandoned_uploads(self) -> None:
        for folder in self._incoming.iterdir():
            # An upload holds its lock while its process lives.
            with suppress(BlockingIOError, FileNotFoundError), locked(folder / "lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder, ignore_errors=True)

    def disk(self) -> shutil._ntuple_diskusage:
        return shutil.disk_usage(self._blobs)

    def blob(self, digest: str, upload: Upload | None = None) -> Blob:
        path = upload.path(digest) if upload else self._blobs / digest
        return Blob(path, in_use=lambda: (used := self._used_blobs()) is None or digest in used)

    def missing(self, digests: Iterable[str]) -> list[str]:
        """The digests whose blobs are absent or damaged."""
        return [digest for digest in digests if not is_intact(self._blobs / check_digest(digest))]

    @contextmanager
    def upload(self, spec: ModelSpec) -> Iterator[Upload]:
        with ExitStack() as stack:
            with locked(self._lock):
                self._drop_abandoned_uploads()
                folder = Path(tempfile.mkdtemp(dir=self._incoming))
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                stack.enter_context(locked(folder / "lock"))
            yield Upload(folder, self._blobs, spec, stack.enter_context(ThreadPoolExecutor(1)))

    def commit(self, key: Key, upload: Upload) -> None:
        """Stores the version, or repairs it, and makes it the name's most recently registered."""
        for digest in upload.received:
            sync(upload.path(digest))
        with locked(self._lock):
            upload.check_complete()
            # Later than every other version, even if the replicas' clocks disagree.
            stamp = max([time.time_ns(), *(self._registered(other) + 1 for other in self.versions(key.name))])
            record = json.dumps({"format": FORMAT, "registered": stamp}).encode()
            for digest in upload.received:
                upload.path(digest).replace(self._blobs / digest)
            sync(self._blobs)
            folder = self._folder(key)
            draft = folder if folder.exists() else upload.folder / "version"
            draft.mkdir(exist_ok=True)
            write_atomically(draft / "spec.pb", upload.spec.SerializeToString(deterministic=True))
            try:
                with suppress(NotFound):
                    self._info(key)
            except DataLoss:
                (folder / "info.pb").unlink()  # the next build writes it
            write_atomically(draft / "record.json", record)
            if draft != folder:
                folder.parent.mkdir(exist_ok=True)
                draft.rename(folder)
                sync(folder.parent)
                sync(self._models)

    def _folder(self, key: Key) -> Path:
        if not _VERSION.fullmatch(key.version):
            raise self.not_found(key)
        return self._models / check_name(key.name) / key.version

    def not_found(self, key: Key) -> NotFound:
        return NotFound(f"the model {key.name!r} has no version {key.version[:80]!r}; list the models to see them")

    def has(self, key: Key) -> bool:
        """Only for keys that the store has accepted before: it is on every query's path, and checks nothing."""
        return os.path.exists(f"{self._models}/{key.name}/{key.version}")

    def _read(self, key: Key, file: str) -> bytes | None:
        """None if the version lacks the file."""
        try:
            return (self._folder(key) / file).read_bytes()
        except FileNotFoundError:
            if self.has(key):
                return None
            raise self.not_found(key) from None
        except OSError as error:
            raise unreadable(_describe(key, file), error) from None

    def _record(self, key: Key) -> tuple[int, int]:
        """The version's format, and when it was last registered."""
        data = self._read(key, "record.json")
        try:
            record = json.loads(data or b"")
            return int(record["format"]), int(record["registered"])
        except (KeyError, TypeError, ValueError):
            raise damaged(_describe(key, "record.json")) from None

    def _registered(self, key: Key) -> int:
        """When it was last registered. With a damaged record, the latest possible, so no older version overtakes it."""
        try:
            return self._record(key)[1]
        except Error:
            return self._folder(key).stat().st_mtime_ns

    def names(self) -> list[str]:
        return sorted(folder.name for folder in self._models.iterdir() if _NAME.fullmatch(folder.name))

    def versions(self, name: str) -> list[Key]:
        """In the order in which they were last registered. Damaged ones are among them."""
        try:
            found = os.listdir(self._models / check_name(name))
        except (FileNotFoundError, NotADirectoryError):
            return []
        stamps = {}
        for key in (Key(name, version) for version in found if _VERSION.fullmatch(version)):
            with suppress(FileNotFoundError):  # deleted meanwhile
                stamps[key] = self._registered(key)
        return sorted(stamps, key=stamps.__getitem__)

    def all_versions(self) -> list[Key]:
        return [key for name in self.names() for key in self.versions(name)]

    def _check_format(self, key: Key) -> None:
        if (found := self._record(key)[0]) > FORMAT:
            raise FailedPrecondition(f"{key.name!r} was stored in format {found} by a newer leaveout; upgrade")

    def _spec(self, key: Key) -> ModelSpec:
        data = self._read(key, "spec.pb")
        if data is None or _version_of(data) != key.version:
            raise damaged(_describe(key, "spec.pb"))
        return ModelSpec.FromString(data)

    def spec(self, key: Key) -> ModelSpec:
        self._check_format(key)
        return self._spec(key)

    def _info(self, key: Key) -> ModelInfo | None:
        if (data := self._read(key, "info.pb")) is None:
            return None
        # Format 1 has no checksum.
        body = data[len(_CHECKSUM_TAG) + 8 :] if data.startswith(_CHECKSUM_TAG) else data
        with suppress(DecodeError):
            info = ModelInfo.FromString(body)
            whole = Key(info.name, info.version) == key and info.state == STATE_READY and info.index.isalpha()
            if whole and data in (body, _with_checksum(body)):
                return info
        raise damaged(_describe(key, "info.pb"))

    def ready_info(self, key: Key) -> ModelInfo | None:
        with suppress(NotFound):
            self._record(key)
            return self._info(key)
        return None

    def mark_ready(self, key: Key, info: ModelInfo) -> None:
        """Stores the info, unless it is stored already."""
        if (stored := self.ready_info(key)) == info:
            return
        # A full disk must not stop a version that was ready from being served.
        with suppress(OSError) if stored else nullcontext(), locked(self._lock):
            if not self.has(key):
                raise self.not_found(key)
            write_atomically(self._folder(key) / "info.pb", _with_checksum(info.SerializeToString()))

    def add_plan(self, key: Key, plan: Plan) -> None:
        """To a ready version's info, unless a build or another replica has given it one meanwhile."""
        with locked(self._lock):
            if (info := self.ready_info(key)) and not info.HasField("plan"):
                info.plan.CopyFrom(plan)
                write_atomically(self._folder(key) / "info.pb", _with_checksum(info.SerializeToString()))

    def delete(self, keys: Iterable[Key]) -> None:
        with locked(self._lock):
            for key in keys:
                folder = self._folder(key)
                if not folder.exists():
                    raise self.not_found(key)
                # A rename needs no free space, so this works on a full disk.
                remains = self._deleted / f"{key.name}@{key.version}"
                shutil.rmtree(remains, ignore_errors=True)
                folder.rename(remains)
                sync(folder.parent)
                for file in remains.iterdir():
                    with suppress(OSError):  # NFS keeps a file that is being read; `forget` takes it
                        file.unlink()
                with suppress(OSError):  # other versions remain
                    folder.parent.rmdir()
            self._drop_unused_blobs()

    def deleted(self) -> list[Key]:
        """The versions that were deleted, and that `forget` has not been told of."""
        return [Key(*folder.name.split("@")) for folder in self._deleted.glob("*@*")]

    def forget(self, key: Key) -> None:
        with locked(self._lock):
            shutil.rmtree(self._deleted / f"{key.name}@{key.version}", ignore_errors=True)

    def _used_blobs(self) -> set[str] | None:
        """None if any blob might be: a version's spec is damaged, or in a format that this release cannot read."""
        used: set[str] = set()
        for key in self.all_versions():
            try:
                with suppress(DataLoss):  # the spec is checked by itself
                    self._check_format(key)
                used |= blobs_of(self._spec(key))
            except NotFound:
                continue
            except Error:
                log.warning("no blob is freed while a version's spec cannot be read", extra={"fields": vars(key)})
                return None
        return used

    def _drop_unused_blobs(self) -> None:
        if (used := self._used_blobs()) is not None:
            for blob in self._blobs.iterdir():
                if DIGEST.fullmatch(blob.name) and blob.name not in used:
                    blob.unlink()
