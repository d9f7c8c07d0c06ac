"""Computes a model's regime, penalty, damping and inverse curvature, and saves and restores them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.curvature import defaults
from leaveout_server.curvature.centring import find_centres
from leaveout_server.curvature.coupling import Coupling
from leaveout_server.curvature.damping import damped_exact, damped_kronecker
from leaveout_server.curvature.dense import DenseInverse
from leaveout_server.curvature.ekfac import KroneckerInverse, describe
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.optimum import (
    NO_LOSS,
    ExactCurvature,
    could_have_optimum,
    descend,
    find_optimum,
    gauss_newton_curvature,
    in_row_space,
    is_stationary,
)
from leaveout_server.curvature.penalty import Guess, guess_penalties
from leaveout_server.curvature.row_space import RowSpaceInverse
from leaveout_server.curvature.survey import Survey, take_survey
from leaveout_server.model.losses import Softened
from leaveout_server.model.sums import Linearised
from leaveout_server.passes.checkpoints import Checkpoints, Tensors, checkpointed, digest
from leaveout_server.solvers.conjugate_gradients import Solution, conjugate_gradients

# What "auto" will spend on exact curvature, in multiplications. A linear model is worth more: it has
# an optimum to find, and with it answers that match real refits.
_EXACT_BUDGET = 1e11
_LINEAR_EXACT_BUDGET = 5e12
_EXACT_BYTES = 2**30
_LINEAR_EXACT_BYTES = 6 * 2**30
_MOST_SURVEYED_PRODUCTS = 5e10


@dataclass(frozen=True)
class Settings:
    exact: bool
    l2: Mapping[str, float] | None
    damping: float | None
    solved: bool = False  # a solver was heading for the minimum on these rows
    guessed_batch: bool = False  # `l2` rests on the guess that a summed loss took all rows at once


@dataclass(frozen=True)
class Fit:
    """`objective` is centred where changes are taken: at the minimum, or else at the given weights."""

    objective: Objective
    inverse: Inverse
    l2: Mapping[str, float]
    damping: float
    distance: float | None  # from the given weights to the minimum, if there is one
    settled: bool = True  # the weights are stationary, even if no exact curvature has confirmed a minimum
    stopped_early: bool = False  # the minimum is far from the given weights

    @property
    def at_optimum(self) -> bool:
        return self.distance is not None

    @property
    def temperature(self) -> float:
        return self.objective.loss.temperature

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.state())

    def refine(self, gradients: Tensor, most_steps: int, removed: Tensor | None = None) -> Solution:
        """Solves with the true curvature, which `inverse` inverts or approximates, less each line of `removed`."""
        objective = self.objective

        def multiply(directions: Tensor, which: Tensor) -> Tensor:
            if self.at_optimum:
                product = objective.hessian_product(directions)
            else:
                product = objective.gauss_newton_product(directions, None if removed is None else removed[which.cpu()])
            return product + (objective.l2 + self.damping) * directions

        return conjugate_gradients(multiply, self.inverse.solve, gradients, most_steps)

    def notes(self) -> list[str]:
        notes = [] if self.objective.rows.uniform else ["the graph cannot be vectorised, so it runs row by row"]
        if isinstance(self.inverse, RowSpaceInverse):
            notes.append("the curvature is held in row space, as there are fewer rows than parameters")
        if self.inverse.singular:
            notes.append("the rows leave some directions free; answers that depend on one are undefined")
        if isinstance(self.inverse, KroneckerInverse):
            notes += describe(self.objective)
            if count := len(self.inverse.deflation):
                notes.append(f"{count} directions in which EK-FAC understates the curvature are corrected")
            if self.inverse.scale != 1:
                notes.append(f"EK-FAC's inverse is scaled by {self.inverse.scale:.3g} to match the true curvature")
        if not self.at_optimum and not any(self.l2.values()):
            notes.append("l2 is 0; if the model was trained with weight decay, pass it as l2")
        return notes

    def state(self) -> Tensors:
        numbers = {"damping": self.damping, "temperature": self.temperature, "settled": self.settled}
        numbers |= {"stopped_early": self.stopped_early}
        numbers |= {f"l2/{name}": value for name, value in self.l2.items()}
        state = {f"inverse/{name}": tensor for name, tensor in self.inverse.state().items()}
        if isinstance(loss := self.objective.loss, Linearised):
            state |= {f"loss/{name}": getattr(loss, name) for name in ("at", "multipliers", "offset")}
        if self.objective.coupling:
            state |= {f"coupling/{name}": x for name, x in vars(self.objective.coupling).items()}
        if self.distance is not None:
            numbers["distance"], state["theta"] = self.distance, self.objective.theta
            state |= {f"centres/{name}": x for name, x in self.objective.network.layout.centres.items()}
        return state | {name: torch.tensor(x, dtype=torch.float64, device="cpu") for name, x in numbers.items()}


def exact_bytes(objective: Objective) -> int:
    """The most memory that building exact curvature takes."""
    roots, size = len(objective.rows) * objective.rank, len(objective.theta)
    return 8 * (roots * size + 3 * roots**2 if in_row_space(roots, size) else 5 * size**2)


def exact_products(objective: Objective) -> int:
    """Roughly, the multiplications that it takes."""
    rows, size = len(objective.rows), len(objective.theta)
    roots, footprint = rows * objective.rank, objective.network.footprint(objective.rows.first)
    if in_row_space(roots, size):
        return roots**2 * (size + roots) + roots * footprint.products
    return size**3 + (rows * size**2 if all(footprint.single) else roots * (size**2 + footprint.products))


def exact_is_affordable(objective: Objective, budget: int) -> bool:
    """`objective` is in float32, so it would take twice the memory."""
    cost = exact_products(objective)
    if exact_bytes(objective) + 2 * (objective.network.bytes + objective.row_bytes()) > budget:
        return False
    if objective.network.is_linear:
        return cost <= _LINEAR_EXACT_BUDGET and exact_bytes(objective) <= _LINEAR_EXACT_BYTES
    return cost <= _EXACT_BUDGET and exact_bytes(objective) <= _EXACT_BYTES


def load_or_fit(objective: Objective, settings: Settings, checkpoints: Checkpoints) -> Fit:
    """`objective` is at the given weights, without its penalty."""
    state = checkpointed(
        checkpoints,
        f"{'exact' if settings.exact else 'ekfac'}:curvature",
        lambda: _fit(objective, settings, checkpoints).state(),
    )
    checkpoints.drop("bases")
    return restored(objective, settings.exact, state)


def restored(objective: Objective, exact: bool, state: Tensors) -> Fit:
    def section(prefix: str) -> Tensors:
        return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}

    parts = section("inverse/")
    inverse: Inverse
    if exact:
        inverse = RowSpaceInverse(**parts) if "roots" in parts else DenseInverse(**parts)
    else:
        inverse = KroneckerInverse(objective.network.layout, parts)
    l2 = {name: float(value) for name, value in section("l2/").items()}
    objective = _penalised(objective, l2)
    if objective.sums:
        coupling, own = section("coupling/"), section("loss/")
        objective = replace(
            objective,
            loss=Linearised(objective.sums, objective.loss, **own) if own else objective.loss,
            sums=objective.sums if coupling else None,
            coupling=Coupling(**coupling) if coupling else None,
        )
    if "theta" in state:
        objective = replace(objective, network=objective.network.centred(section("centres/")))
        early = bool(state["stopped_early"])
        return Fit(objective.at(state["theta"]), inverse, l2, 0.0, float(state["distance"]), stopped_early=early)
    objective = softened(objective, float(state["temperature"]))
    return Fit(objective, inverse, l2, float(state["damping"]), None, bool(state["settled"]))


def _penalised(objective: Objective, l2: Mapping[str, float]) -> Objective:
    return replace(objective, l2=objective.network.layout.spread(l2, objective.theta))


def softened(objective: Objective, temperature: float) -> Objective:
    return objective if temperature == 1 else replace(objective, loss=Softened(objective.loss, temperature))


def _fit(objective: Objective, settings: Settings, checkpoints: Checkpoints) -> Fit:
    objective = objective.linearised(coupled=settings.solved or (settings.exact and settings.damping is None))
    survey = take_survey(objective, slopes=settings.exact or objective.pass_products <= _MOST_SURVEYED_PRODUCTS)
    guesses = guess_penalties(objective.network, survey) if settings.l2 is None else [Guess(dict(settings.l2), True)]
    space = functools.cache(lambda: gauss_newton_curvature(objective))
    if settings.exact and settings.damping is None:
        for guess in guesses:
            if fit := _at_optimum(objective, survey, space, guess.l2, settings.solved):
                return fit
        if settings.guessed_batch and objective.network.is_linear:
            raise InvalidArgument(
                "the loss is summed over a batch, so what `l2` does depends on the batch's size, and the weights do "
                "not fit one batch of all rows; pass the size that training used as `batch_size`"
            )

    l2 = next(guess.l2 for guess in guesses if guess.convincing)
    # Away from a minimum the sums would act on a gradient that training left over, so they are held.
    proximal = _penalised(objective if settings.solved else replace(objective, sums=None, coupling=None), l2)
    settled = defaults.is_settled(proximal, survey)
    if settings.damping is None and (temperature := defaults.default_temperature(proximal, survey)) != 1:
        proximal = softened(proximal, temperature)
        space = functools.cache(lambda: gauss_newton_curvature(proximal))
    if settings.exact:
        inverse, damping = damped_exact(proximal, survey, space(), settings.damping)
    else:
        inverse, damping = damped_kronecker(proximal, survey, checkpoints, settings.damping)
    return Fit(proximal, inverse, l2, damping, None, settled)


def _at_optimum(
    objective: Objective, survey: Survey, space: Callable[[], ExactCurvature], l2: Mapping[str, float], solved: bool
) -> Fit | None:
    objective = _penalised(objective, l2)
    if not could_have_optimum(objective):
        return None
    if centres := find_centres(objective, l2):
        objective = replace(objective, network=objective.network.centred(centres)).linearised()
        survey = take_survey(objective, slopes=True)
    curvature = gauss_newton_curvature(objective) if centres else space()
    objective.rows.scheduler.pause("looking for the optimum")
    if optimum := find_optimum(objective, survey, curvature):
        return Fit(optimum.objective, optimum.inverse, l2, 0.0, optimum.distance)
    if not solved:
        return None
    optimum, least_loss = descend(objective, survey, curvature)
    if optimum:
        return Fit(optimum.objective, optimum.inverse, l2, 0.0, optimum.distance, stopped_early=True)
    # A few rows that one column separates, as a rare category may, leave the other rows' answers as they are.
    if abs(least_loss) >= NO_LOSS and is_stationary(objective, survey, curvature):
        return None
    raise InvalidArgument(
        "the estimator's objective has no minimum, as when classes are separable and there is no penalty, so a refit "
        "would depend on where its solver stops; fit it with a penalty, or pass `damping` to ask about small changes "
        "near its weights"
    )
