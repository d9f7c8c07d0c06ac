"""The quantities whose change can be asked about. They are kept apart from the training loss."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from leaveout.errors import InvalidArgument
from leaveout_server.graph.losses import class_margin, targets_of
from leaveout_server.graph.rows import Batch


class Measure(Protocol):
    @property
    def needs_targets(self) -> bool: ...

    def check(self, outputs: Tensor, batch: Batch) -> None: ...

    def values(self, outputs: Tensor, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class Margin:
    """The log-odds of the target class."""

    classes: int
    needs_targets = True

    def _labels(self, batch: Batch) -> Tensor:
        targets = targets_of(batch).reshape(len(batch), -1)
        return targets[:, 0] if targets.shape[1] == 1 else targets.argmax(1)

    def check(self, outputs: Tensor, batch: Batch) -> None:
        if targets_of(batch).shape[1:].numel() not in (1, self.classes):
            raise InvalidArgument(f"the margin needs one class for each {batch.noun}")
        labels = self._labels(batch)
        unknown = labels.long().clamp(0, self.classes - 1) != labels
        batch.refuse(unknown, f"the margin needs a class number from 0 to {self.classes - 1}")

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        logits, labels = outputs.reshape(len(batch), -1), self._labels(batch).long()
        return logits[:, 0] * (2 * labels - 1) if logits.shape[1] == 1 else class_margin(logits, labels)


@dataclass(frozen=True)
class Output:
    position: int
    needs_targets = False

    def check(self, outputs: Tensor, batch: Batch) -> None:
        count = outputs.shape[1:].numel()
        if not 0 <= self.position < count:
            raise InvalidArgument(f"there is no output {self.position}; the model has outputs 0 to {count - 1}")

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        return outputs.reshape(len(batch), -1)[:, self.position]


def predicted_classes(outputs: Tensor) -> Tensor:
    logits = outputs.reshape(len(outputs), -1)
    return (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)
