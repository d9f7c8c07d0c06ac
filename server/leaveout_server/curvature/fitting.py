"""Finds a model's regime, penalty, damping and inverse curvature."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from leaveout.wire.errors import InvalidArgument
from leaveout_server.curvature import defaults
from leaveout_server.curvature.centring import find_centres
from leaveout_server.curvature.damping import damped_exact, damped_kronecker
from leaveout_server.curvature.fit import Fit, penalised, restored, softened
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.optimum import (
    NO_LOSS,
    ExactCurvature,
    could_have_optimum,
    descend,
    find_optimum,
    gauss_newton_curvature,
    is_stationary,
)
from leaveout_server.curvature.penalty import Guess, guess_penalties
from leaveout_server.curvature.survey import Survey, take_survey
from leaveout_server.passes.checkpoints import Checkpoints, checkpointed


@dataclass(frozen=True)
class Settings:
    l2: Mapping[str, float] | None
    damping: float | None
    solved: bool = False  # a solver was heading for the minimum on these rows
    guessed_batch: bool = False  # `l2` rests on the guess that a summed loss took all rows at once


def load_or_fit(objective: Objective, settings: Settings, checkpoints: Checkpoints) -> Fit:
    """The cached Fit, or a new one. `objective` is at the given weights, without its penalty."""
    state = checkpointed(
        checkpoints,
        f"{'exact' if objective.exact else 'ekfac'}:curvature",
        lambda: _fit(objective, settings, checkpoints).state(),
    )
    checkpoints.drop("bases")
    return restored(objective, state)


def _fit(objective: Objective, settings: Settings, checkpoints: Checkpoints) -> Fit:
    objective = objective.linearised(coupled=settings.solved or (objective.exact and settings.damping is None))
    survey = take_survey(objective, slopes=objective.plan.survey_gradient)
    guesses = guess_penalties(objective.network, survey) if settings.l2 is None else [Guess(dict(settings.l2), True)]
    space = functools.cache(lambda: gauss_newton_curvature(objective))
    if objective.exact and settings.damping is None:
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
    proximal = penalised(objective if settings.solved else replace(objective, sums=None, coupling=None), l2)
    settled = defaults.is_settled(proximal, survey)
    if settings.damping is None and (temperature := defaults.default_temperature(proximal, survey)) != 1:
        proximal = softened(proximal, temperature)
        space = functools.cache(lambda: gauss_newton_curvature(proximal))
    if objective.exact:
        inverse, damping = damped_exact(proximal, survey, space(), settings.damping)
    else:
        inverse, damping = damped_kronecker(proximal, survey, checkpoints, settings.damping)
    return Fit(proximal, inverse, l2, damping, None, settled)


def _at_optimum(
    objective: Objective, survey: Survey, space: Callable[[], ExactCurvature], l2: Mapping[str, float], solved: bool
) -> Fit | None:
    objective = penalised(objective, l2)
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
