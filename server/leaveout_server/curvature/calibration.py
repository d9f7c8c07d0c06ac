"""Corrects EK-FAC's two main errors with a few products of the true Gauss-Newton matrix.

Treating layers as independent misses a few directions of very high curvature, and as a result it
overstates every step. So those directions are deflated, and what is left is scaled to fit.
"""

import torch
from torch import Tensor

from leaveout_server.curvature.ekfac import KroneckerInverse, formed_elements
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import summed
from leaveout_server.model.gradients import Gradients
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.seeded import seeded_signs

_DEFLATED = 8


def calibrate(objective: Objective, inverse: KroneckerInverse, added: Tensor) -> KroneckerInverse:
    """Deflates the inverse, and scales it by min(1, Σ gᵀs / Σ sᵀ(G + added)s), for rows' gradients g and steps s."""
    rows, size = objective.rows, len(objective.theta)
    order, sample = rows.sample(len(rows), in_order=False), objective.plan.calibration_rows
    rows.scheduler.pause("calibrating")
    if objective.plan.deflation_blocks:
        inverse = _deflated(objective, inverse, added, _probes(objective, order[: 2 * sample], min(size, _DEFLATED)))

    # The best length for the steps that rows' gradients ask for, over the length that they are given.
    own, others = order[:sample], order[sample : 2 * sample]
    gradients = _probes(objective, own, objective.plan.calibration_probes)
    steps = inverse.solve(gradients)
    resisted = float((steps.square() @ added).sum()) + float(_curvature_along(objective, steps, own)[0])
    if len(others):
        resisted += float(_curvature_along(objective, steps, others)[0]) * (len(rows) - len(own)) / len(others)
    asked = float(torch.linalg.vecdot(gradients, steps).sum())
    return inverse.scaled(min(1.0, asked / resisted) if resisted else 1.0)


def _probes(objective: Objective, numbers: Tensor, count: int) -> Tensor:
    """Sums of the rows' gradients with random signs: [count, parameters]."""
    return torch.cat(_signed_sums(objective, numbers, count)).mT


@summed
def _signed_sums(objective: Objective, numbers: Tensor, count: int) -> list[Tensor]:
    def work(batch: Batch) -> list[Tensor]:
        signs = seeded_signs(objective.rows.keys[batch.numbers], (1, count), objective.theta)
        return [term.transposed_times(signs) for term in objective.row_gradients(batch).terms]

    return objective.rows.sum(work, objective.footprint.row_bytes(), numbers.sort().values)


@summed
def _curvature_along(objective: Objective, directions: Tensor, numbers: Tensor) -> list[Tensor]:
    matrices, samples = objective.network.layout.matrices(directions.contiguous()), objective.plan.fisher_samples

    def work(batch: Batch) -> list[Tensor]:
        return [objective.root_gradients(batch, samples, draw=2).dot(matrices).square().sum((1, 2)) @ batch.weights]

    row_bytes = objective.footprint.dot_bytes(samples or objective.rank, len(directions))
    return objective.rows.sum(work, row_bytes, numbers.sort().values)


@summed
def _curvature_times(objective: Objective, directions: Tensor) -> list[Tensor]:
    """The Gauss-Newton product by layer. With few outputs, all directions share the rows' few backward passes."""
    matrices = [matrix.contiguous() for matrix in objective.network.layout.matrices(directions)]

    def work(batch: Batch) -> list[Tensor]:
        roots = Gradients([term.for_reuse() for term in objective.weighted_roots(batch).terms])
        along = roots.dot(matrices)
        return [term.transposed_times(along) for term in roots.terms]

    row_bytes = objective.footprint.dot_bytes(objective.rank, len(directions))
    return objective.rows.sum(work, row_bytes + objective.rank * formed_elements(objective) * directions.itemsize)


def _deflated(objective: Objective, inverse: KroneckerInverse, added: Tensor, start: Tensor) -> KroneckerInverse:
    """A Nyström approximation on a block Krylov space gives the whitened curvature's top eigenpairs.

    They are brought down to the next eigenvalue, so it matters little which of two close ones is the last.
    """
    image = inverse.whiten(start)
    basis = images = image[:0]
    for _ in range(min(objective.plan.deflation_blocks, -(-len(objective.theta) // len(start)))):
        block = torch.linalg.qr(torch.cat([basis, image]).mT).Q.mT[len(basis) :]
        directions = inverse.unwhiten(block)
        image = inverse.whiten(torch.cat(_curvature_times(objective, directions)).mT + added * directions)
        basis, images = torch.cat([basis, block]), torch.cat([images, image])
    values, vectors = torch.linalg.eigh((images @ basis.mT).double())
    sound = values > 1e-6 * values.max()
    root = (vectors[:, sound] / values[sound].sqrt()).mT.to(images) @ images
    curvatures, mixtures = torch.linalg.eigh((root @ root.mT).double())
    level = max([1.0, *curvatures[:-_DEFLATED].tolist()])
    stiff = curvatures > 1.001 * level
    # With unit eigenvectors u, the whitened inverse becomes I − Σ (1 − level/curvature) u uᵀ.
    lengths = ((1 - level / curvatures[stiff]) / curvatures[stiff]).sqrt()
    return inverse.deflated((mixtures[:, stiff] * lengths).mT.to(root) @ root)
