"""The quantities whose change can be asked about. They are kept apart from the training loss."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.model.losses import IGNORED, Link, class_margin, targets_of
from leaveout_server.passes.batches import Batch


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
class TagMargin:
    """The mean log-odds of the tags of a row's tokens."""

    class_axis: int
    needs_targets = True

    def check(self, outputs: Tensor, batch: Batch) -> None:
        tags, (*shape, classes) = targets_of(batch), outputs.movedim(self.class_axis, -1).shape
        if list(tags.shape) != shape:
            raise InvalidArgument(f"the margin needs tags of shape {shape[1:]}, not {list(tags.shape[1:])}")
        unknown = (tags.long().clamp(0, classes - 1) != tags) & (tags != IGNORED)
        batch.refuse(unknown, f"the margin needs tags from 0 to {classes - 1}")
        batch.refuse((tags == IGNORED).flatten(1).all(1), "it has no tag to score")

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        tags = targets_of(batch).long()
        margins, counted = class_margin(outputs.movedim(self.class_axis, -1), tags.clamp_min(0)), tags != IGNORED
        return (margins * counted).flatten(1).sum(1) / counted.flatten(1).sum(1)


@dataclass(frozen=True)
class Output:
    position: int
    link: Link
    needs_targets = False

    def check(self, outputs: Tensor, batch: Batch) -> None:
        count = outputs.shape[1:].numel()
        if not 0 <= self.position < count:
            raise InvalidArgument(f"there is no output {self.position}; the model has outputs 0 to {count - 1}")

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.link(outputs).reshape(len(batch), -1)[:, self.position]
