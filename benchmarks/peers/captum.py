"""Captum: the dense Hessian for a linear model, and else Arnoldi's."""

from captum.influence._core.arnoldi_influence_function import ArnoldiInfluenceFunction
from captum.influence._core.influence_function import NaiveInfluenceFunction
from torch import Tensor

from cases.case import Rows
from peers.base import Scorer


class Captum(Scorer):
    def fit(self) -> None:
        case = self.case

        def loss(outputs: Tensor, targets: Tensor) -> Tensor:
            return case.losses(outputs, targets).sum()

        loss.reduction, train = "sum", self.loader(case.train)
        self._method = (NaiveInfluenceFunction if case.estimator else ArnoldiInfluenceFunction)(
            *(case.module, train, "", lambda *_: 1.0, list(case.layers), loss),
            sample_wise_grads_per_batch=True,
            hessian_reg=self.damping * len(case.train[0]),
            **({"projection_dim": case.parameters} if case.estimator else {"projection_dim": 50, "arnoldi_dim": 60}),
        )
        self._kept = self._method.compute_intermediate_quantities(train)

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        embed = self._method.compute_intermediate_quantities
        return embed(queries) @ (embed(rows) if rows else self._kept).T


speed = Captum.speed
