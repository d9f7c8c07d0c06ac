"""A data frame's columns, matched by name."""

import itertools
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leaveout.wire.columns import objects
from leaveout.wire.errors import InvalidArgument, listing


def is_empty(value: Any) -> bool:
    """None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def by_name(frame: Any, wanted: Sequence[str]) -> dict[str, Any]:
    """Those columns of a frame or mapping, in that order; or else all of them."""
    keys = list(frame if isinstance(frame, Mapping) else frame.columns)
    names = dict(zip(map(str, keys), keys, strict=True))
    if len(names) < len(keys):
        texts = list(map(str, keys))
        raise InvalidArgument(f"the columns {listing({name for name in texts if texts.count(name) > 1})} appear twice")
    if missing := [name for name in wanted if name not in names]:
        raise InvalidArgument(f"the frame lacks the columns {listing(missing)}; add them")
    return {name: frame[names[name]] for name in wanted or names}


def cells(column: Any) -> np.ndarray:
    """float64 with NaN for empty cells; or, if there is any text, strings with "" for them."""
    values = objects(column) if isinstance(column, list | tuple) else np.atleast_1d(column)
    if values.dtype.kind in "Mm":  # so that a date reads the same whatever its unit
        values = values.astype(f"{values.dtype.kind}8[us]")
    if values.dtype.kind in "biuf":
        return values.astype(np.float64)
    items = values.tolist()
    if set(map(type, items)) == {str}:
        return objects(items)
    items = [None if is_empty(item) else item for item in items]
    if all(item is None or isinstance(item, numbers.Number | np.bool_) for item in items):
        return np.array(items, np.float64)
    return objects("" if item is None else str(item) for item in items)


def index_of(frame: Any) -> np.ndarray | None:
    """A pandas object's index, unless that only numbers its rows."""
    if not hasattr(frame, "iloc"):
        return None
    index = as_ids(frame.index)
    return None if index.dtype.kind == "i" and (index == np.arange(len(index))).all() else index


def check_aligned(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses parts that pandas would pair otherwise than by position. Returns those that have labels."""
    labelled = {what: part for what, part in parts.items() if hasattr(part, "iloc")}
    distinct: dict[str, Any] = {}
    for what, part in labelled.items():
        if any(part.index.equals(index) for index in distinct.values()):
            continue
        for earlier, index in distinct.items():
            if list(index) != list(part.index) and Counter(index) == Counter(part.index):
                raise InvalidArgument(
                    f"{earlier} and {what} have the same pandas labels in another order. To pair them by label, "
                    "pass second.loc[first.index]; to pair them by position, as scikit-learn does, second.to_numpy()"
                )
        distinct[what] = part.index
    return labelled


def as_ids(keys: Any) -> np.ndarray:
    """Numbers as they are, and anything else as it prints."""
    numeric = (
        all(isinstance(key, numbers.Real) for key in itertools.islice(keys, 1)) and np.asarray(keys).dtype.kind in "iuf"
    )
    return np.asarray(keys) if numeric else objects(map(str, keys))
