"""dattri: the dense Hessian for a linear model, and else EK-FAC."""

import torch
from dattri.algorithm.influence_function import IFAttributorEKFAC, IFAttributorExplicit
from dattri.task import AttributionTask
from torch import Tensor

from cases.case import Rows
from peers.base import Scorer


class Dattri(Scorer):
    def fit(self) -> None:
        case = self.case

        def loss(parameters: dict, batch: Rows) -> Tensor:
            return case.losses(torch.func.functional_call(case.module, parameters, batch[0]), batch[1]).mean()

        task = AttributionTask(loss, case.module, case.module.state_dict())
        if case.estimator:
            self._method = IFAttributorExplicit(task, regularization=self.damping)
        else:
            self._method = IFAttributorEKFAC(task, damping=self.damping)
        self._method.cache(self.loader(case.train))

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        return self._method.attribute(self.loader(rows or self.case.train), self.loader(queries)).T


speed = Dattri.speed
