"""A model's regime, penalty, damping and inverse curvature, and their saved form."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from leaveout_server.curvature.coupling import Coupling
from leaveout_server.curvature.dense import DenseInverse
from leaveout_server.curvature.ekfac import KroneckerInverse
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.products import gauss_newton_product, hessian_product
from leaveout_server.curvature.row_space import RowSpaceInverse
from leaveout_server.model.losses import Softened
from leaveout_server.model.sums import Linearised
from leaveout_server.passes.checkpoints import Tensors, digest
from leaveout_server.solvers.conjugate_gradients import Solution, conjugate_gradients


@dataclass(frozen=True)
class Fit:
    """H⁻¹ and its settings. `objective` is where changes are taken: at the minimum, or else at the given weights."""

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
                product = hessian_product(objective, directions)
            else:
                product = gauss_newton_product(objective, directions, None if removed is None else removed[which.cpu()])
            return product + (objective.l2 + self.damping) * directions

        return conjugate_gradients(multiply, self.inverse.solve, gradients, most_steps)

    def notes(self) -> list[str]:
        notes = [] if self.objective.rows.uniform else ["the model cannot be vectorised, so it runs row by row"]
        notes += self.inverse.notes(self.objective.plan, len(self.objective.rows))
        if self.inverse.singular:
            notes.append("the rows leave some directions free; answers that depend on one are undefined")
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


def restored(objective: Objective, state: Tensors) -> Fit:
    def section(prefix: str) -> Tensors:
        return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}

    objective.rows.surveyed = True  # by the build that saved this state
    parts = section("inverse/")
    inverse: Inverse
    if objective.exact:
        inverse = RowSpaceInverse(**parts) if "roots" in parts else DenseInverse(**parts)
    else:
        inverse = KroneckerInverse(objective.network.layout, parts)
    l2 = {name: float(value) for name, value in section("l2/").items()}
    objective = penalised(objective, l2)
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


def penalised(objective: Objective, l2: Mapping[str, float]) -> Objective:
    return replace(objective, l2=objective.network.layout.spread(l2, objective.theta))


def softened(objective: Objective, temperature: float) -> Objective:
    return objective if temperature == 1 else replace(objective, loss=Softened(objective.loss, temperature))
