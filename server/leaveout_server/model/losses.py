"""Training losses: each row's value, and the square root of its curvature in the outputs."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.model.autograd import backward
from leaveout_server.passes.batches import Batch

IGNORED = -100
_UPPER_DECILE = 2.706  # of a squared standard normal
Link = Callable[[Tensor], Tensor]  # from a network's outputs to the model's own, as from logits to probabilities


def targets_of(batch: Batch) -> Tensor:
    if batch.targets is None:
        raise InvalidArgument(f"each {batch.noun} needs a target for this loss or measure")
    return batch.targets


def class_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-odds of each label. Unlike a log-probability it keeps its digits when the model is sure."""
    index = labels[..., None]
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -math.inf).logsumexp(-1)


class Loss:
    """Outputs are [rows, ...]. With L Lᵀ the curvature of a row's loss in its outputs, L is its root."""

    name: str
    quadratic = False
    # Convex, and its curvature changes by at most a factor e when the outputs change by 1.
    on_log_scale = False
    has_logits = False
    needs_targets = True
    temperature = 1.0

    @property
    def plain(self) -> "Loss":
        """The loss as the user gave it, on one row alone."""
        return self

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def check(self, outputs: Tensor, batch: Batch) -> None:
        """Refuses targets that do not suit the outputs."""
        raise NotImplementedError

    def prediction(self, outputs: Tensor) -> Tensor:
        """The outputs in the targets' unit, where there is one target for each output."""
        return outputs

    def deviances(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each target's negative log-likelihood, less the least that it can be."""
        raise NotImplementedError

    def rank(self, output_shape: torch.Size) -> int:
        """The number of columns of the root."""
        return output_shape.numel()

    def root_product(self, outputs: Tensor, batch: Batch, vectors: Tensor) -> Tensor:
        """The root times [rows, c, rank], as [rows, c, ...]."""
        raise NotImplementedError

    def roots(self, outputs: Tensor, batch: Batch) -> Tensor:
        identity = torch.eye(self.rank(outputs.shape[1:]), dtype=outputs.dtype, device=outputs.device)
        return self.root_product(outputs, batch, identity.expand(len(outputs), -1, -1))

    def gradients(self, outputs: Tensor, batch: Batch) -> Tensor:
        live = outputs.detach().requires_grad_()
        values = self.values(live, batch)
        return backward(values, [live], torch.ones_like(values))[0]

    def curvature(self, outputs: Tensor, batch: Batch) -> Callable[[Tensor], Tensor]:
        """A function that multiplies changes of the outputs by each row's curvature."""
        live = outputs.detach().requires_grad_()
        values = self.values(live, batch)
        gradients = backward(values, [live], torch.ones_like(values), again=True)[0]
        return lambda change: backward(gradients, [live], change, retain=True)[0]


class _Elementwise(Loss):
    """The mean over a row's outputs of a function of each output and its target."""

    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def _second_derivative(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        each = self._each(outputs, targets_of(batch).to(outputs.dtype).reshape(outputs.shape))
        return each if each.ndim == 1 else each.flatten(1).mean(1)

    def check(self, outputs: Tensor, batch: Batch) -> None:
        targets = targets_of(batch)
        if [n for n in targets.shape[1:] if n != 1] != [n for n in outputs.shape[1:] if n != 1]:
            raise InvalidArgument(
                f"the loss {self.name!r} needs one target for each output, but a {batch.noun}'s outputs have "
                f"shape {list(outputs.shape[1:])} and its targets {list(targets.shape[1:])}"
            )

    def root_product(self, outputs: Tensor, batch: Batch, vectors: Tensor) -> Tensor:
        root = (self._second_derivative(outputs) / vectors.shape[2]).sqrt()
        return root[:, None] * vectors.reshape(*vectors.shape[:2], *outputs.shape[1:])


class SquaredError(_Elementwise):
    name = "mse"
    quadratic = True

    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square()

    def _second_derivative(self, outputs: Tensor) -> Tensor:
        return torch.full_like(outputs, 2)

    def deviances(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(z − y)² / 2σ², with each column's σ estimated from the given rows, which should be all."""
        squares = (outputs - targets.to(outputs).reshape(outputs.shape)).square()
        variances = squares.kthvalue(math.ceil(0.9 * len(squares)), 0).values / _UPPER_DECILE
        return (squares / (2 * torch.where(variances > 0, variances, squares.mean(0)))).nan_to_num(0)


class BinaryCrossEntropy(_Elementwise):
    name = "binary_cross_entropy"
    on_log_scale = has_logits = True

    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs * (1 - targets) - F.logsigmoid(outputs)  # vmap splits torch's own into a dozen passes

    def _second_derivative(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() * (-outputs).sigmoid()

    def deviances(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.to(outputs).reshape(outputs.shape)
        return self._each(outputs, targets) - torch.special.entr(targets) - torch.special.entr(1 - targets)

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def check(self, outputs: Tensor, batch: Batch) -> None:
        super().check(outputs, batch)
        targets = targets_of(batch)
        batch.refuse(targets.clamp(0, 1) != targets, "binary cross-entropy needs a target from 0 to 1")


class Poisson(_Elementwise):
    name = "poisson"
    on_log_scale = True

    def _each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.exp() - targets * outputs

    def _second_derivative(self, outputs: Tensor) -> Tensor:
        return outputs.exp()

    def deviances(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.to(outputs).reshape(outputs.shape)
        return self._each(outputs, targets) - targets + targets.xlogy(targets)

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs.exp()

    def check(self, outputs: Tensor, batch: Batch) -> None:
        super().check(outputs, batch)
        batch.refuse(targets_of(batch) < 0, "the Poisson loss needs a target of 0 or more")


class _Softmax(Loss):
    """Cross-entropy at any number of positions, each with its own share of the row's loss."""

    on_log_scale = has_logits = True
    _class_axis: int

    def _labels(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each position's class number or probabilities (classes last), and its share."""
        raise NotImplementedError

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        logits = outputs.movedim(self._class_axis, -1)
        labels, shares = self._labels(outputs, batch)
        if labels.is_floating_point():
            losses = -(logits.log_softmax(-1) * labels).sum(-1)
        else:
            losses = -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return (losses * shares).reshape(len(batch), -1).sum(1)

    def _check_labels(self, labels: Tensor, classes: int, batch: Batch) -> None:
        if labels.is_floating_point():
            batch.refuse(labels != labels.round(), "a label must be a whole number")
        outside = ((labels < 0) | (labels >= classes)) & (labels != IGNORED)
        batch.refuse(outside, f"a label is outside the model's {classes} classes; use 0 to {classes - 1}")

    def rank(self, output_shape: torch.Size) -> int:
        classes = output_shape[0 if self._class_axis == 1 else -1]
        return output_shape.numel() // classes * (classes - 1)

    def root_product(self, outputs: Tensor, batch: Batch, vectors: Tensor) -> Tensor:
        # The curvature is √p (I − √p √pᵀ) √p. A reflection that takes the last axis to −√p gives a basis
        # of that projection, with one column fewer than there are classes.
        labels, shares = self._labels(outputs, batch)
        if labels.is_floating_point():
            shares = shares * labels.sum(-1)
        root = outputs.movedim(self._class_axis, -1).log_softmax(-1).mul_(0.5).exp_()[:, None]
        vectors = vectors.reshape(*vectors.shape[:2], *root.shape[2:-1], -1)
        along = (root[..., :-1] * vectors).sum(-1, keepdim=True)
        reflected = torch.cat([vectors - root[..., :-1] * (along / (1 + root[..., -1:])), -along], -1)
        product = reflected.mul_(root).mul_(shares.sqrt()[:, None, ..., None])
        return product.movedim(-1, 2) if self._class_axis == 1 else product


class CrossEntropy(_Softmax):
    name = "cross_entropy"
    _class_axis = 1

    def _labels(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        targets, positions = targets_of(batch), (len(batch), *outputs.shape[2:])
        if targets.shape == outputs.shape:
            return targets.to(outputs.dtype).movedim(1, -1), outputs.new_ones(positions) / math.prod(positions[1:])
        labels = targets.reshape(positions).long()
        counted = (labels != IGNORED).to(outputs.dtype)
        counts = counted.reshape(len(batch), -1).sum(1).clamp_min(1)
        return labels.clamp_min(0), counted / counts.reshape(-1, *[1] * (labels.ndim - 1))

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        targets = targets_of(batch)
        if outputs.ndim > 2 or targets.shape == outputs.shape:
            return super().values(outputs, batch)
        labels = targets.reshape(-1).long()
        return F.logsigmoid(class_margin(outputs, labels.clamp_min(0))) * -(labels != IGNORED).to(outputs.dtype)

    def deviances(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.shape == outputs.shape:
            return F.kl_div(outputs.log_softmax(1), targets.to(outputs), reduction="none").sum(1)
        return F.cross_entropy(outputs, targets.reshape(len(outputs), *outputs.shape[2:]).long(), reduction="none")

    def check(self, outputs: Tensor, batch: Batch) -> None:
        targets = targets_of(batch)
        if outputs.ndim < 2 or outputs.shape[1] < 2:
            raise InvalidArgument(
                "cross_entropy needs a logit for each of 2 or more classes; for one logit use binary_cross_entropy"
            )
        if targets.shape == outputs.shape:
            batch.refuse(targets < 0, "class probabilities cannot be negative")
        elif targets.numel() * outputs.shape[1] == outputs.numel():
            self._check_labels(targets, outputs.shape[1], batch)
        else:
            raise InvalidArgument(
                f"cross_entropy needs class numbers or probabilities, but a {batch.noun}'s logits have shape "
                f"{list(outputs.shape[1:])} (classes first) and its targets {list(targets.shape[1:])}"
            )


class CausalLanguageModel(_Softmax):
    name = "causal_lm"
    needs_targets = False
    _class_axis = -1

    def __init__(self, ids_input: int, mask_input: int | None) -> None:
        self._ids_input, self._mask_input = ids_input, mask_input

    def _given(self, batch: Batch) -> Tensor:
        return batch.inputs[self._ids_input] if batch.targets is None else batch.targets

    def _labels(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        following = self._given(batch)[:, 1:].long()
        counted = following != IGNORED
        if self._mask_input is not None:
            real = batch.inputs[self._mask_input] != 0
            counted = counted & real[:, 1:] & real[:, :-1]
        return F.pad(following * counted, (0, 1)), F.pad(counted, (0, 1)).to(outputs.dtype)

    def check(self, outputs: Tensor, batch: Batch) -> None:
        labels = self._given(batch)
        if outputs.ndim != 3 or labels.shape != outputs.shape[:2]:
            raise InvalidArgument(
                f"{self.name} needs logits [tokens, vocabulary] and labels [tokens], but a {batch.noun} has "
                f"{list(outputs.shape[1:])} and {list(labels.shape[1:])}"
            )
        self._check_labels(labels, outputs.shape[2], batch)
        if batch.noun == "query":  # a training row may count for nothing, but a query's scores would all be 0
            reason = "it has no answer to score: that is empty or max_length cut it off, or the text is one token"
            batch.refuse(self._labels(outputs, batch)[1].sum(1) == 0, reason)


class SequenceToSequence(CausalLanguageModel):
    """The summed loss of the labels, which are an input. The model shifts them, so logits line up with them."""

    name = "seq2seq_lm"

    def __init__(self, labels_input: int) -> None:
        super().__init__(labels_input, None)

    def _labels(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        labels = self._given(batch).long()
        return labels.clamp_min(0), (labels != IGNORED).to(outputs.dtype)


class Softened(Loss):
    """T² loss(logits / T). The factor leaves the curvature at equal probabilities as it was."""

    def __init__(self, loss: Loss, temperature: float) -> None:
        self._loss, self.temperature = loss, temperature

    @property
    def plain(self) -> Loss:
        return self._loss

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.temperature**2 * self._loss.values(outputs / self.temperature, batch)

    def rank(self, output_shape: torch.Size) -> int:
        return self._loss.rank(output_shape)

    def root_product(self, outputs: Tensor, batch: Batch, vectors: Tensor) -> Tensor:
        return self._loss.root_product(outputs / self.temperature, batch, vectors)
