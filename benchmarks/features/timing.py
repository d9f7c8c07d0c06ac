"""Time and peak memory of one job. The peers' environment imports this file too."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

from tasks import peak_bytes

_ENOUGH_SECONDS, _MOST_RUNS = 0.4, 50


def measured(work: Callable[[], object], process: int | str = "self", once: bool = False) -> dict[str, float]:
    """The median time of as many runs as fit 0.4 s, and the process's peak memory during them."""
    Path(f"/proc/{process}/clear_refs").write_text("5")  # resets the peak
    times: list[float] = []
    while not times or not (once or sum(times) > _ENOUGH_SECONDS or len(times) == _MOST_RUNS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "bytes": peak_bytes(process)}
