"""The memory and CPU limits of this process's control groups, v1 or v2. The tightest on the way to the root counts."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SELF = Path("/proc/self")


def memory_limit() -> float:
    """In bytes. Only v1's memory.stat shows a container the limits above its own group."""
    files = [_read(group / name) for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    for group in _groups("memory"):
        files += re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
    return min((int(limit) for limit in files if limit.isdigit()), default=math.inf)


def cpu_limit() -> float:
    """In cores."""
    cores = math.inf
    for group in _groups("cpu"):
        words = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if all(word.isdigit() for word in words):
            cores = min(cores, int(words[0]) / int(words[1]))
    return cores


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and its ancestors, in each mounted hierarchy that may have the controller."""
    memberships = [line.split(":", 2) for line in _read(_SELF / "cgroup").splitlines()]
    for kind, name in (("cgroup2", ""), ("cgroup", controller)):
        own = next((Path(path) for _, names, path in memberships if name in names.split(",")), None)
        for line in _read(_SELF / "mountinfo").splitlines():
            before, _, after = (part.split(" ") for part in line.partition(" - "))
            if own and after[0] == kind and (not name or name in after[-1].split(",")):
                root, point = map(Path, before[3:5])
                below = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else Path()
                yield from (point / group for group in (below, *below.parents))
