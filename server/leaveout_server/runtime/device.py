"""The device, and how much of its memory the server may use."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from leaveout.errors import InvalidArgument
from leaveout_server.runtime.ranks.world import place_on_node

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_bytes() -> int:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.3g} GiB"


@dataclass(frozen=True)
class Device:
    torch: torch.device
    budget: int  # for loaded models and the work on them

    def working_bytes(self, model_bytes: int = 0) -> int:
        """For one batch. On a CPU a large one falls out of the caches, which pays only if the weights do too."""
        return min(self.budget // 8, max(3 * model_bytes, 2**32 if self.torch.type == "cuda" else 2**28))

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
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    name = f"cuda:{place}" if name == "cuda" and place else name
    kind, _, number = name.partition(":")
    if name == "cpu":
        return Device(torch.device("cpu"), budget or host_bytes() // 2 // neighbours)
    if kind != "cuda" or (number and not number.isdigit()):
        raise InvalidArgument(f"{name!r} is not a device; use auto, cpu, cuda or cuda:N")
    if int(number or 0) >= torch.cuda.device_count():
        raise InvalidArgument(f"there is no {name}: torch sees {torch.cuda.device_count()} GPUs; use auto or cpu")
    device = torch.device("cuda", int(number or 0))
    return Device(device, budget or torch.cuda.get_device_properties(device).total_memory * 4 // 5)
