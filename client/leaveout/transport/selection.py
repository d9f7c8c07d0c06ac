"""Chooses training rows by number or by id. Whole numbers can be either, so ids are recognised where possible."""

from collections import deque
from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from leaveout.data.frames import as_ids
from leaveout.v1.data_pb2 import RowSet, Tensor
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.extras import is_instance
from leaveout.wire.rows import as_array

_REMEMBERED_RESULTS, _MOST_REMEMBERED_IDS = 256, 10_000
_COINCIDENCE = 0.01
_KEEP_IDS = {np.concatenate, np.hstack, np.stack, np.unique, np.union1d, np.intersect1d, np.setdiff1d}


class _Id(int):
    pass


class _NumpyId(np.int64):
    pass


class Ids(np.ndarray):
    """A result's integer ids. Its slices, elements and lists are marked as ids too; arithmetic on it is not."""

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        found = super().__array_function__(function, types, arguments, options)
        return found.view(Ids) if function in _KEEP_IDS and isinstance(found, np.ndarray) else found

    def __getitem__(self, which: Any) -> Any:
        found = super().__getitem__(which)
        return _NumpyId(found) if isinstance(found, np.int64) else found

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def tolist(self) -> Any:
        items = np.asarray(self).tolist()
        return list(map(_Id, items)) if self.ndim == 1 and self.dtype.kind == "i" else items


def id_tensor(ids: Any) -> Tensor:
    """One id, or several. A tuple is one, as in a MultiIndex."""
    keys = ids.tolist() if hasattr(ids, "tolist") else ids
    return tensors.encode(as_ids(list(keys) if isinstance(keys, list | range | Set | Iterator) else [keys]))


class Selector:
    """Makes the RowSets of one version, which has `count` training rows."""

    def __init__(self, count: int) -> None:
        self._count, self._recent = count, deque[np.ndarray](maxlen=_REMEMBERED_RESULTS)

    def remember(self, ids: np.ndarray) -> None:
        """Keeps a result's ids, to know them by value once a data frame or JSON has dropped their `Ids` type."""
        if isinstance(ids, Ids) and len(ids) <= _MOST_REMEMBERED_IDS:
            self._recent.append(np.array(ids))

    def row_set(self, rows: Any, ids: Any = None) -> RowSet | None:
        """`rows` are numbers, or a mask. If they may be ids, they are sent as both, for the server to compare."""
        if rows is not None and ids is not None:
            raise InvalidArgument("name the rows either by number or by id")
        if rows is None:
            return None if ids is None else RowSet(ids=id_tensor(ids))
        if isinstance(rows, Set | Iterator | int | np.integer):
            rows = sorted(rows) if isinstance(rows, Set) else list(rows) if isinstance(rows, Iterator) else [rows]
        numbers = as_array(rows, "rows")
        if numbers.dtype.kind == "b" and numbers.shape == (self._count,):
            labels = as_ids(rows.index[numbers]) if is_instance(rows, "pandas", "Series") else None
            numbers = np.flatnonzero(numbers)
        elif numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise InvalidArgument(
                f"rows must be a list of row numbers, or a mask of {self._count} flags; pass ids as `ids=`"
            )
        else:
            labels = numbers if numbers.size and self._may_be_ids(rows, numbers) else None
        return RowSet(rows=numbers.tolist(), ids=None if labels is None else tensors.encode(labels))

    def _may_be_ids(self, rows: Any, numbers: np.ndarray) -> bool:
        if is_instance(rows, "pandas", "Series") or is_instance(rows, "pandas", "Index"):
            return bool(rows.name != "row")
        if isinstance(rows, Ids) or (isinstance(rows, list | tuple) and {_Id, _NumpyId} & set(map(type, rows))):
            return True
        recent = list(self._recent)
        # Only where row numbers would hardly all be among one result's ids by chance.
        telling = (ids for ids in recent if len(recent) * (len(ids) / self._count) ** len(numbers) < _COINCIDENCE)
        return len(numbers) > 1 and any(numbers[0] in ids and np.isin(numbers, ids).all() for ids in telling)
