"""Derivatives of a loss that is a function of sums over the rows.

With ψ = (S, λ), the loss is the stationary value in ψ of Φ = f(S) + λᵀ(Σ (wᵢ/n) tᵢ − S). Its gradient is Φ's. Its
second derivatives in the weights and the row weights are Φ's less Φ_·ψ Φ_ψψ⁻¹ Φ_ψ·, which is of low rank.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leaveout_server.model.autograd import backward
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.removed import kept

if TYPE_CHECKING:
    from leaveout_server.curvature.objective import Objective


@dataclass(frozen=True)
class Coupling:
    """What a row does to the other rows' gradients through the sums, at one set of weights."""

    point: Tensor  # ψ
    used: Tensor  # the entries of ψ that matter
    pulls: Tensor  # those lines of −Φ_ψψ⁻¹ Φ_ψθ
    slopes: Tensor  # those lines of Φ_ψθ
    features: Tensor  # each row's part of Φ_ψ, in those entries

    def gradients(self, numbers: Tensor) -> Tensor:
        """What each of those rows adds to the objective's gradient beyond its own: [rows, parameters]."""
        return self.features[numbers.to(self.features.device)] @ self.pulls

    def scores(self, directions: Tensor, numbers: Tensor | None) -> Tensor:
        """The product of `gradients` with each of [q, parameters]: [q, rows]."""
        features = self.features if numbers is None else self.features[numbers.to(self.features.device)]
        return directions @ self.pulls.mT @ features.mT

    def hessian_product(self, directions: Tensor) -> Tensor:
        return directions @ self.pulls.mT @ self.slopes

    def shares(self, numbers: Tensor) -> Tensor:
        """The largest share of any sum that each of those rows holds."""
        sizes = self.features.abs()
        return (sizes[numbers.to(sizes.device)] / sizes.sum(0).clamp_min(1e-30)).amax(1)


def _pass(
    objective: "Objective", thetas: Tensor, removed: Tensor | None, sums: Tensor, multipliers: Tensor | None
) -> list[Tensor]:
    """For each of several problems, Σ (w/n) t; or with λ, the gradients of λᵀ times that in S and in θ."""
    definition = objective.sums
    assert definition is not None

    def work(batch: Batch) -> list[Tensor]:
        live = [x.detach().requires_grad_(multipliers is not None) for x in (sums, thetas)]
        outputs = objective.network.outputs_at(live[1], batch)
        terms = torch.vmap(lambda own, at: definition.terms(own, batch, at.expand(len(batch), -1)))(outputs, live[0])
        if removed is not None:
            terms = torch.where(kept(removed, batch.numbers).to(terms.device)[..., None], terms, 0)
        totals = batch.weights @ terms
        return [totals] if multipliers is None else list(backward(totals, live, multipliers))

    return objective.rows.sum(work, objective.footprint.pass_bytes(len(thetas)) + 4 * sums.nbytes)


def evaluate(objective: "Objective", thetas: Tensor, removed: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, its gradient and ψ at each of [r, parameters], each without its line of `removed`."""
    definition = objective.sums
    assert definition is not None
    sums = thetas.new_ones(len(thetas), definition.count)
    for stage in range(definition.depth):  # each pass settles one more link of a chain
        (sums,) = _pass(objective, thetas, removed, sums.nan_to_num(1, 1, 1) if stage else sums, None)
    live = sums.detach().requires_grad_()
    values = definition.value(live)
    multipliers = direct = backward(values, [live], torch.ones_like(values))[0]
    for _ in range(definition.depth):
        through_terms, gradients = _pass(objective, thetas, removed, sums, multipliers)
        multipliers = direct + through_terms
    return values.detach(), gradients, torch.cat([sums, multipliers], 1)


def _row_parts(objective: "Objective", outputs: Tensor, batch: Batch, point: Tensor) -> Tensor:
    """Each row's part of Φ_ψ, still differentiable."""
    assert objective.sums is not None
    own = point.expand(len(batch), -1)
    sums, multipliers = own.chunk(2, 1)
    parts = torch.linalg.vecdot(objective.sums.terms(outputs, batch, sums), multipliers)
    return backward(parts, [own], batch.weights, again=True)[0]


def row_features(objective: "Objective", point: Tensor, used: Tensor) -> Tensor:
    def work(batch: Batch) -> list[Tensor]:
        parts = _row_parts(objective, objective.network.outputs(batch), batch, point.detach().requires_grad_())
        return [parts.detach()[:, used]]

    return objective.rows.collect(work, objective.footprint.pass_bytes() + 4 * point.nbytes)[0]


def couple(objective: "Objective", point: Tensor) -> Coupling:
    definition = objective.sums
    assert definition is not None
    axes = torch.diag(torch.ones_like(point))

    def jacobians(result: Tensor, *ends: Tensor) -> list[Tensor]:
        lines = [backward(result, ends, axis, retain=True) for axis in axes]
        return [torch.stack(parts) for parts in zip(*lines, strict=True)]

    def work(batch: Batch) -> list[Tensor]:
        live, theta = (x.detach().requires_grad_() for x in (point, objective.theta))
        parts = _row_parts(objective, objective.network.at(theta).outputs(batch), batch, live)
        return jacobians(parts.sum(0), live, theta)

    inner, slopes = objective.rows.sum(work, objective.footprint.pass_bytes(2) + 4 * point.nbytes)
    live = point.detach().requires_grad_()
    sums, multipliers = live.chunk(2)
    head = definition.value(sums[None])[0] - multipliers @ sums
    (outer,) = jacobians(backward(head, [live], torch.ones_like(head), again=True)[0], live)
    pulls = -torch.linalg.solve((inner + outer).double(), slopes.double()).to(slopes)
    used = pulls.any(1).nonzero()[:, 0]
    return Coupling(point, used, pulls[used], slopes[used], row_features(objective, point, used))
