"""Reads a version's blobs, and checks everything about it that can be checked without running it."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from google.protobuf.message import DecodeError

from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.data_pb2 import Tensor
from leaveout.v1.preparation_pb2 import TableColumn, TablePreparation
from leaveout.wire import tensors
from leaveout.wire.columns import Column
from leaveout.wire.errors import FailedPrecondition, InvalidArgument, ResourceExhausted, listing
from leaveout.wire.preparation.base import Preparer
from leaveout.wire.preparation.images import ImagePreparer
from leaveout.wire.preparation.table import TablePreparer
from leaveout.wire.preparation.text import TextPreparer
from leaveout.wire.rows import MASK
from leaveout.wire.tasks import TokenTask, token_task
from leaveout_server.backends import backend_for
from leaveout_server.runtime.device import host_bytes
from leaveout_server.runtime.examples import Signature
from leaveout_server.storage.arrays import StoredTensors, arrays_in, rows_in
from leaveout_server.storage.blob import Blob
from leaveout_server.storage.blocks import Block
from leaveout_server.storage.store import Key

_BYTES_FOR_A_ROW = 64  # on the host: its number, weight and length, and its scores in one query


def _named_columns(block: Block) -> list[tuple[int | str, Column]]:
    return [*enumerate(block.columns()), *sorted(block.raw.items())]


def check_settings(spec: pb.ModelSpec, shapes: Mapping[str, Sequence[int]]) -> None:
    known = copy.deepcopy(spec)
    known.DiscardUnknownFields()
    if known.ByteSize() < spec.ByteSize():
        raise FailedPrecondition(
            "the model has settings from a newer leaveout, which would be ignored; upgrade the server"
        )
    if not spec.parameters or len(set(spec.parameters)) < len(spec.parameters):
        raise InvalidArgument("name at least one parameter to score, and each only once")
    if unknown := [name for name in spec.parameters if not math.prod(shapes.get(name, [0]))]:
        raise InvalidArgument(f"the weights hold no values for the parameters {listing(unknown)}")
    if unknown := [name for name in spec.penalty.l2 if name not in spec.parameters]:
        raise InvalidArgument(f"l2 names {listing(unknown)}, which are not scored parameters")
    for what, value in [
        ("damping", spec.damping),
        *(("l2", value) for value in spec.penalty.l2.values()),
    ]:
        if not 0 <= value < math.inf:
            raise InvalidArgument(f"{what} must be a finite number of 0 or more, not {value}")
    if not spec.loss.HasField("graph") and spec.loss.name not in pb.LossName.values()[1:]:
        raise InvalidArgument("the model needs a loss: one of the built-in names, or a graph")
    if spec.HasField("index_bytes") and spec.index_bytes < 1:
        raise InvalidArgument(f"index_bytes must be 1 or more, not {spec.index_bytes}")
    if spec.curvature not in pb.Curvature.values():
        raise InvalidArgument(f"{spec.curvature} is not a kind of curvature")
    if taken := {"loss", "margin"} & set(spec.measures):
        raise InvalidArgument(f"{listing(taken)} is a built-in measure; give yours another name")


class Contents:
    """A version's spec and verified blobs. Rows and weights stay in the store, and are read when they are needed."""

    def __init__(self, spec: pb.ModelSpec, blob: Callable[[str], Blob]) -> None:
        self.spec, self._blob = spec, blob
        classes = tensors.decode(spec.classes, "the classes") if spec.HasField("classes") else None
        self.signature = Signature(spec.inputs, classes, spec.class_names)
        self.blocks = [self._block(digest) for digest in spec.rows]
        self.count = sum(map(len, self.blocks))
        if not self.count:
            raise InvalidArgument("at least one training row is needed")
        if self.count * _BYTES_FOR_A_ROW > host_bytes():
            raise ResourceExhausted(f"{self.count:,} rows are too many for this server's memory even to number")
        self.row_weights = self._column(spec.row_weights, "weights")
        self.ids = self._column(spec.ids, "ids")
        self._weights = {name: x for digest in spec.weights for name, x in arrays_in(blob(digest)).items()}
        self.shapes = {name: list(x.shape) for name, x in self._weights.items()}
        check_settings(spec, self.shapes)
        self.preparer = self._preparer()

    @cached_property
    def longest_id(self) -> int:
        """The most bytes that one id takes in a message."""
        if self.ids is None or self.ids.dtype.kind != "O":
            return 10 * (self.ids is not None)
        return 4 + max(len(text.encode()) for text in self.ids)

    def _block(self, digest: str) -> Block:
        rows = rows_in(self._blob(digest), self.spec.preparation.image)
        return replace(self.signature.arrange(rows.inputs, rows.targets, "training row"), raw=rows.raw)

    @property
    def loss(self) -> str:
        built_in = pb.LossName.Name(self.spec.loss.name).removeprefix("LOSS_NAME_").lower()
        return "custom" if self.spec.loss.HasField("graph") else built_in

    @property
    def tokens(self) -> TokenTask:
        return token_task(self.loss)

    def _preparer(self) -> Preparer | None:
        preparation, inputs = self.spec.preparation, self.spec.inputs
        if preparation.HasField("text"):
            if not preparation.text.tokenizer:
                raise InvalidArgument("a text preparation needs its tokenizer")
            # Without a mask the model sees the padding, so queries get as much of it as the training rows.
            masked = MASK in self.signature.names
            widths = {
                spec.name: spec.length.minimum if masked and -1 in spec.shape else math.prod(column.shape[1:2])
                for spec, column in zip(inputs, self.blocks[0].inputs, strict=True)
            }
            definition = self._blob(preparation.text.tokenizer).read_all()
            return TextPreparer(preparation.text, definition, self.signature.names, self.loss, widths)
        if preparation.HasField("image"):
            return ImagePreparer(preparation.image, inputs[0].name)
        if preparation.HasField("table"):
            return TablePreparer(preparation.table, inputs[0].name)
        if columns := [TableColumn(name=name) for name in inputs[0].columns]:
            return TablePreparer(TablePreparation(columns=columns, outputs=range(len(columns))), inputs[0].name)
        return None

    def _column(self, digest: str, what: str) -> np.ndarray | None:
        if not digest:
            return None
        try:
            column = tensors.decode(Tensor.FromString(self._blob(digest).read_all()), what)
        except DecodeError:
            raise InvalidArgument(f"the blob of {what} is not a serialised Tensor") from None
        if column.shape != (self.count,):
            raise InvalidArgument(f"{what} must have one entry for each of the {self.count} rows, not {column.shape}")
        return column

    def finite_weights(self) -> Mapping[str, torch.Tensor]:
        weights = StoredTensors(self._weights)
        for name in self.spec.parameters:
            if not ((weight := weights[name]).is_floating_point() and weight.isfinite().all()):
                raise InvalidArgument(f"the parameter {name!r} must hold finite floats; training may have diverged")
        return weights

    def check(self) -> None:
        spec, start = self.spec, 0
        backend_for(spec).check(spec, self.shapes)
        forms = {tuple((name, x.dtype, x.shape[1:]) for name, x in _named_columns(block)) for block in self.blocks}
        if len(forms) > 1:
            raise InvalidArgument("all training rows must have the same shapes and types; pad them to one length")
        for block in self.blocks:
            self.signature.check_stored(block, start)
            start += len(block)
        if (weights := self.row_weights) is not None:
            if weights.dtype.kind == "O":
                raise InvalidArgument("weights must be numbers")
            if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
                raise InvalidArgument(f"training row {bad[0]} has the weight {weights[bad[0]]}; use 0 or more")
            if not weights.any():
                raise InvalidArgument("every row's weight is 0; at least one must be above 0")

    def describe(self, key: Key) -> pb.ModelInfo:
        """What is known before the build."""
        spec = self.spec
        return pb.ModelInfo(
            name=key.name,
            version=key.version,
            state=pb.STATE_BUILDING,
            rows=self.count,
            parameters=sum(math.prod(self.shapes[name]) for name in spec.parameters),
            inputs=spec.inputs,
            target_columns=spec.target_columns,
            classes=spec.classes if spec.HasField("classes") else None,
            class_names=spec.class_names,
            loss=self.loss,
            preparation=spec.preparation if spec.HasField("preparation") else None,
            measures=sorted(spec.measures),
        )
