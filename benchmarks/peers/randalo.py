"""RandALO's estimate of the mean loss after Newton steps, from 100 random probes."""

from randalo import RandALO
from torch import Tensor

from cases.case import Case
from timing import Figure, fastest


def speed(warm_up: Case, case: Case, damping: float, jobs: list[str]) -> tuple[dict[str, Figure], None]:
    x, y = (each.numpy() for each in case.train)
    case.estimator.penalty = "l2"  # it reads a setting that scikit-learn has retired

    def risk(targets: Tensor, outputs: Tensor) -> float:
        targets = targets if case.loss == "mse" else targets.clamp_min(0)
        return float(case.losses(outputs[:, None].clamp(-1e3, 1e3), targets).mean())  # few rows give infinities

    figure = fastest(lambda: RandALO.from_sklearn(case.estimator, x, y).evaluate(risk))
    return {"leave_one_out" if case.loss == "mse" else "newton": figure}, None
