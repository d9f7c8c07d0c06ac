"""Everything that answering questions about one model version needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from leaveout_server.curvature.fit import Fit
from leaveout_server.index.base import Index
from leaveout_server.model.losses import Link
from leaveout_server.model.measures import Measure
from leaveout_server.model.network import Network
from leaveout_server.model.tasks import Task


@dataclass(frozen=True)
class Engine:
    given: Network  # at the weights as registered
    fit: Fit
    index: Index
    measures: Mapping[str, Measure]
    task: Task
    link: Link
    class_weights: Sequence[float]  # the row weight of a new row of each class, if classes are weighted
    remembered: dict[str, Tensor] = field(default_factory=dict)  # small results that every caller shares

    @property
    def bytes(self) -> int:
        held = [*self.fit.state().values(), self.fit.objective.l2]
        return self.given.bytes + self.index.device_bytes + sum(tensor.nbytes for tensor in held)
