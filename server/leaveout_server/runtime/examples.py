"""Checks rows against a model's inputs: training rows as they are stored, and queries as they arrive."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from leaveout.v1.data_pb2 import Examples
from leaveout.v1.model_service_pb2 import Input
from leaveout.wire import tensors
from leaveout.wire.columns import Column, Pixels, Sparse
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.labels import ambiguous_numbers, named_numbers
from leaveout.wire.limits import MOST_QUERIES, MOST_ROW_ELEMENTS
from leaveout.wire.preparation.base import Place, Preparer
from leaveout.wire.rows import LABELS
from leaveout_server.storage.blocks import Block, Padding

_TOO_MANY = f"a request may hold {MOST_QUERIES:,} queries at most; send them in several"


class Signature:
    """The names, shapes and types of a model's inputs, and its classes."""

    def __init__(self, inputs: Sequence[Input], classes: np.ndarray | None, class_names: Sequence[str] = ()) -> None:
        self.inputs, self.classes, self._class_names = list(inputs), classes, class_names
        # A model that was registered with class numbers is asked with them too.
        self._names_only = classes is not None and bool(named_numbers(class_names))
        self.names = [spec.name for spec in inputs]
        if not inputs or len(set(self.names)) < len(inputs):
            raise InvalidArgument("a model needs at least one input, and each needs its own name")
        self._shapes = [tuple(spec.shape) for spec in inputs]
        self._dtypes = [tensors.numeric_dtype(spec.dtype) for spec in inputs]
        self.fixed = all(-1 not in shape for shape in self._shapes)

    def padding(self, per_token_targets: bool) -> Padding | None:
        marked = [
            at for at, spec in enumerate(self.inputs) if spec.length.mask == spec.name and list(spec.shape) == [-1]
        ]
        if not marked:
            return None
        length = self.inputs[marked[0]].length
        columns = [at for at, spec in enumerate(self.inputs) if spec.HasField("length") and spec.length == length]
        return Padding(marked[0], columns + [len(self.inputs)] * per_token_targets, max(1, length.minimum))

    def arrange(self, inputs: Mapping[str, Column], targets: Column | None, noun: str) -> Block:
        """Checks names, shapes and lengths, but no values."""
        if inputs.keys() != set(self.names):
            raise InvalidArgument(f"the model takes the inputs {listing(self.names)}, but got {listing(inputs)}")
        block = Block([inputs[name] for name in self.names], targets)
        lengths: dict[int, int] = {}
        for spec, shape, array in zip(self.inputs, self._shapes, block.inputs, strict=True):
            if len(array.shape) != 1 + len(shape) or any(
                n not in (-1, m) for n, m in zip(shape, array.shape[1:], strict=True)
            ):
                wanted = ", ".join(["rows", *("any" if size == -1 else str(size) for size in shape)])
                raise InvalidArgument(
                    f"the input {spec.name!r} must have shape [{wanted}], but has {list(array.shape)}; "
                    f"the first axis counts the rows, even for one {noun}"
                )
            if math.prod(array.shape[1:]) > MOST_ROW_ELEMENTS:
                raise InvalidArgument(
                    f"a row of the input {spec.name!r} may have {MOST_ROW_ELEMENTS:,} elements at most"
                )
            if -1 in shape:
                _check_length(spec, array.shape[1 + shape.index(-1)], lengths)
        counts = {len(column) if column.shape else 0 for column in block.columns()}
        if len(counts) > 1:
            raise InvalidArgument(f"inputs and targets must have as many rows as each other, not {sorted(counts)}")
        if not len(block):
            raise InvalidArgument(f"at least one {noun} is needed")
        return block

    def check_stored(self, block: Block, start: int) -> None:
        for spec, dtype, array in zip(self.inputs, self._dtypes, block.inputs, strict=True):
            if array.dtype != dtype:
                raise InvalidArgument(f"the input {spec.name!r} is declared as {dtype} but stored as {array.dtype}")
        if any(len(column) != len(block) for column in block.raw.values()):
            raise InvalidArgument("each raw column must have as many rows as the inputs")
        self._check_finite(block, Place("training row", start))

    def _check_finite(self, block: Block, place: Place) -> None:
        for spec, column in zip([*self.inputs, None], block.columns(), strict=False):
            if (found := _first_not_finite(column)) is not None:
                row, *at = found
                where = "its target" if spec is None else f"the input {spec.name!r} at {at}"
                if spec is not None and len(at) == 1 and at[0] < len(spec.columns):
                    where = f"the column {spec.columns[at[0]]!r}"
                raise place.error(row, f"has {column[[row]][0, *at]} in {where}; fill it in or drop the row")

    def queries(
        self, examples: Examples, training_targets: Column | None, preparer: Preparer | None, noun: str
    ) -> Block:
        place = Place(noun, max(0, min(examples.first, 2**60)))
        if any(tensor.shape[:1] > [MOST_QUERIES] for tensor in (*examples.inputs.values(), *examples.raw.values())):
            raise InvalidArgument(_TOO_MANY)
        inputs, targets = self._prepared(examples, preparer, place) if examples.raw else (self._inputs(examples), None)
        count = len(next(iter(inputs.values()), ()))
        if count > MOST_QUERIES:
            raise InvalidArgument(_TOO_MANY)
        if examples.HasField("targets"):
            if targets is not None:
                raise InvalidArgument("a completion or a chat is its own target; leave the targets out")
            targets = tensors.decode(examples.targets, "the targets")
            several = LABELS in self.names or (training_targets is not None and len(training_targets.shape) > 1)
            if not examples.targets.shape and count and several and targets.size % count == 0:
                targets = targets.reshape(count, -1)
        if LABELS in self.names and targets is not None:
            inputs[LABELS], targets = _as_numbers(targets, np.dtype(np.int64), "the labels"), None
        block = self.arrange(inputs, targets, noun)
        labels = None if targets is None else self._like_training(targets, training_targets, place)
        queries = Block(block.inputs, labels, first=place.first, notes=place.notes)
        self._check_finite(queries, place)
        return queries

    def _prepared(
        self, examples: Examples, preparer: Preparer | None, place: Place
    ) -> tuple[dict[str, Column], np.ndarray | None]:
        if preparer is None or examples.inputs:
            problem = "fill either inputs or raw, not both" if preparer else "the model has no preparation for raw rows"
            raise InvalidArgument(f"{problem}; it takes the inputs {listing(self.names)}")
        raw = {name: tensors.decode(tensor, f"the column {name!r}") for name, tensor in examples.raw.items()}
        if any(len(column) > MOST_QUERIES for column in raw.values()):
            raise InvalidArgument(_TOO_MANY)
        return preparer.apply(raw, place)

    def _inputs(self, examples: Examples) -> dict[str, Column]:
        inputs = {name: tensors.decode_input(tensor, f"the input {name!r}") for name, tensor in examples.inputs.items()}
        for name, shape, dtype in zip(self.names, self._shapes, self._dtypes, strict=True):
            given = inputs.get(name)
            if isinstance(given, Sparse) and dtype.kind != "f":
                raise InvalidArgument(f"the input {name!r} takes integers, so it cannot be sparse")
            if isinstance(given, np.ndarray):
                array, flat = _as_numbers(given, dtype, f"the input {name!r}"), not examples.inputs[name].shape
                if flat and min(shape, default=1) > 0 and array.size % math.prod(shape) == 0 < array.size:
                    array = array.reshape(-1, *shape)
                inputs[name] = array[None] if flat and shape == (-1,) else array
        return dict(inputs)

    def _like_training(self, targets: np.ndarray, known: Column | None, place: Place) -> np.ndarray:
        if self._class_names and targets.dtype.kind == "O":
            targets = tensors.class_numbers(targets, self._class_names, place.noun, place.first)
        elif self._names_only:
            raise ambiguous_numbers(self._class_names)
        elif self.classes is not None and not self._class_names:
            targets = tensors.class_numbers(targets, self.classes.tolist(), place.noun, place.first)
        if targets.dtype.kind == "O":
            raise InvalidArgument("the targets are text, but the model was trained on numbers")
        if known is None:
            return targets
        if targets[0].size == math.prod(known.shape[1:]):
            targets = targets.reshape(-1, *known.shape[1:])
        cast = _exactly(targets, known.dtype)
        return targets if cast is None else cast


def _first_not_finite(column: Column) -> list[int] | None:
    if column.dtype.kind != "f" or isinstance(column, Pixels):
        return None
    finite = np.isfinite(column.values if isinstance(column, Sparse) else column[:])
    if finite.all():
        return None
    flat = column.positions[finite.argmin()] if isinstance(column, Sparse) else finite.argmin()
    return list(map(int, np.unravel_index(flat, column.shape)))


def _check_length(spec: Input, length: int, seen: dict[int, int]) -> None:
    limits = spec.length
    if length < limits.minimum or (limits.HasField("maximum") and length > limits.maximum):
        span = f"{limits.minimum} to {limits.maximum}" if limits.HasField("maximum") else f"{limits.minimum} or more"
        raise InvalidArgument(
            f"the input {spec.name!r} has length {length}, but the model's graph holds only for lengths {span}, "
            "as its forward depends on the length; pad or cut the rows"
        )
    if seen.setdefault(limits.group, length) != length:
        raise InvalidArgument(f"the input {spec.name!r} has length {length}, but others have {seen[limits.group]}")


def _exactly(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """The array as that type, or None if a value would change. Floats stay as precise as they came."""
    if dtype.kind == "f":
        return array if array.dtype.kind == "f" else array.astype(np.float64)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    return cast if cast is array or (cast == array).all() else None


def _as_numbers(array: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    if array.dtype.kind == "O":
        raise InvalidArgument(f"{what} is text, but the model takes numbers")
    if (cast := _exactly(array, dtype)) is None:
        raise InvalidArgument(f"{what} must hold whole numbers that fit {dtype}")
    return cast
