"""Eigenvalue-corrected Kronecker factors of the Gauss-Newton matrix, one block for each layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from leaveout.v1.model_service_pb2 import Plan
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import summed
from leaveout_server.curvature.survey import refuse_bad_gradient
from leaveout_server.model.gradients import Basis, Gradients, total
from leaveout_server.model.layout import Layer, Layout, as_gradients
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.checkpoints import Checkpoints, Interval, Tensors, digest

# A side wider than this keeps its own axes as its basis, so memory grows with the layer and not its square.
WIDEST_SIDE = 4200


def rotated_sides(layer: Layer) -> tuple[bool, bool]:
    return 1 < layer.outputs <= WIDEST_SIDE and not layer.looked_up, 1 < layer.inputs <= WIDEST_SIDE


def formed_elements(objective: Objective) -> int:
    """The elements of one gradient in the layers that are neither one outer product nor a lookup."""
    layers = zip(objective.network.layout.layers, objective.footprint.single, strict=True)
    return sum(layer.size for layer, single in layers if not (single or layer.looked_up))


@dataclass(frozen=True)
class Bases:
    """Each layer's output and input eigenvectors, largest eigenvalue first."""

    sides: Sequence[tuple[Basis, Basis]]

    @classmethod
    def from_state(cls, state: Tensors, layout: Layout) -> "Bases":
        return cls([(state.get(f"outputs/{n}"), state.get(f"inputs/{n}")) for n in range(len(layout.layers))])

    def rotate(self, gradients: Gradients) -> Gradients:
        return Gradients([term.rotated(*sides) for term, sides in zip(gradients.terms, self.sides, strict=True)])


@summed
def _moments(objective: Objective, numbers: Tensor) -> list[Tensor]:
    samples, wanted = objective.plan.fisher_samples, list(map(rotated_sides, objective.network.layout.layers))

    def work(batch: Batch) -> list[Tensor]:
        return [
            moment(batch.weights)
            for term, sides in zip(objective.root_gradients(batch, samples).terms, wanted, strict=True)
            for moment, rotated in zip((term.output_moment, term.input_moment), sides, strict=True)
            if rotated
        ]

    return objective.rows.sum(
        work, objective.footprint.row_bytes(samples or objective.rank), numbers, "factors", "factor-sums"
    )


@summed
def _squares(objective: Objective, numbers: Tensor, state: Tensors) -> list[Tensor]:
    samples, bases = objective.plan.fisher_samples, Bases.from_state(state, objective.network.layout)

    def work(batch: Batch) -> list[Tensor]:
        # The bases fit their own samples too well, so the eigenvalues need fresh ones.
        terms = objective.root_gradients(batch, samples, draw=1).terms
        return [term.rotated(*sides).squares(batch.weights) for term, sides in zip(terms, bases.sides, strict=True)]

    row_bytes = objective.footprint.row_bytes(samples or objective.rank)
    return objective.rows.sum(work, row_bytes, numbers, "eigenvalues", f"eigenvalue-sums:{digest(state)}")


def eigendecompose(objective: Objective, checkpoints: Checkpoints) -> tuple[Tensors, Tensor]:
    """Two passes: the bases, then the mean loss's curvature along each pair of their vectors."""
    layout = objective.network.layout
    names = [
        f"{side}/{number}"
        for number, layer in enumerate(layout.layers)
        for side, rotated in zip(("outputs", "inputs"), rotated_sides(layer), strict=True)
        if rotated
    ]

    state = checkpoints.get("bases") or {}
    if len(state) < len(names):
        factors, interval = _estimate(objective, _moments, objective.plan.factor_rows)[len(state) :], Interval()
        for name in names[len(state) :]:
            objective.rows.scheduler.pause("eigenvectors", len(state), len(names))
            state[name] = _eigenvectors(factors.pop(0))
            if not factors or interval.is_over():
                checkpoints.put("bases", state)
                interval = Interval()
    return state, layout.join(_estimate(objective, _squares, objective.plan.eigenvalue_rows, state))


def _estimate(objective: Objective, sum_over: Callable[..., list[Tensor]], count: int, *more: Tensors) -> list[Tensor]:
    """A sum over all rows, estimated from `count` of them."""
    rows = objective.rows
    numbers = rows.sample(count)
    sums = sum_over(objective, numbers, *more)
    if not all(part.isfinite().all() for part in sums):
        refuse_bad_gradient(objective, numbers)
    return [part.mul_(len(rows) / len(numbers)) for part in sums]


def _eigenvectors(factor: Tensor) -> Tensor:
    # The shift changes no eigenvector, and keeps a factor of low rank out of denormal numbers.
    factor = factor / factor.diagonal(dim1=1, dim2=2).amax(1).clamp_min(1e-30)[:, None, None]
    factor.diagonal(dim1=1, dim2=2).add_(torch.finfo(factor.dtype).eps)
    return torch.linalg.eigh(factor).eigenvectors.flip(2).contiguous()


class KroneckerInverse(Inverse):
    """In the rotated basis it is diag(reciprocals) − Dᵀ D, where the few rows of D are the `deflation`."""

    exact = False

    def __init__(self, layout: Layout, state: Tensors) -> None:
        self._layout, self._state = layout, state
        self.bases = Bases.from_state(state, layout)
        self.reciprocals = layout.matrices(state["reciprocals"])
        self.eigenvalues = layout.matrices(state["eigenvalues"])
        self.deflation, self.scale = state["deflation"], float(state["scale"])
        self._deflation_by_layer = [part.contiguous() for part in layout.matrices(self.deflation)]

    @classmethod
    def damped(cls, layout: Layout, bases: Tensors, eigenvalues: Tensor, added: Tensor) -> "KroneckerInverse":
        """1/(Λ + added) in the rotated basis. Within a layer, `added` differs only for the bias."""
        reciprocals = []
        sides = Bases.from_state(bases, layout).sides
        for values, extra, (_, basis) in zip(layout.matrices(eigenvalues), layout.matrices(added), sides, strict=True):
            sums = values + (extra[:, :1] if basis is None else extra[:, :1] @ basis.square())
            # With nothing added, a direction that the data never sees holds only rounding errors.
            seen = (sums > torch.finfo(sums.dtype).eps ** 1.5 * sums.max()) | (extra[:, :1].amin() > 0)
            reciprocals.append(torch.where(seen, 1 / sums, 0))
        plain = {"deflation": eigenvalues.new_zeros(0, layout.size), "scale": eigenvalues.new_ones(())}
        return cls(layout, {**bases, **plain, "eigenvalues": eigenvalues, "reciprocals": layout.join(reciprocals)})

    def deflated(self, whitened: Tensor) -> "KroneckerInverse":
        deflation = whitened * self._state["reciprocals"].sqrt()
        return KroneckerInverse(self._layout, self._state | {"deflation": deflation})

    def scaled(self, factor: float) -> "KroneckerInverse":
        powers = {"reciprocals": 1, "scale": 1, "deflation": 0.5}
        changed = {name: self._state[name] * factor**power for name, power in powers.items()}
        return KroneckerInverse(self._layout, self._state | changed)

    def rotate(self, gradients: Gradients) -> Gradients:
        return self.bases.rotate(gradients)

    def rotate_back(self, rotated: Tensor) -> Tensor:
        terms = self._wrapped(rotated).terms
        backs = ([None if basis is None else basis.mT for basis in sides] for sides in self.bases.sides)
        matrices = [term.rotated(*back).whole() for term, back in zip(terms, backs, strict=True)]
        return self._layout.join(matrices).reshape(rotated.shape)

    def _wrapped(self, vectors: Tensor) -> Gradients:
        return as_gradients(self._layout, vectors.reshape(-1, self._layout.size))

    def whiten(self, vectors: Tensor) -> Tensor:
        """Takes [q, parameters] to where the Kronecker approximation is the identity."""
        return self.rotate(self._wrapped(vectors)).flat()[:, 0] * self._state["reciprocals"].sqrt()

    def unwhiten(self, vectors: Tensor) -> Tensor:
        """The transpose of `whiten`."""
        return self.rotate_back(vectors * self._state["reciprocals"].sqrt())

    def solve_rotated(self, rotated: Gradients, layout: Layout) -> Tensor:
        flat = rotated.flat()
        solved = flat * self._state["reciprocals"]
        if len(self.deflation):
            solved.flatten(0, 1).addmm_(flat.flatten(0, 1) @ self.deflation.mT, self.deflation, alpha=-1)
        return solved

    def solve_rows(self, gradients: Gradients, layout: Layout) -> Tensor:
        return self.rotate_back(self.solve_rotated(self.rotate(gradients), layout))

    def solve(self, vectors: Tensor) -> Tensor:
        return self.solve_rows(self._wrapped(vectors), self._layout).reshape(vectors.shape)

    def deflated_parts(self, rotated: Gradients) -> Tensor:
        """D times each gradient: [b, c, rows of D]."""
        if not len(self.deflation):
            return self.deflation.new_zeros(*rotated.counts, 0)
        return rotated.dot(self._deflation_by_layer)

    def products_with_first(self, rotated: Gradients) -> Tensor:
        """For each row's gradients g, every gᶜ H⁻¹ g⁰: [b, c]."""
        pairs = zip(rotated.terms, self.reciprocals, strict=True)
        products = total([term.products_with_first(scale) for term, scale in pairs])
        parts = self.deflated_parts(rotated)
        return products - torch.linalg.vecdot(parts, parts[:, :1])

    def notes(self, plan: Plan, rows: int) -> list[str]:
        sampled = f"estimated from {plan.fisher_samples} seeded sample(s) for each row"
        notes = [f"the Fisher matrix is {sampled if plan.fisher_samples else 'exact'}"]
        if plan.eigenvalue_rows < rows:
            notes.append(f"the curvature is estimated on {plan.eigenvalue_rows} random rows")
        for layer in self._layout.layers:
            for side, size in (("output", layer.outputs), ("input", layer.inputs)):
                if size > WIDEST_SIDE:
                    notes.append(f"{layer.weight} is {size} wide, so its {side} factor is diagonal")
        if count := len(self.deflation):
            notes.append(f"{count} directions in which EK-FAC understates the curvature are corrected")
        if self.scale != 1:
            notes.append(f"EK-FAC's inverse is scaled by {self.scale:.3g} to match the true curvature")
        return notes

    def state(self) -> Tensors:
        return self._state
