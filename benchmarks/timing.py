"""Time and peak memory of a job, measured the same way for leaveout and, in their environment, for the peers."""

import math
import re
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# The float32 matrix kernels that `leaveout serve` chooses between. "bf16" selects oneDNN's, which are faster on AMD's
# processors and round nothing without AMX.
_HAS_ONEDNN = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
KERNELS = ("bf16", "ieee") if _HAS_ONEDNN else ("ieee",)


@dataclass(frozen=True, order=True)
class Figure:
    seconds: float
    peak_megabytes: float
    stored_bytes: int = 0


def peak_megabytes(process: int | str = "self") -> float:
    """A process's peak resident memory. getrusage would count its parent's too."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) / 1e6 if found else math.nan


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[..., Any], *arguments: object, **options: object) -> tuple[float, Any]:
    start = _clock()
    result = work(*arguments, **options)
    return _clock() - start, result


def measured(work: Callable[[], Any], process: int | str = "self", once: bool = False) -> tuple[Figure, Any]:
    """The median time of 7 runs or more, or of as many as fit 3 s; the process's peak memory; and the first result."""
    with suppress(OSError):  # not every kernel has it
        Path(f"/proc/{process}/clear_refs").write_text("5")  # resets the peak
    *times, result = timed(work)
    while not once and sum(times) < (3 if len(times) < 7 else 0.4):
        times.append(timed(work)[0])
    return Figure(statistics.median(times), peak_megabytes(process)), result


def use_kernels(kernels: str) -> None:
    torch.backends.mkldnn.matmul.fp32_precision = kernels


def fastest(work: Callable[[], object]) -> Figure:
    """Measures the work with each of the kernels."""
    figures = []
    for kernels in reversed(KERNELS):
        use_kernels(kernels)
        figures.append(measured(work)[0])
    return min(figures)
