"""Reads chunks of rows in the form that a model takes: numbers, a table, text or images."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from leaveout.columns import Column, objects
from leaveout.errors import InvalidArgument, listing
from leaveout.frames import by_name, cells, index_of
from leaveout.preparation.base import Place
from leaveout.rows import (
    CHAT,
    COMPLETION,
    IDS,
    IMAGE,
    LABELS,
    MASK,
    ONLY_INPUT,
    TEXT,
    Rows,
    as_array,
    numeric_rows,
    with_targets,
)
from leaveout.sources import Chunk, Stream, stream_of
from leaveout.v1.preparation_pb2 import Preparation

_TARGET_KEYS = (LABELS, "label")
_ROWS_AT_ONCE = {"text": 1024, "image": 64}


def stream(data: Any, kind: str | None) -> Stream:
    if found := stream_of(data, kind == "image"):
        return found
    is_pair = isinstance(data, tuple) or (isinstance(data, list) and len(data) == 2 and _is_input(data[0], kind))
    if is_pair and len(data) != 2:
        raise InvalidArgument(
            f"rows must be a pair (inputs, targets), not {len(data)} things; use a dict for several inputs"
        )
    return Stream([Chunk(*data) if is_pair else Chunk(data)])


def _is_input(value: Any, kind: str | None) -> bool:
    """Whether a list of two things is a pair rather than two rows."""
    return isinstance(value, Mapping) or len(getattr(value, "shape", ())) > (3 if kind == "image" else 1)


@dataclass(frozen=True)
class Form:
    preparation: Preparation = field(default_factory=Preparation)
    keywords: Collection[str] | None = None  # the inputs that a dataset may fill; None is any
    columns: Sequence[str] = ()
    target_columns: Sequence[str] = ()
    generative: bool = False  # its targets are text too
    rows_at_once: int = 0

    @property
    def kind(self) -> str | None:
        return self.preparation.WhichOneof("kind")

    def read(self, chunks: Stream, noun: str) -> Iterator[tuple[Rows, Place, Any]]:
        """Yields rows, with `raw` if they still need preparing; where they stand; and their inputs as given."""
        first = 0
        for whole in chunks.chunks:
            for chunk in self._pieces(self._picked(whole)):
                place = Place(noun, first)
                rows = self._rows(chunk, place)
                yield (
                    rows if chunk.ids is None else replace(rows, index=as_array(chunk.ids, "ids")),
                    place,
                    chunk.inputs,
                )
                first += len(rows)
        if not first:
            raise InvalidArgument("there are no rows; pass at least one")

    def _is_raw(self, inputs: Any) -> bool:
        if self.kind == "table":
            return not (isinstance(inputs, Mapping) and list(inputs) == [ONLY_INPUT])
        if self.kind is None or isinstance(inputs, Mapping) or not hasattr(inputs, "__len__") or not len(inputs):
            return False
        first = next(iter(inputs))
        if self.kind == "image":
            return "float" not in str(getattr(first, "dtype", "float" if isinstance(first, list) else ""))
        first = (
            first[0]
            if isinstance(first, Sequence | np.ndarray) and not isinstance(first, str) and len(first)
            else first
        )
        return isinstance(first, str | Mapping) or first is None or (hasattr(inputs, "iloc") and inputs.ndim == 1)

    def _picked(self, chunk: Chunk) -> Chunk:
        """Finds the inputs and targets among a mapping's or frame's columns."""
        inputs, targets = chunk.inputs, chunk.targets
        if self.kind in ("text", "image") and isinstance(inputs, str | bytes | os.PathLike):
            inputs, targets = [inputs], targets if targets is None or np.ndim(targets) else [targets]
        ids = index_of(inputs) if chunk.ids is None else chunk.ids
        if self.kind in ("text", "image") and hasattr(inputs, "columns"):
            inputs = by_name(inputs, ())
        if not isinstance(inputs, Mapping):
            return Chunk(inputs, targets, ids)
        named = dict(inputs)
        for key in _TARGET_KEYS if chunk.from_dataset or self.kind in ("text", "image") else (LABELS,):
            labels = named.pop(key, None)
            targets = labels if targets is None else targets
        if self.kind == "text" and IDS not in named and ONLY_INPUT not in named:
            prompts = self.generative and COMPLETION in named
            targets = named.pop(COMPLETION) if prompts else targets
            return Chunk(_one_of(named, ("prompt", TEXT) if prompts else ("messages", TEXT)), targets, ids)
        if self.kind == "image" and not named.keys() & {*(self.keywords or ()), ONLY_INPUT}:
            return Chunk(_one_of(named, (IMAGE, "img")), targets, ids)
        if self.columns and self.kind is None and named.keys() - {ONLY_INPUT}:
            return Chunk(np.column_stack([cells(x) for x in by_name(named, self.columns).values()]), targets, ids)
        if chunk.from_dataset and self.keywords is not None and self.kind != "table":
            if IDS in named and MASK not in named:  # lengths may be equal in one chunk, and differ in the next
                named[MASK] = [np.ones(len(row), np.int64) for row in named[IDS]]
            taken = {name: column for name, column in named.items() if name in self.keywords}
            return Chunk(taken or _one_of(named, ()), targets, ids)
        return Chunk(named, targets, ids)

    def _pieces(self, chunk: Chunk) -> Iterator[Chunk]:
        """Raw rows are prepared a few at a time, as they can grow a great deal."""
        size = self.rows_at_once or _ROWS_AT_ONCE.get(self.kind or "", 0)
        whole = not size or isinstance(chunk.inputs, Mapping) or not self._is_raw(chunk.inputs)
        if (
            whole
            or len(chunk.inputs) <= size
            or (chunk.targets is not None and len(chunk.targets) != len(chunk.inputs))
        ):
            yield chunk
            return
        for start in range(0, len(chunk.inputs), size):
            parts = (chunk.inputs, chunk.targets, chunk.ids)
            inputs, targets, ids = (None if x is None else getattr(x, "iloc", x)[start : start + size] for x in parts)
            yield Chunk(inputs, targets, ids)

    def _rows(self, chunk: Chunk, place: Place) -> Rows:
        inputs, targets = chunk.inputs, chunk.targets
        if not self._is_raw(inputs):
            rows, targets = numeric_rows(inputs, targets, self.columns, place.first)
            return with_targets(rows, targets, self.target_columns)
        raw: dict[str, Column]
        if self.kind == "table":
            raw = dict(table_cells(inputs, self.columns, [column.name for column in self.preparation.table.columns]))
        elif self.kind == "image":
            raw = {IMAGE: _pictures(inputs)}
        elif _is_chat(next(iter(inputs))):
            from leaveout.chats import chat_parts

            if targets is not None:
                raise InvalidArgument("chats take no targets; make the answer the assistant's last message")
            raw = {CHAT: chat_parts(list(inputs), self.preparation.text, place)}
        else:
            raw = {TEXT: _strings(inputs, place, "text")}
            if self.generative and targets is not None:
                raw[COMPLETION], targets = _strings(targets, place, "completion"), None
        return with_targets(Rows({}, None, raw=raw), targets, self.target_columns)


def _one_of(named: Mapping[str, Any], usual: Sequence[str]) -> Any:
    found = [name for name in usual if name in named] or list(named)
    if found and (len(found) == 1 or found[0] in usual):
        return named[found[0]]
    remedy = f"name it {usual[-1]!r}" if usual else "name the columns as the module's forward names its arguments"
    raise InvalidArgument(f"it is not clear which of the columns {listing(named)} is the input; {remedy}")


def table_cells(inputs: Any, order: Sequence[str], wanted: Sequence[str]) -> dict[str, np.ndarray]:
    """`order` names the columns of a plain array, if those can be known."""
    if not isinstance(inputs, Mapping) and not hasattr(inputs, "columns"):
        array = np.asarray(inputs, None if hasattr(inputs, "dtype") else object)
        if array.shape[1:] != (len(order),):
            raise InvalidArgument(f"the model takes a data frame with the columns {listing(wanted or order)}")
        inputs = dict(zip(order, array.T, strict=True))
    elif hasattr(inputs, "iloc") and list(inputs.columns) == list(range(len(order))):
        inputs = inputs.set_axis(order, axis=1)
    return {name: cells(column) for name, column in by_name(inputs, wanted).items()}


def _is_chat(row: Any) -> bool:
    return (
        isinstance(row, Sequence | np.ndarray)
        and not isinstance(row, str)
        and len(row) > 0
        and isinstance(row[0], Mapping)
    )


def _strings(given: Any, place: Place, what: str) -> np.ndarray:
    """One for each row, or a pair."""
    items = list(given)
    pairs = isinstance(items[0], tuple | list | np.ndarray)
    for row, item in enumerate(items):
        own = item if pairs and isinstance(item, tuple | list | np.ndarray) else [item]
        if len(own) != 1 + pairs or not all(isinstance(text, str) for text in own):
            raise place.error(row, f"has {item!r:.60} for its {what}, which is no string; fill it in or drop the row")
        try:
            "".join(own).encode()
        except UnicodeEncodeError:
            raise place.error(row, f"has half of a surrogate pair in its {what}; mend or drop the row") from None
    return np.array(items, object) if pairs else objects(map(str, items))


def _pictures(given: Any) -> np.ndarray:
    """uint8 pixels with channels last; or paths, files' bytes, Pillow images and arrays, one for each row."""

    def channels_last(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, -3, -1) if array.shape[-3] in (1, 3) and array.shape[-1] not in (1, 3, 4) else array

    def one(item: Any) -> Any:
        if isinstance(item, Mapping):  # a Hugging Face image that was not decoded
            item = item.get("bytes") or item.get("path")
        if hasattr(item, "shape"):
            array = as_array(item, "an image")
            return channels_last(array) if array.ndim == 3 else array
        return Path(item) if isinstance(item, str) else item

    if len(getattr(given, "shape", ())) < 3:
        return objects(map(one, given))
    array = as_array(given, "the images")
    if array.dtype != np.uint8:
        raise InvalidArgument(f"the images are {array.dtype}; pass uint8 pixels from 0 to 255")
    return channels_last(array) if array.ndim == 4 else array
