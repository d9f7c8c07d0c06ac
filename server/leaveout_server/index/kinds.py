"""Every kind of index, by the name that a plan gives it."""

from leaveout_server.index.base import Index
from leaveout_server.index.factored import FactoredIndex
from leaveout_server.index.sketch import SketchIndex
from leaveout_server.index.whole import WholeIndex

INDEXES: dict[str, type[Index]] = {index.kind: index for index in (WholeIndex, FactoredIndex, SketchIndex)}
