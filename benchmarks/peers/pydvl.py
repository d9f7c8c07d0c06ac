"""pyDVL: the dense Hessian for a linear model, and else EK-FAC."""

import torch
from pydvl.influence.torch import DirectInfluence, EkfacInfluence
from torch import Tensor

from cases.case import Rows
from peers.base import Scorer

_MOST_KEPT_BYTES = 3e9


class PyDVL(Scorer):
    def fit(self) -> None:
        case, train, self._kept = self.case, self.loader(self.case.train), None
        if case.estimator:
            self._method = DirectInfluence(case.module, lambda *both: case.losses(*both).mean(), self.damping)
        else:
            self._method = EkfacInfluence(case.module, update_diagonal=True, hessian_regularization=self.damping)
        self._method.fit(train)
        if 4 * case.parameters * len(case.train[0]) <= _MOST_KEPT_BYTES:
            self._kept = torch.cat([self._method.influence_factors(*batch) for batch in train])

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        if self._kept is not None and not rows:
            return self._method.influences_from_factors(self._kept, *queries).T
        factors, batches = self._method.influence_factors(*queries), self.loader(rows or self.case.train)
        return torch.cat([self._method.influences_from_factors(factors, *batch) for batch in batches], 1)


speed = PyDVL.speed
