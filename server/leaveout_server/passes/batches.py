"""Batches of rows, and where they come from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from leaveout.wire.errors import InvalidArgument


@dataclass(frozen=True)
class Batch:
    """Some rows on the device. `numbers` stays on the host; `weights` is each row's w/n."""

    inputs: Sequence[Tensor]
    targets: Tensor | None
    weights: Tensor
    numbers: Tensor
    noun: str
    surveyed: bool = False  # the rows have been run and checked before, so no pass need wait to read their faults

    def __len__(self) -> int:
        return self.numbers.shape[0]

    def columns(self) -> list[Tensor]:
        return [*self.inputs, *([] if self.targets is None else [self.targets])]

    def with_targets(self, targets: Tensor | None) -> "Batch":
        return replace(self, targets=targets)

    def refuse(self, bad: Tensor, reason: str) -> None:
        """Raises an error that names the first row for which `bad` holds anywhere."""
        if bad.any():
            place = int(bad.reshape(len(self), -1).any(1).int().argmax())
            raise InvalidArgument(f"{self.noun} {int(self.numbers[place])}: {reason}")


class RowSource(Protocol):
    lengths: Tensor | None  # of each row without its padding, where padding can be cut

    def __len__(self) -> int: ...

    def take(self, numbers: Tensor, cut: bool = False) -> Batch:
        """With `cut`, padding that all these rows have is left off."""

    def on_host(self) -> "RowSource":
        """The same rows, in batches that stay on the host."""


class Chosen:
    """Some of a RowSource's rows, numbered from 0. Their batches keep their own numbers and weights."""

    def __init__(self, source: RowSource, numbers: Tensor) -> None:
        self._source, self._numbers = source, numbers
        self.lengths = None if source.lengths is None else source.lengths[numbers]

    def __len__(self) -> int:
        return len(self._numbers)

    def take(self, numbers: Tensor, cut: bool = False) -> Batch:
        return self._source.take(self._numbers[numbers], cut)

    def on_host(self) -> RowSource:
        return Chosen(self._source.on_host(), self._numbers)
