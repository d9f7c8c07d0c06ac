"""Holds a run of a graph within a memory budget, by sizing each kernel's result before the kernel runs.

Sizes follow from the inputs' shapes, so a shape that has run once needs no guard again.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from leaveout_server.backends.graph import limits
from leaveout_server.backends.graph.sizes import extent, formula, tensors_in
from leaveout_server.passes.errors import OverBudget

T = TypeVar("T")
_UNLIMITED = 2**60


class Guard:
    """Remembers, for one graph, how many rows of each shape are known to fit."""

    def __init__(self, budget: int, dtype: torch.dtype, device: torch.device) -> None:
        self._budget = _UNLIMITED if device.type == "meta" else max(budget, limits.LEAST_BUDGET)
        self._itemsize = dtype.itemsize
        self._rows_that_fit: dict[Hashable, int] = {}

    def run(self, work: Callable[[], T], inputs: Sequence[Tensor], rows: int) -> T:
        """Calls `work`, which runs the graph on `inputs`. Their first axis counts the rows."""
        shapes = tuple((x.shape[1:], x.dtype) for x in inputs)
        if rows <= self._rows_that_fit.get(shapes, 0):
            return work()
        with _Meter(self._budget, self._itemsize, rows) as meter:
            result = work()
        if not meter.read_data:
            self._rows_that_fit[shapes] = max(self._rows_that_fit.get(shapes, 0), rows * meter.times_that_fit())
        return result


class _Meter(TorchDispatchMode):
    """Sees kernels, below vmap and composite operators, and so also the tensors that those form inside."""

    def __init__(self, budget: int, itemsize: int, rows: int) -> None:
        super().__init__()
        self._budget, self._itemsize, self._rows = budget, itemsize, rows
        self._held: list[tuple[StorageWeakRef, int]] = []
        self._held_bytes = self._all_bytes = self._calls = 0
        self._largest_bytes = 0.0
        self.read_data = False  # if so, another row of the same shape may take more

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler

    # The base class also sets flags for the whole process, where a client may be exporting a model.
    def __enter__(self) -> "_Meter":
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    def times_that_fit(self) -> int:
        """How many such runs fit in the budget. All tensors count as kept, as they may be for a backward pass."""
        return int(self._budget // max(1, self._all_bytes, limits.TENSORS_IN_BUDGET * self._largest_bytes))

    def __torch_dispatch__(self, kernel: OpOverload, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        self._calls += 1
        limits.check_at_most(self._calls, limits.MOST_KERNEL_CALLS, "kernel calls in one run")
        self.read_data = self.read_data or _reads_data(kernel, arguments)
        size = formula(kernel)(*arguments, **keywords) * self._itemsize
        self._admit(size)
        self._make_room(size)
        result = kernel(*arguments, **keywords)
        for x in tensors_in([result]):
            limits.check_at_most(x.ndim, limits.MOST_AXES, "axes in one tensor")
            if size:
                self._hold(x)
            elif arguments and isinstance(arguments[0], Tensor) and extent(x.shape) > extent(arguments[0].shape):
                self._admit(extent(x.shape) * self._itemsize)  # an expanded view is free, but no use of it is
        return result

    def _admit(self, size: float) -> None:
        self._largest_bytes = max(self._largest_bytes, size)
        if not size <= (most := self._budget // limits.TENSORS_IN_BUDGET):
            raise self._refusal("a tensor of", size, most)

    def _make_room(self, size: float) -> None:
        if self._held_bytes + size > self._budget:
            self._held = [(storage, taken) for storage, taken in self._held if not storage.expired()]
            self._held_bytes = sum({storage.cdata: taken for storage, taken in self._held}.values())
            if self._held_bytes + size > self._budget:
                raise self._refusal("tensors that together take", self._held_bytes + size, self._budget)

    def _hold(self, x: Tensor) -> None:
        storage = x.untyped_storage()
        self._held.append((StorageWeakRef(storage), taken := storage.nbytes()))
        self._held_bytes += taken
        self._all_bytes += taken

    def _refusal(self, what: str, size: float, most: int) -> Exception:
        needs = f"the graph needs {what} {size / 2**30:,.2f} GiB, where the limit is {most / 2**30:,.2f} GiB"
        if self._rows > 1:
            return torch.OutOfMemoryError(needs)  # a pass over rows then halves its batch
        return OverBudget(f"for one row {needs}; shorten the row, or raise the server's --memory")


def _reads_data(kernel: OpOverload, arguments: Sequence[Any]) -> bool:
    if kernel is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments[1]))
    return torch.Tag.dynamic_output_shape in kernel.tags or kernel is torch.ops.aten._local_scalar_dense.default
