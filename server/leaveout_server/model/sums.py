"""Training losses that are a function f(S) of sums over the rows, S = Σ (wᵢ/n) tᵢ(outputsᵢ, S)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout_server.model.general_loss import GeneralLoss
from leaveout_server.model.losses import Loss, targets_of
from leaveout_server.passes.batches import Batch


class Sums:
    count: int
    depth = 1  # the longest chain of sums of which each uses the one before
    # Whether f is the mean of the rows' own losses while no row is removed, so that their curvature is all there is.
    is_reweighting = False

    def terms(self, outputs: Tensor, batch: Batch, sums: Tensor) -> Tensor:
        """Each row's t: [rows, count]. `sums` has a line for each row."""
        raise NotImplementedError

    def value(self, sums: Tensor) -> Tensor:
        """f of each line."""
        raise NotImplementedError


class Reweighted(Sums):
    """An estimator's loss, Σ κ_g S_g over groups of rows, whose factors follow the weight W_g that is left in each.

    A group has the share p_g of the rows and, with all of them, the weight `whole`. Balanced classes have
    κ_g = Σ p_h W_h / W_g. An averaged loss is one group with κ = whole / W.
    """

    is_reweighting = True

    def __init__(self, loss: Loss, class_weights: Sequence[float], whole: float) -> None:
        self._loss, self._whole = loss, whole
        self._shares = [1 / (len(class_weights) * weight) for weight in class_weights]
        self.count = 2 * max(1, len(class_weights))

    def terms(self, outputs: Tensor, batch: Batch, sums: Tensor) -> Tensor:
        losses = self._loss.values(outputs, batch)[:, None]
        groups = targets_of(batch).reshape(-1).long() if self._shares else torch.zeros_like(batch.weights).long()
        member = F.one_hot(groups, self.count // 2).to(outputs.dtype)
        return torch.cat([member * losses, member.expand(len(losses), -1)], 1)

    def value(self, sums: Tensor) -> Tensor:
        losses, weights = sums.chunk(2, 1)
        each = weights @ sums.new_tensor(self._shares) if self._shares else self._whole
        return each * (losses / weights).sum(1)  # NaN without a whole class, which fit() would drop


@dataclass(frozen=True)
class Linearised(GeneralLoss):
    """The row's loss λᵀt + offset, whose mean over the rows has f's value and gradient where `at` was taken."""

    sums: Sums
    alone: Loss
    at: Tensor  # S
    multipliers: Tensor  # λ
    offset: Tensor

    @property
    def plain(self) -> Loss:
        return self.alone

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.sums.terms(outputs, batch, self.at.expand(len(batch), -1)) @ self.multipliers + self.offset

    def check(self, outputs: Tensor, batch: Batch) -> None:
        self.alone.check(outputs, batch)
