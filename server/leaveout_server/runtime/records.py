"""Training rows as people have them, for answers."""

import math

import numpy as np

from leaveout.v1.data_pb2 import Examples, Tensor
from leaveout.wire import tensors
from leaveout.wire.columns import Pixels, Sparse, Texts, objects
from leaveout.wire.errors import InvalidArgument, NotFound, listing
from leaveout.wire.preparation.images import thumbnail
from leaveout.wire.preparation.text import TextPreparer
from leaveout.wire.rows import IMAGE, TEXT
from leaveout_server.runtime.contents import Contents
from leaveout_server.storage.blocks import Joined

_THUMBNAIL_BYTES = 30_000
_NUMBER_BYTES = 10


class Records:
    def __init__(self, contents: Contents, packed: bool) -> None:
        self._contents, self._packed = contents, packed

    def ids(self, rows: np.ndarray) -> Tensor | None:
        return None if self._contents.ids is None else tensors.encode(self._contents.ids[rows], self._packed)

    def labels(self, targets: np.ndarray) -> Tensor:
        classes = self._contents.signature.classes
        return tensors.encode(targets if classes is None else classes[targets.astype(np.int64)], packed=False)

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        known = np.arange(self._contents.count) if self._contents.ids is None else self._contents.ids
        if ids.ndim != 1 or not len(ids):
            raise InvalidArgument("ids must be a list with at least one")
        if ids.dtype.kind == "O" and known.dtype.kind != "O":  # as a command line gives them
            known = known.astype(str)
        found: dict[object, list[int]] = {key: [] for key in ids.tolist()}
        for row, key in enumerate(known.tolist()):
            if key in found:
                found[key].append(row)
        if missing := [key for key, rows in found.items() if not rows]:
            raise NotFound(
                f"no training row has the id {listing(missing)}; ids look like {listing(known[:2].tolist())}"
            )
        return np.concatenate(list(found.values()))

    def largest(self, rows: np.ndarray) -> int:
        """Roughly, the most bytes that one of them takes in a message."""
        blocks = self._contents.blocks
        first = blocks[0]
        size = 0 if first.targets is None else _NUMBER_BYTES * math.prod(first.targets.shape[1:])
        if isinstance(first.inputs[0], Pixels):
            return size + _THUMBNAIL_BYTES
        for at, (name, column) in enumerate(first.raw.items() or [("", x) for x in first.inputs]):
            if isinstance(column, Texts):
                (texts,) = Joined([[block.raw[name]] for block in blocks]).gather(rows)
                size += max(len("".join(own).encode()) + 4 * len(own) for own in texts.reshape(len(rows), -1))
            elif isinstance(column, Sparse):
                size += 4 * _NUMBER_BYTES * max(len(block.inputs[at].values) // len(block) + 1 for block in blocks)  # type: ignore[attr-defined]
            else:
                size += _NUMBER_BYTES * math.prod(column.shape[1:])
        return size

    def examples(self, rows: np.ndarray) -> Examples:
        contents, blocks = self._contents, self._contents.blocks
        first, names = blocks[0], contents.signature.names
        inputs: dict[str, np.ndarray | Sparse] = {}
        if first.raw:
            gathered = Joined([[block.raw[name] for name in first.raw] for block in blocks]).gather(rows)
            raw = dict(zip(first.raw, gathered, strict=True))
        elif isinstance(first.inputs[0], Pixels):
            (pixels,) = Joined([[getattr(block.inputs[0], "stored", block.inputs[0])] for block in blocks]).gather(rows)
            raw = {IMAGE: objects(map(thumbnail, pixels))}
        else:
            arrays = dict(zip(names, Joined([block.inputs for block in blocks]).gather(rows), strict=True))
            if isinstance(contents.preparer, TextPreparer):
                raw = {TEXT: objects(contents.preparer.decode(arrays))}
            else:
                raw = dict(zip(contents.spec.inputs[0].columns, arrays[names[0]].T, strict=False))
            for (name, array), column in zip(() if raw else arrays.items(), first.inputs, strict=False):
                inputs[name] = Sparse.from_dense(array) if isinstance(column, Sparse) else array
        targets = None
        # A language model's labels only repeat its text.
        if first.targets is not None and not (raw and contents.tokens.labels_align):
            targets = self.labels(Joined([block.columns()[-1:] for block in blocks]).gather(rows)[0])
        encoded = ({name: tensors.encode(x, self._packed) for name, x in named.items()} for named in (inputs, raw))
        return Examples(inputs=next(encoded), raw=next(encoded), targets=targets)
