"""The device, and how much of its memory the server may use."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from leaveout.wire.errors import InvalidArgument
from leaveout_server.distributed.world import place_on_node
from leaveout_server.plan.budgets import batch_bytes
from leaveout_server.runtime import cgroups

_DRIVER_FILE = Path("/dev/nvidiactl")

log = logging.getLogger(__name__)


def host_bytes() -> int:
    return int(min(psutil.virtual_memory().total, cgroups.memory_limit()))


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.3g} GiB"


@dataclass(frozen=True)
class Device:
    torch: torch.device
    budget: int  # for loaded models and the work on them

    def working_bytes(self, model_bytes: int = 0) -> int:
        return batch_bytes(self.torch.type, self.budget, model_bytes)

    @property
    def index_bytes(self) -> int:
        return self.budget // 2

    @property
    def overflow_bytes(self) -> int:
        """Host memory for what an index cannot keep on a GPU."""
        return host_bytes() // 4 // place_on_node()[1] if self.torch.type == "cuda" else 0


def choose_device(name: str, budget: int | None) -> Device:
    """The ranks of one node take a GPU each, or share its memory."""
    place, neighbours = place_on_node()
    cpu = Device(torch.device("cpu"), budget or host_bytes() // 2 // neighbours)
    if name == "cpu":
        return cpu
    kind, _, number = name.partition(":")
    if name != "auto" and (kind != "cuda" or (number and not number.isdecimal())):
        raise InvalidArgument(f"{name!r} is not a device; use auto, cpu, cuda or cuda:N")
    index = int(number or place)
    if (fault := _cuda_fault(index)) is None:
        return Device(
            torch.device("cuda", index), budget or torch.cuda.get_device_properties(index).total_memory * 4 // 5
        )
    # Ranks cannot add up their results unless all have the same kind of device.
    if name != "auto" or (neighbours > 1 and torch.cuda.is_available()):
        raise InvalidArgument(f"there is no cuda:{index} to use, so mend this or choose the device cpu: {fault}")
    has_gpu = _DRIVER_FILE.exists() or torch.cuda.device_count()
    log.log(logging.WARNING if has_gpu else logging.INFO, f"computing on the CPU: {fault}")
    return cpu


def _cuda_fault(index: int) -> str | None:
    """Why that GPU cannot run a kernel. `is_available` hides a driver's error, and passes a GPU that is too old."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
        if index >= torch.cuda.device_count():
            return f"torch sees {torch.cuda.device_count()} GPUs"
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        return f"{cause}; this torch needs a GPU and a driver for CUDA {torch.version.cuda}"
    return None
