"""Computes a model's regime, penalty, damping and inverse curvature, and saves and restores them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from leaveout.errors import InvalidArgument
from leaveout_server.curvature.conjugate_gradients import Solution, conjugate_gradients
from leaveout_server.curvature.damping import default_damping
from leaveout_server.curvature.dense import DenseInverse
from leaveout_server.curvature.ekfac import KroneckerInverse, describe, eigendecompose
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.optimum import find_optimum, gauss_newton_space, in_row_space
from leaveout_server.curvature.penalty import Guess, guess_penalties
from leaveout_server.curvature.row_space import RowSpaceInverse
from leaveout_server.curvature.survey import survey
from leaveout_server.graph.rows import Shelf, Tensors, digest, shelved

# What "auto" will spend on exact curvature, in multiplications. A linear model is worth more: it has
# an optimum to find, and with it answers that match real refits.
_EXACT_BUDGET = 1e11
_LINEAR_EXACT_BUDGET = 5e12
_EXACT_BYTES = 2**30
_LINEAR_EXACT_BYTES = 6 * 2**30


@dataclass(frozen=True)
class Settings:
    exact: bool
    l2: Mapping[str, float] | None
    damping: float | None


@dataclass(frozen=True)
class Fit:
    """`objective` is centred where changes are taken: at the minimum, or else at the given weights."""

    objective: Objective
    inverse: Inverse
    l2: Mapping[str, float]
    damping: float
    distance: float | None  # from the given weights to the minimum, if there is one

    @property
    def at_optimum(self) -> bool:
        return self.distance is not None

    @cached_property
    def digest(self) -> str:
        return digest(self.state())

    def multiply(self, directions: Tensor) -> Tensor:
        """The true curvature, which `inverse` inverts or approximates, times [q, parameters]."""
        objective = self.objective
        product = objective.hessian_product if self.at_optimum else objective.gauss_newton_product
        return product(directions) + (objective.l2 + self.damping) * directions

    def refine(self, gradients: Tensor, most_steps: int) -> Solution:
        return conjugate_gradients(self.multiply, self.inverse.solve, gradients, most_steps)

    def notes(self) -> list[str]:
        notes = [] if self.objective.rows.uniform else ["the graph cannot be vectorised, so it runs row by row"]
        if isinstance(self.inverse, RowSpaceInverse):
            notes.append("the curvature is held in row space, as there are fewer rows than parameters")
        if self.inverse.singular:
            notes.append("the rows leave some directions free; answers that depend on one are undefined")
        if isinstance(self.inverse, KroneckerInverse):
            notes += describe(self.objective)
        return notes

    def state(self) -> Tensors:
        numbers = {"damping": self.damping, **{f"l2/{name}": value for name, value in self.l2.items()}}
        state = {f"inverse/{name}": tensor for name, tensor in self.inverse.state().items()}
        if self.distance is not None:
            numbers["distance"], state["theta"] = self.distance, self.objective.theta
        return state | {name: torch.tensor(x, dtype=torch.float64, device="cpu") for name, x in numbers.items()}


def exact_bytes(objective: Objective) -> int:
    """The most memory that building exact curvature takes."""
    roots, size = len(objective.rows) * objective.rank, len(objective.theta)
    return 8 * (roots * size + 3 * roots**2 if in_row_space(roots, size) else 5 * size**2)


def exact_is_affordable(objective: Objective) -> bool:
    rows, size = len(objective.rows), len(objective.theta)
    roots, footprint = rows * objective.rank, objective.network.footprint(objective.rows.first)
    if in_row_space(roots, size):
        cost = roots**2 * (size + roots) + roots * footprint.products
    else:
        cost = size**3 + (rows * size**2 if all(footprint.single) else roots * (size**2 + footprint.products))
    if objective.network.is_linear:
        return cost <= _LINEAR_EXACT_BUDGET and exact_bytes(objective) <= _LINEAR_EXACT_BYTES
    return cost <= _EXACT_BUDGET and exact_bytes(objective) <= _EXACT_BYTES


def load_or_fit(objective: Objective, settings: Settings, shelf: Shelf) -> Fit:
    """`objective` is at the given weights, without its penalty."""
    state = shelved(shelf, "curvature", lambda: _fit(objective, settings, shelf).state())
    shelf.drop("bases")

    def section(prefix: str) -> Tensors:
        return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}

    parts = section("inverse/")
    inverse: Inverse
    if settings.exact:
        inverse = RowSpaceInverse(**parts) if "roots" in parts else DenseInverse(**parts)
    else:
        inverse = KroneckerInverse(objective.network.layout, parts)
    l2 = {name: float(value) for name, value in section("l2/").items()}
    objective = _penalised(objective, l2)
    if "theta" in state:
        return Fit(objective.at(state["theta"]), inverse, l2, 0.0, float(state["distance"]))
    return Fit(objective, inverse, l2, float(state["damping"]), None)


def _penalised(objective: Objective, l2: Mapping[str, float]) -> Objective:
    return replace(objective, l2=objective.network.layout.spread(l2, objective.theta))


def _fit(objective: Objective, settings: Settings, shelf: Shelf) -> Fit:
    found = survey(objective)
    guesses = guess_penalties(objective.network, found) if settings.l2 is None else [Guess(dict(settings.l2), True)]
    if settings.exact:
        space = gauss_newton_space(objective)
        for guess in guesses if settings.damping is None else []:
            penalised = _penalised(objective, guess.l2)
            objective.rows.pacer.pause("looking for the optimum")
            if optimum := find_optimum(penalised, found, space):
                return Fit(penalised.at(optimum.theta), optimum.inverse, guess.l2, 0.0, optimum.distance)
        diagonal = space.diagonal()
    else:
        bases, diagonal = eigendecompose(objective, shelf)

    l2 = next(guess.l2 for guess in guesses if guess.convincing)
    objective = _penalised(objective, l2)
    damping = default_damping(objective, found, diagonal) if settings.damping is None else settings.damping
    added = objective.l2 + damping
    layout = objective.network.layout
    inverse = space.inverse(added) if settings.exact else KroneckerInverse.damped(layout, bases, diagonal, added)
    if inverse is None:
        raise InvalidArgument(f"the curvature cannot be inverted with damping={damping:g}; raise it, or leave it unset")
    return Fit(objective, inverse, l2, damping, None)
