"""Turns the arguments of `register` into a ModelSpec and its blobs."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy

from leaveout.arguments import RegisterOptions, number, whole_number
from leaveout.data.frames import check_aligned
from leaveout.export import training_rows
from leaveout.export.exported import Exported, matching, with_numeric_targets
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.data_pb2 import Examples, Tensor
from leaveout.wire import blobs, tensors
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.extras import is_instance
from leaveout.wire.rows import Rows, as_array

_ROW_BLOB_BYTES = 8 * 2**20
_WEIGHT_BLOB_BYTES = 64 * 2**20
_CURVATURES = {"auto": pb.CURVATURE_UNSPECIFIED, "exact": pb.CURVATURE_EXACT, "ekfac": pb.CURVATURE_EKFAC}


@dataclass(frozen=True)
class Blob:
    """A piece of an upload. Its bytes are made again when they are sent, so that few blobs are in memory at a time."""

    size: int
    read: Callable[[], bytes]


class Registration:
    def __init__(self, exported: Exported, ids: np.ndarray | None, tokenizer: bytes) -> None:
        self._exported, self._ids, self._tokenizer = exported, ids, tokenizer
        self.spec = exported.spec
        self.blobs: dict[str, Blob] = {}

    @property
    def size(self) -> int:
        """The bytes of its weights and rows."""
        rows = self._exported.rows
        return len(rows) * rows.row_bytes + sum(weight.nbytes for weight in self._exported.weights.values())

    def outline(self) -> pb.EstimateModelRequest:
        def shape_of(x: Any) -> Tensor:
            return Tensor(shape=x.shape, dtype=tensors.dtype_code(str(x.dtype).removeprefix("torch.")))

        rows, held = self._exported.rows, self._exported.weights
        inputs, weights = ({name: shape_of(x) for name, x in own.items()} for own in (rows.inputs, held))
        examples = Examples(inputs=inputs, targets=None if rows.targets is None else shape_of(rows.targets))
        return pb.EstimateModelRequest(spec=self.spec, weights=weights, rows=examples)

    def add(self, read: Callable[[], bytes]) -> str:
        data = read()
        digest = hashlib.sha256(data).hexdigest()
        self.blobs[digest] = Blob(len(data), read)
        return digest

    def with_blobs(self) -> Self:
        """Puts each blob's SHA-256 digest in the spec, which reads every weight and row once."""
        exported, spec = self._exported, self.spec
        spec.weights.extend(map(self.add, _weight_blobs(exported)))
        with ThreadPoolExecutor(2) as pool:  # one reads while the other hashes
            spec.rows.extend(pool.map(self.add, _row_blobs(exported.rows)))
        if exported.row_weights is not None:
            spec.row_weights = self.add(tensors.encode(exported.row_weights).SerializeToString)
        if self._ids is not None:
            spec.ids = self.add(tensors.encode(self._ids).SerializeToString)
        if self._tokenizer:
            spec.preparation.text.tokenizer = self.add(lambda: self._tokenizer)
        return self


def _per_row(value: Any, count: int, what: str) -> np.ndarray:
    array = as_array(value, what)
    if array.shape != (count,):
        raise InvalidArgument(f"{what} must have one entry for each of the {count} rows, not shape {list(array.shape)}")
    return array


def prepare(model: Any, train: Any, **named: Any) -> Registration:
    """Reads the rows and exports the model. `named` are the fields of `RegisterOptions`."""
    options = RegisterOptions(**named)
    if options.curvature not in _CURVATURES:
        raise InvalidArgument(f"{options.curvature!r} is not a curvature; use one of {listing(_CURVATURES)}")
    if options.measures and not isinstance(options.measures, Mapping):
        raise InvalidArgument("`measures` must map names to functions")
    if is_instance(model, "sklearn.base", "BaseEstimator"):
        from leaveout.export.estimator import export_estimator as export
        from leaveout.export.pipeline import for_pipeline, split_pipeline

        if any(x is not None for x in (options.loss, options.l2, options.batch_size)):
            raise InvalidArgument("an estimator supplies its own loss and l2, and takes no batch_size; leave them out")
        if any(x is not None for x in (options.tokenizer, options.max_length, options.images, options.classes)):
            raise InvalidArgument("tokenizer, max_length, images and classes are for torch modules; leave them out")
        steps, model = split_pipeline(model)
        training = for_pipeline(steps, train) if steps else training_rows.for_estimator(model, train)
    elif is_instance(model, "torch.nn", "Module"):
        from leaveout.export.module import export_module as export

        training = training_rows.for_module(model, train, options)
    else:
        raise InvalidArgument(
            f"the model must be a torch module or a scikit-learn estimator, not {type(model).__name__}"
        )
    rows, weights, ids, l2 = training.rows, options.weights, options.ids, options.l2
    check_aligned({**rows.labelled, "weights": weights, "ids": ids})
    if weights is not None:
        weights = _per_row(weights, len(rows), "weights")
        if weights.dtype.kind == "O":
            raise InvalidArgument("weights must be numbers")
        weights = weights.astype(np.float64)
    ids = rows.index if ids is None else ids
    ids = None if ids is None else _per_row(ids, len(rows), "ids")

    exported = export(model, rows, weights, options)
    spec = exported.spec
    spec.target_columns.extend(rows.target_columns)
    spec.curvature = _CURVATURES[options.curvature]
    if training.preparation.WhichOneof("kind"):
        spec.preparation.CopyFrom(training.preparation)
    spec.class_names.extend(training.class_names)
    if training.classes is not None:
        spec.classes.CopyFrom(tensors.encode(training.classes, packed=False))
    if (batch_size := options.batch_size) is not None:
        if whole_number(batch_size, "batch_size") < 1:
            raise InvalidArgument(f"batch_size must be 1 or more, not {batch_size}")
        spec.loss.batch_rows = min(batch_size, len(rows)) * spec.loss.summed
    if options.damping is not None:
        spec.damping = number(options.damping, "damping")
    if options.index_bytes is not None:
        spec.index_bytes = whole_number(options.index_bytes, "index_bytes")
    if l2 is not None:
        spec.penalty.SetInParent()
        for glob, value in l2.items() if isinstance(l2, Mapping) else [("*", l2)]:
            spec.penalty.l2.update(dict.fromkeys(matching(glob, exported.aliases, "l2"), number(value, "l2")))
    exported.rows = with_numeric_targets(exported.rows)
    return Registration(exported, ids, training.tokenizer)


def _save(named: Mapping[str, Any]) -> bytes:
    if all(isinstance(array, np.ndarray) for array in named.values()):
        return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in named.items()})
    import torch
    from safetensors.torch import save

    # Copies, because safetensors refuses tensors that share memory.
    on_cpu = ((name, torch.as_tensor(x, device="cpu")) for name, x in named.items())
    return save({name: x.clone(memory_format=torch.contiguous_format) for name, x in on_cpu})


def _weight_blobs(exported: Exported) -> Iterator[Callable[[], bytes]]:
    """Groups the weights into blobs. Frozen ones get their own, which versions that differ in the rest can share."""
    scored = set(exported.spec.parameters)
    for names in (sorted(exported.weights.keys() - scored), sorted(scored)):
        group: dict[str, Any] = {}
        for name in names:
            group[name] = exported.weights[name]
            if name == names[-1] or sum(x.nbytes for x in group.values()) >= _WEIGHT_BLOB_BYTES:
                yield functools.partial(_save, group)
                group = {}


def _row_blobs(rows: Rows) -> Iterator[Callable[[], bytes]]:
    size = 2 ** max(0, (_ROW_BLOB_BYTES // max(1, rows.row_bytes)).bit_length() - 1)
    for start in range(0, len(rows), size):
        yield lambda which=slice(start, start + size): _save(blobs.pack(rows, which))  # type: ignore[misc]
