"""What a model predicts, and so which measures and which kind of suspicion suit it."""

import torch
from torch import Tensor

from leaveout_server.model import losses
from leaveout_server.model.general_loss import GeneralLoss
from leaveout_server.model.measures import Margin, Measure, TagMargin
from leaveout_server.passes.batches import Batch


class Task:
    """A regression, or anything else about which only the loss is known."""

    classes = 0  # among which each row has one
    margin: Measure | None = None
    suspicion = "loss"  # the statistic that ranks suspects

    def with_predicted_targets(self, outputs: Tensor, batch: Batch) -> Batch:
        """The batch with the predicted classes as its targets, if the task has classes."""
        return batch


class Classification(Task):
    suspicion = "doubt"

    def __init__(self, classes: int) -> None:
        self.classes, self.margin = classes, Margin(classes)

    def with_predicted_targets(self, outputs: Tensor, batch: Batch) -> Batch:
        logits = outputs.reshape(len(outputs), -1)
        return batch.with_targets((logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1))


class SeveralLabels(Task):
    """Each output is a binary label of its own."""


class Tagging(Task):
    """Each token or pixel has a class. `padding` is the position of an input, and the value in it that marks none."""

    def __init__(self, class_axis: int, padding: tuple[int, int] | None) -> None:
        self._class_axis, self._padding, self.margin = class_axis, padding, TagMargin(class_axis)

    def with_predicted_targets(self, outputs: Tensor, batch: Batch) -> Batch:
        tags = outputs.argmax(self._class_axis)
        if self._padding and (marks := batch.inputs[self._padding[0]]).shape == tags.shape:
            tags = tags.masked_fill(marks == self._padding[1], losses.IGNORED)
        return batch.with_targets(tags)


class Generation(Task):
    suspicion = "loss_change"


def task_of(loss: losses.Loss, shape: torch.Size, targets: Tensor | None, padding: tuple[int, int] | None) -> Task:
    """The task, from the loss and the shapes. `shape` is that of a row's outputs, and `targets` are one row's."""
    if isinstance(loss, losses.CausalLanguageModel):
        return Generation()
    if isinstance(loss, losses.BinaryCrossEntropy):
        return Classification(2) if shape.numel() == 1 else SeveralLabels()
    softmax, custom = isinstance(loss, losses.CrossEntropy), isinstance(loss, GeneralLoss)
    tags = (
        targets.shape[1:] if (softmax or custom) and targets is not None and not targets.is_floating_point() else None
    )
    if (softmax or (tags is not None and tags.numel() == 1)) and shape and 1 < shape[0] == shape.numel():
        return Classification(shape[0])
    if tags and custom and shape[:-1] == tags and shape[-1] > 1:
        return Tagging(-1, padding)
    return Tagging(1, padding) if tags and shape[1:] == tags and shape[0] > 1 else Task()
