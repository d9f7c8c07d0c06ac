"""Fuzzes what reads tensors, queries, blobs of rows and tables."""

import contextlib
import hashlib
import math
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError

from fuzz.choices import WORDS, Choices
from leaveout.v1 import data_pb2
from leaveout.v1 import preparation_pb2 as pb
from leaveout.v1.model_service_pb2 import Input
from leaveout.wire import tensors
from leaveout.wire.preparation.base import Place
from leaveout.wire.preparation.table import TablePreparer
from leaveout_server.runtime.examples import Signature
from leaveout_server.storage.arrays import rows_in
from leaveout_server.storage.blob import Blob

NAMES = ["x", "labels", "z"]
DTYPES = ["float32", "int64", "uint8", "float64", "bool", "float16", "int32"]


def _read(column):
    """Takes a row, as a batch would. How large a row may be is Signature's concern."""
    if column.shape and len(column) and math.prod(column.shape[1:]) < 2**16:
        assert column[np.array([len(column) - 1])].shape == (1, *column.shape[1:])


def tensor(data):
    choose = Choices(data)
    with contextlib.suppress(DecodeError):
        message = data_pb2.Tensor.FromString(choose.rest()) if choose.rarely(3) else choose.tensor()
        decoded = choose.pick([tensors.decode_input, tensors.decode])(message, "it")
        assert not message.shape or list(decoded.shape) == list(message.shape)
        _read(decoded)


def _table(choose):
    columns = [pb.TableColumn(name=name, text=choose.rarely(3)) for name in NAMES[: choose.pick([1, 2, 2, 0])]]
    description = pb.TablePreparation(columns=columns)
    for _ in range(choose.below(4)):
        step = description.steps.add(source=choose.below(len(columns) + len(description.steps) + 1))
        if choose.rarely(4):
            step.missing.CopyFrom(choose.tensor([1]))
        match choose.below(4):
            case 0:
                step.fill.CopyFrom(choose.tensor([1]))
            case 1:
                step.flag = True
            case 2:
                step.rescale.CopyFrom(pb.Rescale(shift=choose.number(), scale=choose.number(), least=choose.number()))
            case 3:
                slots = choose.several(lambda: choose.pick([0, 1, -1, 2, -(2**31), 2**31 - 1]))
                unknown = choose.pick([0, None, -1, 2**31 - 1])
                step.one_hot.CopyFrom(pb.OneHot(categories=choose.tensor([len(slots)]), slots=slots, unknown=unknown))
    last = max(0, len(columns) + len(description.steps) - 1)
    description.outputs[:] = [last, *choose.several(lambda: choose.below(last + 2), 1)]
    return TablePreparer(description, "x")


def table(data):
    choose = Choices(data)
    preparer, rows = _table(choose), 1 + choose.below(3)
    raw = {name: tensors.decode(choose.tensor([rows])) for name in NAMES[:2]}
    _read(preparer.apply(raw, Place("row"))[0]["x"])


def queries(data):
    choose = Choices(data)
    shapes = {name: choose.pick([[2], [-1], [], [2, -1], [0]]) for name in NAMES[: 1 + choose.rarely(4)]}
    specs = [Input(name=name, shape=shapes[name], dtype=tensors.dtype_code(choose.pick(DTYPES))) for name in shapes]
    classes = choose.pick([None, None, np.array([0, 1]), np.array(WORDS, object)])
    known = choose.pick([np.zeros(3), np.zeros(3, np.int64), np.zeros((3, 2)), None])
    rows, is_raw = 1 + choose.below(3), choose.rarely(4)
    examples = data_pb2.Examples(first=max(0, choose.integer()))
    for name, shape in shapes.items():
        given = choose.tensor([rows] if is_raw else [rows, *map(abs, shape)])
        (examples.raw if is_raw else examples.inputs)[name].CopyFrom(given)
    if choose.below(2):
        examples.targets.CopyFrom(choose.tensor([rows, *choose.pick([[], [], [2]])]))
    preparer = _table(choose) if is_raw else None
    if choose.rarely():
        with contextlib.suppress(DecodeError):
            examples.MergeFromString(choose.rest())
    for column in Signature(specs, classes).queries(examples, known, preparer, "query").columns():
        _read(column)


def blob(data):
    choose = Choices(data)
    named = {}
    for kind in choose.pick([["inputs"], ["positions", "values", "shape"], ["pixels"], ["inputs", "raw", "ends"]]):
        shape = choose.pick([[2], [2], [2, 2], [2, 1, 1, 1], [], [0], [2, 0]])
        usual = {"values": "float32", "pixels": "uint8", "raw": "uint8"}.get(kind, "int64")
        numbers = np.array([choose.integer() for _ in range(math.prod(shape))], np.int64).reshape(shape)
        if not choose.rarely(16):
            named[f"{kind}/x"] = numbers.astype(choose.pick(DTYPES) if choose.rarely() else usual)
    if choose.rarely(3):
        named["targets"] = np.zeros(choose.pick([[2], [], [3, 1]]))
    image = pb.ImagePreparation(height=1, width=1, mean=[0.5], std=[choose.number()])
    file = bytearray(safetensors.numpy.save(named))
    if choose.rarely():
        file[choose.pick(range(len(file)))] = choose.pick(b'019-.,"[]{}\0\xff')
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, hashlib.sha256(file).hexdigest())).write_bytes(file)
        rows = rows_in(Blob(path), image)
        for column in [*rows.inputs.values(), *rows.raw.values()]:
            _read(column)
