"""Columns that are read from a blob equal what the safetensors library reads."""

import hashlib
import json
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from leaveout import InvalidArgument
from leaveout.v1.preparation_pb2 import ImagePreparation
from leaveout.wire import blobs
from leaveout.wire.columns import Sparse, objects
from leaveout.wire.rows import Rows
from leaveout_server.storage.arrays import arrays_in, rows_in
from leaveout_server.storage.blob import Blob

RANDOM = np.random.default_rng(0)


@pytest.fixture
def stored(tmp_path):
    def store(data):
        (path := tmp_path / hashlib.sha256(data).hexdigest()).write_bytes(data)
        return Blob(path)

    return store


def file_with(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_any_rows_of_any_column(stored):
    count, dense = 400, RANDOM.normal(size=(400, 50)) * (RANDOM.random((400, 50)) < 0.02)
    texts = objects("文é" * int(n) for n in RANDOM.integers(0, 60, 2 * count))
    inputs = {
        "wider than a page": RANDOM.normal(size=(count, 3, 1700)).astype(np.float32),
        "bytes": RANDOM.integers(0, 255, (count, 77), np.uint8),
        "hollow": np.zeros((count, 0)),
        "sparse": Sparse.from_dense(dense),
    }
    given = Rows(inputs, RANDOM.normal(size=count), raw={"text": texts[:count], "pairs": texts.reshape(count, 2)})
    found = rows_in(stored(safetensors.numpy.save(blobs.pack(given, slice(None)))), ImagePreparation())
    pairs = [(found.targets, given.targets)]
    pairs += [({**found.inputs, **found.raw}[name], x) for name, x in {**given.inputs, **given.raw}.items()]
    for which in (slice(None), slice(7, 9), slice(399, 500), [0], [399, 0, 0, 200], RANDOM.permutation(count)[:90]):
        for column, truth in pairs:
            np.testing.assert_array_equal(column[which], truth[which], strict=True)


def test_scattered_rows_do_not_read_those_between_them(stored, monkeypatch):
    sparse, texts = Sparse.from_dense(RANDOM.normal(size=(3000, 40))), objects(f"{n}é" * 90 for n in range(3000))
    data = safetensors.numpy.save(blobs.pack(Rows({"x": sparse}, None, raw={"text": texts}), slice(None)))
    found, sizes, read, rows = rows_in(stored(data), ImagePreparation()), [], Blob.read, [2999, 0, 1500, 1, 0]
    found.inputs["x"][:1]  # finds where each row starts, once
    monkeypatch.setattr(Blob, "read", lambda blob, start, size: sizes.append(size) or read(blob, start, size))
    np.testing.assert_array_equal(found.inputs["x"][rows], sparse[rows])
    np.testing.assert_array_equal(found.raw["text"][rows], texts[rows])
    assert 0 < sum(sizes) < len(data) / 100


def test_weights_of_every_type(stored):
    kinds = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    given = {kind: (9 * torch.rand(3, 5)).to(getattr(torch, kind)) for kind in kinds}
    given |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 2)}
    found = arrays_in(stored(safetensors.torch.save(given, {"made": "here"})))
    torch.testing.assert_close({name: x.tensor() for name, x in found.items()}, given, rtol=0, atol=0)


def test_rows_need_not_fit_in_memory(stored):
    data = safetensors.numpy.save({"inputs/x": np.ones((2**12, 2**10))})
    tracemalloc.start()
    try:
        assert rows_in(stored(data), ImagePreparation()).inputs["x"][[0, 4095]].sum() == 2**11
        assert tracemalloc.get_traced_memory()[1] < len(data) / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "change",
    [{"dtype": "X"}, {"shape": [3]}, {"shape": [-1, -2]}, {"shape": [2.0]}, {"data_offsets": [8, 16]}, {"shape": 2}],
    ids=str,
)
def test_a_header_that_does_not_fit_its_bytes_is_refused(stored, change):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    assert arrays_in(stored(file_with({"x": entry}, bytes(8))))["x"][:].tolist() == [0, 0]
    with pytest.raises(InvalidArgument, match="not a usable safetensors file"):
        arrays_in(stored(file_with({"x": entry | change}, bytes(8))))
