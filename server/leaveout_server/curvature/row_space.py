"""Exact curvature in row space, for a Gauss-Newton matrix RᵀR with fewer rows × outputs than parameters.

With D the added diagonal, the Woodbury identity inverts the part where D > 0 through the kernel
K = I + R D⁻¹ Rᵀ. The parameters with D = 0 go through their Schur complement, Rᵤᵀ K⁻¹ Rᵤ.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from leaveout.v1.model_service_pb2 import Plan
from leaveout_server.curvature.dense import DenseInverse, pseudo_inverse, rank_threshold
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.passes.checkpoints import Tensors


class LowRankInverse(Inverse):
    """The pseudo-inverse of WᵀW for a wide W, as F Fᵀ. `seen` is a basis of its range, once `scale` is applied."""

    singular = True

    def __init__(self, root: Tensor, scale: Tensor, seen: Tensor, precision: Tensor) -> None:
        self._state = {"root": root, "scale": scale, "seen": seen, "precision": precision}
        self._root, self._scale, self._seen, self.precision = root, scale, seen, float(precision)

    @classmethod
    def of(cls, wide: Tensor) -> "LowRankInverse":
        """The rank is decided with unit columns, but each answer is the smallest change in the columns' own units."""
        lengths = torch.linalg.vector_norm(wide, dim=0)
        scale = torch.where(lengths > 0, 1 / lengths, 1)
        _, values, vectors = torch.linalg.svd(wide * scale, full_matrices=False)
        sound = values.square() > rank_threshold(wide.shape[1])
        seen = vectors[sound].mT
        basis = torch.linalg.qr(seen * lengths[:, None]).Q
        root = torch.linalg.solve_triangular(torch.linalg.qr(wide @ basis).R, basis, upper=True, left=False)
        return cls(
            root, scale, seen, torch.finfo(wide.dtype).eps / torch.where(sound, values, 1).min().clamp_max(1) ** 2
        )

    def solve(self, vectors: Tensor) -> Tensor:
        return vectors @ self._root @ self._root.mT

    def unseen(self, vectors: Tensor) -> Tensor:
        scaled = vectors * self._scale
        return (scaled - scaled @ self._seen @ self._seen.mT).norm(dim=1) > 1e-5 * scaled.norm(dim=1) + 1e-12

    def state(self) -> Tensors:
        return self._state


class RowSpaceInverse(Inverse):
    def __init__(self, roots: Tensor, added: Tensor, factor: Tensor, **schur: Tensor) -> None:
        self._state = {"roots": roots, "added": added, "factor": factor, **schur}
        self._roots, self._factor = roots, factor
        self._free = (added == 0).nonzero()[:, 0]
        self._free_roots = roots[:, self._free]
        self._reciprocal = torch.where(added > 0, 1 / added, 0)
        self._schur = (LowRankInverse if "root" in schur else DenseInverse)(**schur) if schur else None
        self.singular = self._schur is not None and self._schur.singular
        self.precision = torch.finfo(roots.dtype).eps * float(factor.square().sum(1).max())
        self.precision += self._schur.precision if self._schur else 0

    def _through_kernel(self, vectors: Tensor) -> Tensor:
        # `cholesky_solve` would copy the factor, which for a few vectors takes many times as long as solving.
        half = torch.linalg.solve_triangular(self._factor.mT, vectors, upper=True, left=False)
        return torch.linalg.solve_triangular(self._factor, half, upper=False, left=False)

    def solve(self, vectors: Tensor) -> Tensor:
        flat = vectors.reshape(-1, vectors.shape[-1])
        seen = (flat * self._reciprocal) @ self._roots.mT
        solution = torch.zeros_like(flat)
        if self._schur:
            free = self._schur.solve(flat[:, self._free] - self._through_kernel(seen) @ self._free_roots)
            solution[:, self._free] = free
            seen = seen + free @ self._free_roots.mT
        solution.addcmul_(flat - self._through_kernel(seen) @ self._roots, self._reciprocal)
        return solution.reshape(vectors.shape)

    def unseen(self, vectors: Tensor) -> Tensor:
        return self._schur.unseen(vectors[:, self._free]) if self._schur else super().unseen(vectors)

    def notes(self, plan: Plan, rows: int) -> list[str]:
        return ["the curvature is held in row space, as there are fewer rows than parameters"]

    def state(self) -> Tensors:
        return self._state


class RowSpace:
    """The mean loss's Gauss-Newton matrix as its root, to which any diagonal can be added."""

    def __init__(self, objective: Objective) -> None:
        rank, size = objective.rank, len(objective.theta)
        self._scheduler = objective.rows.scheduler
        self._roots = objective.theta.new_empty(len(objective.rows) * rank, size)
        filled = 0
        for part in objective.rows.map(
            lambda batch: objective.weighted_roots(batch).flat().flatten(0, 1),
            objective.footprint.row_bytes(rank, 2 * rank * size),
            stage="curvature",
        ):
            self._roots[filled : filled + len(part)] = part
            filled += len(part)
        self._roots = self._roots[:filled]

    def multiply(self, vectors: Tensor) -> Tensor:
        return vectors @ self._roots.mT @ self._roots

    def square(self) -> Tensor:
        """R Rᵀ, which has the matrix's nonzero eigenvalues."""
        return self._roots @ self._roots.mT

    def diagonal(self) -> Tensor:
        return torch.linalg.vector_norm(self._roots, dim=0).square()

    def inverse(self, added: Tensor) -> Inverse | None:
        free = added == 0
        kernel = torch.diag(torch.ones_like(self._roots[:, 0]))
        reciprocal = torch.where(free, 0, 1 / added)
        for columns, weights in zip(self._roots.split(2048, 1), reciprocal.split(2048), strict=True):
            self._scheduler.pause()
            kernel.addmm_(columns * weights, columns.mT)
        factor, failure = torch.linalg.cholesky_ex(kernel)
        if failure:
            return None
        if not free.any():
            return RowSpaceInverse(self._roots, added, factor)
        whitened = torch.linalg.solve_triangular(factor, self._roots[:, free], upper=False)
        wide = whitened.shape[1] > len(whitened)
        schur = LowRankInverse.of(whitened) if wide else pseudo_inverse(whitened.mT @ whitened, added[free])
        return RowSpaceInverse(self._roots, added, factor, **schur.state()) if schur else None

    def rough_solver(self, added: Tensor) -> Callable[[Tensor], Tensor] | None:
        inverse = self.inverse(added)
        return inverse.solve if inverse else None
