"""Training rows as people have them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from leaveout.display.tables import Tabular
from leaveout.v1.data_pb2 import Examples
from leaveout.wire import tensors
from leaveout.wire.columns import objects
from leaveout.wire.rows import CHAT


@dataclass(frozen=True, repr=False, eq=False)
class Records(Tabular):
    """`columns` holds a table's columns, "text" and "completion", PNG thumbnails as "image", or else the inputs."""

    rows: np.ndarray
    ids: np.ndarray
    columns: dict[str, np.ndarray]
    targets: np.ndarray | None

    @classmethod
    def from_messages(cls, rows: np.ndarray, ids: np.ndarray, parts: Sequence[Examples]) -> Self:
        named = [part.raw or part.inputs for part in parts]
        columns = {name: np.concatenate([_column(name, own[name]) for own in named]) for name in sorted(named[0])}
        targets = [tensors.decode(part.targets) for part in parts if part.HasField("targets")]
        return cls(rows, ids, columns, np.concatenate(targets) if targets else None)

    def ordered(self, names: Sequence[str]) -> Self:
        """A message's map has no order of its own."""
        columns = {name: self.columns[name] for name in names if name in self.columns} | self.columns
        return type(self)(self.rows, self.ids, columns, self.targets)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def beside(self, own: dict[str, Any]) -> dict[str, Any]:
        """A result's own columns, and then these, under other names if theirs are taken."""
        joined = own | ({} if self.targets is None else {"target": self.targets})
        for name, values in self.columns.items():
            while name in joined:
                name += "_"
            joined[name] = values
        return joined

    def _title(self) -> str:
        return f"{len(self)} training rows"

    def _columns(self) -> dict[str, Any]:
        return self.beside({"row": self.rows} if self.ids is self.rows else {"row": self.rows, "id": self.ids})


def _column(name: str, tensor: Any) -> np.ndarray:
    values = tensors.decode_input(tensor, name)[:]
    return objects(map("".join, values)) if name == CHAT and values.dtype.kind == "O" else values
