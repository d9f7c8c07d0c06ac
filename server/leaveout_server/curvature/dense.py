"""Exact curvature in parameter space: the whole matrix, and its pseudo-inverse."""

from collections.abc import Callable

import torch
from torch import Tensor

from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.products import hessian_product
from leaveout_server.curvature.sharing import summed
from leaveout_server.model.gradients import Gradients, total
from leaveout_server.model.layout import Layout
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.checkpoints import Tensors
from leaveout_server.passes.seeded import seeded_normal

_EPS = torch.finfo(torch.float64).eps


class DenseInverse(Inverse):
    """H⁺ as a matrix. `scale` takes H to a unit diagonal; `null` is an orthonormal basis of its null space there."""

    def __init__(self, matrix: Tensor, scale: Tensor, null: Tensor, precision: Tensor) -> None:
        self._state = {"matrix": matrix, "scale": scale, "null": null, "precision": precision}
        self._matrix, self._scale, self._null = matrix, scale, null
        self.singular, self.precision = null.shape[1] > 0, float(precision)

    def solve(self, vectors: Tensor) -> Tensor:
        return vectors @ self._matrix

    def solve_rows(self, gradients: Gradients, layout: Layout) -> Tensor:
        parts = self._matrix.split([layer.size for layer in layout.layers])
        return total([term.times(part) for term, part in zip(gradients.terms, parts, strict=True)])

    def unseen(self, vectors: Tensor) -> Tensor:
        scaled = vectors * self._scale
        return (scaled @ self._null).norm(dim=1) > 1e-5 * scaled.norm(dim=1) + 1e-12

    def state(self) -> Tensors:
        return self._state


def _unit_diagonal(matrix: Tensor, added: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scaled sum, its scale, and which parameters it does not involve at all."""
    diagonal = matrix.diagonal() + added
    idle = diagonal == 0
    scale = torch.where(idle, 1, diagonal.abs().rsqrt())
    scaled = (matrix * scale).mul_(scale[:, None])
    scaled.diagonal().copy_(torch.where(idle, 1, diagonal.sign()))
    return scaled, scale, idle


def _factor(scaled: Tensor, shift: float) -> Tensor | None:
    shifted = scaled.clone()
    shifted.diagonal().add_(shift)
    factor, failure = torch.linalg.cholesky_ex(shifted)
    return None if failure else factor


def _lowest_eigenpairs(scaled: Tensor, factor: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The eigenpairs below `threshold` and at least one more, by inverse iteration."""
    width = 8
    while 4 * width < len(scaled):
        basis = seeded_normal(len(scaled), width, like=scaled)
        for _ in range(4):
            basis = torch.linalg.qr(torch.cholesky_solve(basis, factor)).Q
        values, vectors = torch.linalg.eigh(basis.mT @ scaled @ basis)
        if values[-2] > threshold:
            return values, basis @ vectors
        width *= 4
    return torch.linalg.eigh(scaled)


def rank_threshold(size: int) -> float:
    """The eigenvalue of a matrix with a unit diagonal below which it counts as 0."""
    return max(1e-13, 10 * size * _EPS)


def pseudo_inverse(matrix: Tensor, added: Tensor) -> DenseInverse | None:
    """Inverts `matrix` plus the diagonal `added`. None if that has a negative eigenvalue."""
    scaled, scale, idle = _unit_diagonal(matrix, added)
    threshold = rank_threshold(len(matrix))
    factor = _factor(scaled, threshold)
    if factor is None:
        return None
    values, vectors = _lowest_eigenpairs(scaled, factor, threshold)
    null = vectors[:, values <= threshold]
    factor = _factor(scaled.addmm_(null, null.mT), 0)
    if factor is None:
        return None
    del scaled
    inverse = torch.cholesky_inverse(factor).mT
    kept = scale * ~idle
    inverse.mul_(kept).mul_(kept[:, None])
    if null.shape[1]:
        # Projecting in the parameters' own units makes each answer the smallest change that fits.
        free = torch.linalg.qr(null * scale[:, None]).Q
        inverse.addmm_(free, free.mT @ inverse, alpha=-1)
        inverse.addmm_(inverse @ free, free.mT, alpha=-1)
    axes = torch.arange(len(matrix), device=matrix.device)[:, None] == idle.nonzero().mT
    smallest = torch.where(values > threshold, values, 1).min().clamp_max(1)
    return DenseInverse(inverse.contiguous(), scale, torch.cat([null, axes.to(null)], 1), _EPS / smallest)


@summed
def _gauss_newton_matrix(objective: Objective) -> list[Tensor]:
    def work(batch: Batch) -> list[Tensor]:
        roots = objective.weighted_roots(batch)
        flat = roots.flat()
        return [torch.cat([term.transposed_times(flat) for term in roots.terms])]

    row_bytes = objective.footprint.row_bytes(objective.rank, (objective.rank + 1) * len(objective.theta))
    return objective.rows.sum(work, row_bytes, stage="curvature")


class ParameterSpace:
    """The mean loss's curvature as a matrix, to which any diagonal can be added."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    @classmethod
    def gauss_newton(cls, objective: Objective) -> "ParameterSpace":
        return cls(_gauss_newton_matrix(objective)[0])

    @classmethod
    def hessian(cls, objective: Objective) -> "ParameterSpace":
        matrix = torch.diag(torch.ones_like(objective.theta))
        for columns in matrix.split(128):
            columns.copy_(hessian_product(objective, columns))
        return cls((matrix + matrix.mT) / 2)

    def multiply(self, vectors: Tensor) -> Tensor:
        return vectors @ self._matrix

    def square(self) -> Tensor:
        return self._matrix

    def diagonal(self) -> Tensor:
        return self._matrix.diagonal()

    def inverse(self, added: Tensor) -> Inverse | None:
        return pseudo_inverse(self._matrix, added)

    def rough_solver(self, added: Tensor) -> Callable[[Tensor], Tensor] | None:
        """A Cholesky solve with a small shift, for steering a search. It costs a quarter of `inverse`."""
        scaled, scale, _ = _unit_diagonal(self._matrix, added)
        factor = _factor(scaled, 1e-9)
        if factor is None:
            return None
        return lambda vectors: torch.cholesky_solve((vectors * scale).mT, factor).mT * scale
