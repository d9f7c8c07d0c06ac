"""The steps from a user's object to `Rows`. Each kind of input overrides those that it does differently."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from leaveout.data.arrays import numeric_rows, with_targets
from leaveout.data.chunks import Chunk, Stream, is_chat
from leaveout.data.datasets import stream_of
from leaveout.data.frames import by_name, cells, check_aligned, index_of
from leaveout.v1.preparation_pb2 import Preparation
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.labels import renumbered
from leaveout.wire.preparation.base import Place
from leaveout.wire.rows import IDS, LABELS, MASK, ONLY_INPUT, Rows, as_array
from leaveout.wire.tasks import NO_TOKENS, TokenTask

Columns = Mapping[str, Any]


@dataclass
class Reader:
    """Reads arrays, which every model takes. A subclass also reads the raw rows of its `preparation`."""

    preparation: Preparation = field(default_factory=Preparation)
    keywords: Collection[str] | None = None  # the inputs that a dataset may fill; None is any
    columns: Sequence[str] = ()
    target_columns: Sequence[str] = ()
    task: TokenTask = NO_TOKENS
    class_names: Sequence[str] = ()

    rows_at_once = 0  # the most raw rows that are prepared together; 0 is any number
    row_axes: ClassVar[int] = 1  # the most that one row can have
    reads_items: ClassVar[bool] = False  # a raw row is one item, such as a text, and not a line of named columns

    def stream(self, data: Any) -> Stream:
        listed = isinstance(data, list) and len(data) > 0
        examples = listed and isinstance(data[0], tuple) and len(data[0]) == 2 and self.is_example(*data[0])
        if found := stream_of(iter(data) if examples else data):
            return found
        is_pair = isinstance(data, tuple) or (listed and len(data) == 2 and self._holds_rows(data[0]))
        if is_pair and len(data) != 2:
            raise InvalidArgument(
                f"rows must be a pair (inputs, targets), not {len(data)} things; use a dict for several inputs"
            )
        return Stream([Chunk(*data) if is_pair else Chunk(data)])

    def read(self, data: Any, noun: str) -> Iterator[tuple[Rows, Place, Any]]:
        """Yields rows, with `raw` if they still need preparing; where they stand; and their inputs as given."""
        source, first = self.stream(data), 0
        for whole in source.chunks:
            labelled, chunk = check_aligned(_parts(whole)), self._picked(whole)
            if self.reads_items and self.is_lone(chunk.inputs):
                listed = chunk.targets is None or np.ndim(chunk.targets)
                chunk = Chunk([chunk.inputs], chunk.targets if listed else [chunk.targets])
            is_raw = self.is_raw(chunk.inputs)
            for piece in _pieces(chunk, self.rows_at_once * is_raw):
                place = Place(noun, first)
                rows = self._rows(piece, is_raw, place)
                if rows.targets is not None and rows.targets.dtype.kind == "i":
                    rows = replace(rows, targets=renumbered(rows.targets[:], source.classes, self.class_names, place))
                index = None if piece.ids is None else as_array(piece.ids, "ids")
                yield replace(rows, labelled=labelled, index=index), place, piece.inputs
                first += len(rows)
        if not first:
            raise InvalidArgument("there are no rows; pass at least one")

    def is_example(self, given: Any, target: Any) -> bool:
        """Whether a list's first pair is (input, target), and not two numbers or two sentences."""
        return self.reads_items or np.ndim(given) > 0

    def pick(self, named: dict[str, Any], targets: Any, from_dataset: bool) -> tuple[Any, Any]:
        """The inputs and the targets, from named columns whose labels have been taken out as `targets`."""
        if self.columns and named.keys() - {ONLY_INPUT}:
            return np.column_stack([cells(x) for x in by_name(named, self.columns).values()]), targets
        if not from_dataset or self.keywords is None:
            return named, targets
        if IDS in named and MASK not in named:  # lengths may be equal in one chunk, and differ in the next
            named[MASK] = [np.ones(len(row), np.int64) for row in named[IDS]]
        return {name: x for name, x in named.items() if name in self.keywords} or one_of(named, ()), targets

    def is_lone(self, given: Any) -> bool:
        """Whether it is one item, which stands for a list of one."""
        return isinstance(given, str | bytes | os.PathLike) or is_chat(given) or hasattr(given, "getbands")

    def is_raw(self, inputs: Any) -> bool:
        """Whether the inputs still need preparing."""
        return False

    def raw(self, inputs: Any, targets: Any, place: Place) -> tuple[Columns, Any]:
        """The raw columns that the preparation takes, and the targets unless they are among those."""
        raise NotImplementedError

    def sendable(self, raw: Columns, place: Place) -> Columns:
        """Raw columns as a request can hold them."""
        return raw

    def readable(self, raw: Columns) -> Columns:
        """Raw columns as a report shows them."""
        return raw

    def _holds_rows(self, value: Any) -> bool:
        return isinstance(value, Mapping) or len(getattr(value, "shape", ())) > self.row_axes

    def _picked(self, chunk: Chunk) -> Chunk:
        inputs, targets = chunk.inputs, chunk.targets
        ids = index_of(inputs) if chunk.ids is None else chunk.ids
        if self.reads_items and hasattr(inputs, "columns"):
            inputs = by_name(inputs, ())
        if not isinstance(inputs, Mapping):
            return Chunk(inputs, targets, ids)
        named = dict(inputs)
        for key in (LABELS, "label") if chunk.from_dataset or self.reads_items else (LABELS,):
            labels = None if key in self.columns else named.pop(key, None)
            # A language model has no use for a data set's class labels.
            targets = labels if targets is None and not (self.task.generative and key != LABELS) else targets
        return Chunk(*self.pick(named, targets, chunk.from_dataset), ids)

    def _rows(self, chunk: Chunk, is_raw: bool, place: Place) -> Rows:
        if is_raw:
            raw, targets = self.raw(chunk.inputs, chunk.targets, place)
            return with_targets(Rows({}, None, raw=raw), targets, self.target_columns)
        found = numeric_rows(chunk.inputs, chunk.targets, self.columns, place.first, self.preparation.text.pad_left)
        return with_targets(*found, self.target_columns)


def _pieces(chunk: Chunk, size: int) -> Iterator[Chunk]:
    """Cuts a chunk into pieces of `size` rows, as raw rows can grow a great deal when they are prepared."""
    count = len(chunk.inputs) if size and not isinstance(chunk.inputs, Mapping) else 0
    if count <= size or (chunk.targets is not None and len(chunk.targets) != count):
        yield chunk
        return
    for start in range(0, count, size):
        parts = (chunk.inputs, chunk.targets, chunk.ids)
        inputs, targets, ids = (None if x is None else getattr(x, "iloc", x)[start : start + size] for x in parts)
        yield Chunk(inputs, targets, ids)


def _parts(chunk: Chunk) -> dict[str, Any]:
    inputs = chunk.inputs
    named = {f"the input {key!r}": x for key, x in inputs.items()} if isinstance(inputs, Mapping) else {}
    return (named or {"the inputs": inputs}) | {"the targets": chunk.targets}


def has_items(inputs: Any) -> bool:
    return not isinstance(inputs, Mapping) and hasattr(inputs, "__len__") and len(inputs) > 0


def one_of(named: Mapping[str, Any], usual: Sequence[str]) -> Any:
    found = [name for name in usual if name in named] or list(named)
    if found and (len(found) == 1 or found[0] in usual):
        return named[found[0]]
    remedy = f"name it {usual[-1]!r}" if usual else "name the columns as the module's forward names its arguments"
    raise InvalidArgument(f"it is not clear which of the columns {listing(named)} is the input; {remedy}")
