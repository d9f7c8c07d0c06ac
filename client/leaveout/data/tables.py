"""Reads a table's named columns, for a model that has a pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leaveout.data.frames import by_name, cells
from leaveout.data.reader import Columns, Reader
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.preparation.base import Place
from leaveout.wire.rows import ONLY_INPUT


class TableReader(Reader):
    def pick(self, named: dict[str, Any], targets: Any, from_dataset: bool) -> tuple[Any, Any]:
        return named, targets

    def is_raw(self, inputs: Any) -> bool:
        return not (isinstance(inputs, Mapping) and list(inputs) == [ONLY_INPUT])

    def raw(self, inputs: Any, targets: Any, place: Place) -> tuple[Columns, Any]:
        return table_cells(inputs, self.columns, [column.name for column in self.preparation.table.columns]), targets


def table_cells(inputs: Any, order: Sequence[str], wanted: Sequence[str]) -> dict[str, np.ndarray]:
    """The `wanted` columns, or else all. `order` names those of a plain array, or of a frame without names."""
    if not isinstance(inputs, Mapping) and not hasattr(inputs, "columns"):
        array = np.asarray(inputs, None if hasattr(inputs, "dtype") else object)
        if array.shape[1:] != (len(order),):
            raise InvalidArgument(f"the model takes a data frame with the columns {listing(wanted or order)}")
        inputs = dict(zip(order, array.T, strict=True))
    elif (
        hasattr(inputs, "iloc")
        and len(inputs.columns) == len(order)
        and not any(isinstance(x, str) for x in inputs.columns)
    ):
        inputs = inputs.set_axis(order, axis=1)
    return {name: cells(column) for name, column in by_name(inputs, wanted).items()}
