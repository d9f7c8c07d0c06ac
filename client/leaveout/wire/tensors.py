"""Converts between NumPy arrays and Tensor messages."""

import math
from collections.abc import Sequence

import numpy as np

from leaveout.v1 import data_pb2
from leaveout.wire.columns import Sparse, objects
from leaveout.wire.errors import InvalidArgument, listing


def dtype_code(name: str) -> data_pb2.DType.ValueType:
    """The DType for a NumPy or torch type's name, such as "float32"."""
    try:
        return data_pb2.DType.Value(f"D_TYPE_{name.upper()}")
    except ValueError:
        raise InvalidArgument(f"elements of type {name} are not supported; use floats or integers") from None


def dtype_name(code: data_pb2.DType.ValueType) -> str:
    if code == data_pb2.D_TYPE_UNSPECIFIED or code not in data_pb2.DType.values():
        raise InvalidArgument("a dtype is missing or unknown")
    return data_pb2.DType.Name(code).removeprefix("D_TYPE_").lower()


_MOST_AXES = 16
_PACKED = {
    dtype_code(name): np.dtype(name).newbyteorder("<")
    for name in ("float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
}
_CODES = {dtype: code for code, dtype in _PACKED.items()}


def numeric_dtype(code: data_pb2.DType.ValueType) -> np.dtype:
    if code not in _PACKED:
        raise InvalidArgument(f"rows cannot hold elements of type {dtype_name(code)}; use floats or integers")
    return _PACKED[code]


def encode(array: np.ndarray | Sparse, packed: bool = True) -> data_pb2.Tensor:
    if isinstance(array, Sparse):
        tensor = encode(array.values, packed)
        tensor.shape[:] = array.shape
        tensor.positions.CopyFrom(data_pb2.Positions(flat=array.positions.tolist()))
        return tensor
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], bytes):
        return data_pb2.Tensor(shape=array.shape, dtype=data_pb2.D_TYPE_FILE, files=array.ravel().tolist())
    if array.dtype.kind in "UOT":
        strings = [str(item) for item in array.ravel()]
        return data_pb2.Tensor(shape=array.shape, dtype=data_pb2.D_TYPE_STRING, strings=strings)
    code = _CODES.get(array.dtype) or dtype_code(array.dtype.name)
    if packed:
        return data_pb2.Tensor(shape=array.shape, dtype=code, packed=array.tobytes())
    if array.dtype.kind == "f":
        return data_pb2.Tensor(shape=array.shape, dtype=code, values=array.ravel().tolist())
    return data_pb2.Tensor(shape=array.shape, dtype=code, integers=array.ravel().astype(np.int64).tolist())


def decode(tensor: data_pb2.Tensor, what: str = "a tensor") -> np.ndarray:
    """Returns a writable array. `what` names the tensor in errors."""
    if tensor.HasField("positions"):
        raise InvalidArgument(f"{what} cannot be sparse; only a model's inputs can")
    if len(tensor.shape) > _MOST_AXES:  # first, as the product of a long shape takes minutes
        raise InvalidArgument(f"{what} has {len(tensor.shape):,} axes, where the limit is {_MOST_AXES}")
    flat = _elements(tensor, what)
    shape = tuple(tensor.shape) or flat.shape
    if min(shape) < 0 or math.prod(shape) != flat.size or max(shape) > 2**31:
        raise InvalidArgument(f"{what} has {flat.size} elements, which do not fill the shape {list(shape)}")
    if math.prod(filter(None, shape)) > 2**40:  # NumPy refuses even an empty array of such a shape
        raise InvalidArgument(f"{what} has the impossible shape {list(shape)}")
    return flat.reshape(shape)


def decode_input(tensor: data_pb2.Tensor, what: str) -> np.ndarray | Sparse:
    if not tensor.HasField("positions"):
        return decode(tensor, what)
    return Sparse.checked(np.array(tensor.positions.flat, np.int64), _elements(tensor, what), tensor.shape, what)


def _elements(tensor: data_pb2.Tensor, what: str) -> np.ndarray:
    packed = tensor.packed
    if sum(map(bool, (packed, tensor.values, tensor.integers, tensor.strings, tensor.files))) > 1:
        raise InvalidArgument(f"{what} fills more than one of values, integers, strings, packed and files")
    if packed:
        dtype = _PACKED.get(tensor.dtype)
        if dtype is None or len(packed) % dtype.itemsize:
            raise InvalidArgument(f"{what} is packed, so it needs a numeric dtype that divides its bytes")
        # Kernels take for granted that a boolean's byte is 0 or 1.
        return np.frombuffer(packed, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(packed, dtype).copy()
    if tensor.strings or tensor.files:
        return objects(tensor.strings or tensor.files)
    if tensor.integers:
        return np.array(tensor.integers, dtype=bool if tensor.dtype == data_pb2.D_TYPE_BOOL else np.int64)
    return np.array(tensor.values, dtype=np.float64)


def class_numbers(labels: np.ndarray, classes: Sequence[object], what: str, first: int = 0) -> np.ndarray:
    """The position of each label among `classes`."""
    if labels.size != len(labels):
        raise InvalidArgument(f"each {what} needs one label, but the targets have shape {list(labels.shape)}")
    numbers = {label: number for number, label in enumerate(classes)}
    given = labels.ravel().tolist()
    found = np.array([numbers.get(label, -1) for label in given], dtype=np.int64)
    if (found < 0).any():
        row = int(found.argmin())
        raise InvalidArgument(
            f"{what} {first + row} has the unknown label {given[row]!r}; use one of the classes {listing(classes)}"
        )
    return found
