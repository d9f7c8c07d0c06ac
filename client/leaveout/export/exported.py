"""What every exporter produces."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from leaveout.v1 import model_service_pb2 as pb
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.rows import Rows


@dataclass
class Exported:
    """A model as a graph, with its weights and rows. `spec` still lacks its blobs and the caller's settings."""

    spec: pb.ModelSpec
    weights: dict[str, Any]  # arrays or tensors
    rows: Rows  # with class numbers for targets
    row_weights: np.ndarray | None
    aliases: dict[str, str] = field(default_factory=dict)  # every name of a parameter, to its first
    outputs: Any = None  # the first row's, on which losses and measures are tried
    varying: Sequence[int] = ()  # the axes of `outputs` that follow a row's length
    originals: Sequence[Any] = ()  # the user's own parameters, which no loss or measure may use


def matching(globs: str | Iterable[str], aliases: Mapping[str, str], option: str) -> list[str]:
    """The parameters that any glob names, in the model's order."""
    chosen: set[str] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        if not isinstance(glob, str):
            raise InvalidArgument(f"`{option}` takes parameters' names or globs, such as 'head.*', not the parameters")
        found = {name for alias, name in aliases.items() if fnmatchcase(alias, glob)}
        if not found:
            raise InvalidArgument(f"{glob!r} in `{option}` matches no parameter; there are {listing(aliases)}")
        chosen |= found
    if not chosen:
        raise InvalidArgument(f"`{option}` is empty; name at least one of {listing(aliases)}")
    return [name for name in dict.fromkeys(aliases.values()) if name in chosen]


def input_specs(rows: Rows, lengths: Mapping[str, pb.Length]) -> Sequence[pb.Input]:
    return [
        pb.Input(
            name=name,
            dtype=tensors.dtype_code(array.dtype.name),
            shape=[-1, *array.shape[2:]] if name in lengths else array.shape[1:],
            length=lengths.get(name),
            columns=rows.columns,
        )
        for name, array in rows.inputs.items()
    ]


def with_numeric_targets(rows: Rows) -> Rows:
    if rows.targets is None or rows.targets.dtype.kind == "f" or rows.targets.dtype == np.int64:
        return rows
    if rows.targets.dtype.kind == "O":
        raise InvalidArgument(
            f"the targets must be numbers, not {rows.targets[:1].flat[0]!r:.80}; for labels, list them as `classes`"
        )
    return replace(rows, targets=rows.targets[:].astype(np.int64))
