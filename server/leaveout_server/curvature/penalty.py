"""Infers the L2 penalty that a model was trained with from where its weights stopped."""

from dataclasses import dataclass

from leaveout_server.curvature.survey import Survey
from leaveout_server.model.network import Network

# The share of the gradient that a penalty may leave unexplained.
_WORTH_TRYING = 0.25
_CONVINCING = 0.05


@dataclass(frozen=True)
class Guess:
    l2: dict[str, float]
    convincing: bool  # good enough to use even if no optimum confirms it


def guess_penalties(network: Network, survey: Survey) -> list[Guess]:
    """The penalties that could make the weights stationary, best first, and ending with none at all."""
    gradient, found = survey.gradient, []
    shapes = network.layout.shapes
    if gradient is not None and survey.noise is not None and gradient.norm() > 1e-5 * survey.noise.norm():
        choices = (
            network.used,
            [name for name in network.used if "bias" not in name.rpartition(".")[2]],
            [name for name in network.used if len(shapes[name]) > 1],
        )
        for names in dict.fromkeys(map(tuple, choices)):
            weights = network.theta * network.layout.spread(dict.fromkeys(names, 1.0), network.theta)
            l2 = float(-(gradient @ weights) / (weights @ weights))
            unexplained = float((gradient + l2 * weights).norm() / gradient.norm())
            if l2 > 0 and unexplained <= _WORTH_TRYING:
                found.append((unexplained, dict.fromkeys(names, l2)))
    found.sort(key=lambda pair: pair[0])
    return [*(Guess(l2, unexplained <= _CONVINCING) for unexplained, l2 in found[:1]), Guess({}, True)]
