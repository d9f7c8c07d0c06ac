"""Checks rows against a model's inputs: training rows as they are stored, and queries as they arrive."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from leaveout import tensors
from leaveout.errors import InvalidArgument, listing
from leaveout.rows import LABELS
from leaveout.v1.data_pb2 import Examples
from leaveout.v1.model_service_pb2 import Input
from leaveout_server.storage.blocks import Block, Padding


class Signature:
    """What a model takes."""

    def __init__(self, inputs: Sequence[Input], classes: np.ndarray | None) -> None:
        self.inputs, self.classes = list(inputs), classes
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

    def arrange(self, inputs: Mapping[str, np.ndarray], targets: np.ndarray | None, noun: str) -> Block:
        """Checks names, shapes and lengths, but no values."""
        if inputs.keys() != set(self.names):
            raise InvalidArgument(f"the model takes the inputs {listing(self.names)}, but got {listing(inputs)}")
        block = Block([inputs[name] for name in self.names], targets)
        lengths: dict[int, int] = {}
        for spec, shape, array in zip(self.inputs, self._shapes, block.inputs, strict=True):
            if array.ndim != 1 + len(shape) or any(
                n not in (-1, m) for n, m in zip(shape, array.shape[1:], strict=True)
            ):
                wanted = ", ".join(["rows", *("any" if size == -1 else str(size) for size in shape)])
                raise InvalidArgument(
                    f"the input {spec.name!r} must have shape [{wanted}], but has {list(array.shape)}; "
                    f"the first axis counts the rows, even for one {noun}"
                )
            if -1 in shape:
                _check_length(spec, array.shape[1 + shape.index(-1)], lengths)
        counts = {len(column) if column.ndim else 0 for column in block.columns()}
        if len(counts) > 1:
            raise InvalidArgument(f"inputs and targets must have as many rows as each other, not {sorted(counts)}")
        if not len(block):
            raise InvalidArgument(f"at least one {noun} is needed")
        return block

    def check_stored(self, block: Block, start: int) -> None:
        for spec, dtype, array in zip(self.inputs, self._dtypes, block.inputs, strict=True):
            if array.dtype != dtype:
                raise InvalidArgument(f"the input {spec.name!r} is declared as {dtype} but stored as {array.dtype}")
        self._check_finite(block, "training row", start)

    def _check_finite(self, block: Block, noun: str, start: int = 0) -> None:
        for spec, column in zip([*self.inputs, None], block.columns(), strict=False):
            if column.dtype.kind == "f" and not np.isfinite(column).all():
                row, *place = np.argwhere(~np.isfinite(column))[0].tolist()
                where = "its target" if spec is None else f"the input {spec.name!r} at {place}"
                if spec is not None and len(place) == 1 and place[0] < len(spec.columns):
                    where = f"the column {spec.columns[place[0]]!r}"
                raise InvalidArgument(
                    f"{noun} {start + row} has {column[row, *place]} in {where}; fill it in or drop the row"
                )

    def queries(self, examples: Examples, training_targets: np.ndarray | None) -> Block:
        if LABELS in self.names and examples.HasField("targets"):
            examples = Examples(inputs={**examples.inputs, LABELS: examples.targets})
        inputs = {name: tensors.decode(tensor, f"the input {name!r}") for name, tensor in examples.inputs.items()}
        for name, shape, dtype in zip(self.names, self._shapes, self._dtypes, strict=True):
            if name in inputs:
                array = _as_numbers(inputs[name], dtype, f"the input {name!r}")
                flat = not examples.inputs[name].shape
                if flat and -1 not in shape and array.size % math.prod(shape) == 0:
                    array = array.reshape(-1, *shape)
                inputs[name] = array[None] if flat and shape == (-1,) else array
        targets = None
        if examples.HasField("targets"):
            targets = tensors.decode(examples.targets, "the targets")
            count = len(next(iter(inputs.values()), ()))
            if not examples.targets.shape and count and training_targets is not None and training_targets.ndim > 1:
                targets = targets.reshape(count, -1) if targets.size % count == 0 else targets
        block = self.arrange(inputs, targets, "query")
        if targets is not None:
            block = Block(block.inputs, self._like_training(targets, training_targets))
        self._check_finite(block, "query")
        return block

    def _like_training(self, targets: np.ndarray, known: np.ndarray | None) -> np.ndarray:
        if self.classes is not None:
            targets = tensors.class_numbers(targets, self.classes.tolist(), "query")
        if targets.dtype.kind == "O":
            raise InvalidArgument("the targets are text, but the model was trained on numbers")
        if known is None:
            return targets
        if targets[0].size == known[0].size:
            targets = targets.reshape(-1, *known.shape[1:])
        if known.dtype.kind == "f":
            return targets if targets.dtype.kind == "f" else targets.astype(np.float64)
        cast = _exactly(targets, known.dtype)
        return targets if cast is None else cast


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
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    return cast if cast is array or (cast == array).all() else None


def _as_numbers(array: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    if array.dtype.kind == "O":
        raise InvalidArgument(f"{what} is text, but the model takes numbers")
    if dtype.kind == "f":
        return array if array.dtype.kind == "f" else array.astype(np.float64)
    cast = _exactly(array, dtype)
    if cast is None:
        raise InvalidArgument(f"{what} must hold whole numbers that fit {dtype}")
    return cast
