"""An index for rows that also act through sums over all rows, as by their share of a class."""

from torch import Tensor

from leaveout_server.curvature.fit import Fit
from leaveout_server.index.base import Index
from leaveout_server.model.gradients import Gradients


class CoupledIndex(Index):
    """Adds to each score of `own` the product of H⁻¹∇F with what the row does through the sums."""

    def __init__(self, own: Index, fit: Fit) -> None:
        coupling = fit.objective.coupling
        assert coupling is not None
        self.runs_model, self.tables, self._own, self._features = own.runs_model, own.tables, own, coupling.features
        self._steps = fit.objective.network.layout.matrices(fit.inverse.solve(coupling.pulls))

    @property
    def bytes(self) -> int:
        return self._own.bytes

    @property
    def device_bytes(self) -> int:
        return self._own.device_bytes

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        features = self._features if candidates is None else self._features[candidates.to(self._features.device)]
        return self._own.scores(queries, candidates).addmm(queries.dot(self._steps)[:, 0], features.mT)
