"""Reads chunks of rows in the form that a model takes: numbers, a table, text or images."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from leaveout.data.arrays import numeric_rows, with_targets
from leaveout.data.frames import by_name, cells, check_aligned, index_of
from leaveout.data.sources import Chunk, Stream, is_chat, stream_of
from leaveout.v1.preparation_pb2 import Preparation
from leaveout.wire.columns import Column, objects
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.labels import renumbered
from leaveout.wire.preparation.base import Place
from leaveout.wire.rows import CHAT, COMPLETION, IDS, IMAGE, LABELS, MASK, ONLY_INPUT, TEXT, Rows, as_array

_TARGET_KEYS = (LABELS, "label")
_ROWS_AT_ONCE = {"text": 1024, "image": 64}


def stream(data: Any, form: "Form") -> Stream:
    kind = form.kind
    if found := stream_of(
        iter(data) if _lists_rows(data, form) else data, form.preparation.image if kind == "image" else None
    ):
        return found
    is_pair = isinstance(data, tuple) or (isinstance(data, list) and len(data) == 2 and _is_input(data[0], kind))
    if is_pair and len(data) != 2:
        raise InvalidArgument(
            f"rows must be a pair (inputs, targets), not {len(data)} things; use a dict for several inputs"
        )
    return Stream([Chunk(*data) if is_pair else Chunk(data)])


def _lists_rows(data: Any, form: "Form") -> bool:
    """Whether it is a list of (input, target), and not of two numbers or two sentences."""
    if not (isinstance(data, list) and data and isinstance(data[0], tuple) and len(data[0]) == 2):
        return False
    given, target = data[0]
    if form.kind == "text" and isinstance(target, str):
        return form.generative or target in form.class_names
    return form.kind in ("text", "image") or np.ndim(given) > 0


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
    class_names: Sequence[str] = ()
    rows_at_once: int = 0

    @property
    def kind(self) -> str | None:
        return self.preparation.WhichOneof("kind")

    def read(self, chunks: Stream, noun: str) -> Iterator[tuple[Rows, Place, Any]]:
        """Yields rows, with `raw` if they still need preparing; where they stand; and their inputs as given."""
        first = 0
        for whole in chunks.chunks:
            labelled = check_aligned(_parts(whole))
            for chunk in self._pieces(self._listed(self._picked(whole))):
                place = Place(noun, first)
                rows = replace(self._rows(chunk, place), labelled=labelled)
                if rows.targets is not None and rows.targets.dtype.kind == "i":
                    rows = replace(rows, targets=renumbered(rows.targets[:], chunks.classes, self.class_names, place))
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
        ids = index_of(inputs) if chunk.ids is None else chunk.ids
        if self.kind in ("text", "image") and hasattr(inputs, "columns"):
            inputs = by_name(inputs, ())
        if not isinstance(inputs, Mapping):
            return Chunk(inputs, targets, ids)
        named = dict(inputs)
        for key in _TARGET_KEYS if chunk.from_dataset or self.kind in ("text", "image") else (LABELS,):
            labels = None if key in self.columns else named.pop(key, None)
            # A language model has no use for a data set's class labels.
            targets = labels if targets is None and not (self.generative and key != LABELS) else targets
        if self.kind == "text" and IDS not in named and ONLY_INPUT not in named:
            prompts = self.generative and COMPLETION in named
            targets = named.pop(COMPLETION) if prompts else targets
            texts = _one_of(named, ("prompt", TEXT) if prompts else ("messages", TEXT))
            if (second := named.get("text_pair")) is not None:
                texts = [(texts, second)] if isinstance(texts, str) else list(zip(texts, second, strict=True))
            return Chunk(texts, targets, ids)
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

    def _listed(self, chunk: Chunk) -> Chunk:
        """One text, chat or picture stands for a list of one."""
        given, shape = chunk.inputs, tuple(getattr(chunk.inputs, "shape", ()))
        lone = isinstance(given, str | bytes | os.PathLike) or is_chat(given) or hasattr(given, "getbands")
        if self.kind == "image" and "uint8" in str(getattr(given, "dtype", "")):
            coloured = len(self.preparation.image.mean) == 3
            lone = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4) and (coloured or shape[2] == 1))
            if not lone and coloured and len(shape) == 3 and shape[0] == 3:
                raise InvalidArgument(f"{list(shape)} may be one picture or three grey ones; add the missing axis")
        if self.kind not in ("text", "image") or not lone:
            return chunk
        return Chunk([given], chunk.targets if chunk.targets is None or np.ndim(chunk.targets) else [chunk.targets])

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
            rows, targets = numeric_rows(inputs, targets, self.columns, place.first, self.preparation.text.pad_left)
            return with_targets(rows, targets, self.target_columns)
        raw: dict[str, Column]
        if self.kind == "table":
            raw = dict(table_cells(inputs, self.columns, [column.name for column in self.preparation.table.columns]))
        elif self.kind == "image":
            raw = {IMAGE: _pictures(inputs)}
        elif is_chat(next(iter(inputs))):
            from leaveout.data.chats import chat_parts

            if targets is not None:
                raise InvalidArgument("chats take no targets; make the answer the assistant's last message")
            raw = {CHAT: chat_parts(list(inputs), self.preparation.text, place)}
        else:
            raw = {TEXT: _strings(inputs, place, "text")}
            if self.generative and targets is not None:
                raw[COMPLETION], targets = _strings(targets, place, "completion"), None
        return with_targets(Rows({}, None, raw=raw), targets, self.target_columns)


def _parts(chunk: Chunk) -> dict[str, Any]:
    inputs = chunk.inputs
    named = {f"the input {key!r}": x for key, x in inputs.items()} if isinstance(inputs, Mapping) else {}
    return (named or {"the inputs": inputs}) | {"the targets": chunk.targets}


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
    elif (
        hasattr(inputs, "iloc")
        and len(inputs.columns) == len(order)
        and not any(isinstance(x, str) for x in inputs.columns)
    ):
        inputs = inputs.set_axis(order, axis=1)
    return {name: cells(column) for name, column in by_name(inputs, wanted).items()}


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
