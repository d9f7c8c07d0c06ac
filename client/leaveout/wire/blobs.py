"""The layout of a blob of training rows: written by the client, and read by the server."""

from collections.abc import Mapping

import numpy as np

from leaveout.v1.preparation_pb2 import ImagePreparation
from leaveout.wire.columns import Column, Pixels, Sparse, Texts, part_of
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.rows import Rows


def pack(rows: Rows, which: slice) -> dict[str, np.ndarray]:
    named = {} if rows.targets is None else {"targets": rows.targets[which]}
    for name, column in rows.inputs.items():
        part = part_of(column, which)
        if isinstance(part, Sparse):
            named |= {f"positions/{name}": part.positions, f"values/{name}": part.values}
            named[f"shape/{name}"] = np.array(part.shape, np.int64)
        elif isinstance(part, Pixels):
            named[f"pixels/{name}"] = part.stored[:]
        else:
            named[f"inputs/{name}"] = part[:]
    for name, column in rows.raw.items():
        named[f"raw/{name}"] = values = column[which]
        if values.dtype.kind == "O":
            texts = Texts.from_strings(values)
            named |= {f"raw/{name}": texts.data, f"ends/{name}": texts.ends}
    return named


def unpack(named: Mapping[str, np.ndarray], image: ImagePreparation) -> Rows:
    """The rows in a blob. It comes from a caller, so every type and shape is checked."""
    inputs, raw, absent = dict[str, Column](), dict[str, Column](), np.zeros(0, bool)
    for key, array in named.items():
        kind, _, name = key.partition("/")
        if kind == "inputs":
            inputs[name] = array
        elif kind == "positions":
            values, shape = (named.get(f"{part}/{name}", absent) for part in ("values", "shape"))
            sizes = shape.ravel().tolist() if shape.dtype == np.int64 else []
            inputs[name] = Sparse.checked(array, values, sizes, f"the input {name!r}")
        elif kind == "pixels":
            if array.dtype != np.uint8 or array.shape[1:] != (image.height, image.width, len(image.mean)):
                raise InvalidArgument(f"the pixels of {name!r} are not uint8 of the size that the preparation gives")
            inputs[name] = Pixels(array, image.mean, image.std)
        elif kind == "raw":
            ends = named.get(f"ends/{name}")
            if not array.ndim or (ends is not None and (array.dtype, array.ndim, ends.dtype) != ("uint8", 1, "int64")):
                raise InvalidArgument(f"the raw column {name!r} must hold numbers, or bytes with int64 ends")
            raw[name] = array if ends is None else Texts(array, np.atleast_1d(ends))
    return Rows(inputs, named.get("targets"), raw=raw)
