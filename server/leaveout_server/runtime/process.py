"""Settings that belong to the whole process. `leaveout serve` makes them; a server inside a user's program does not."""

import ctypes
import os
import platform

import torch

from leaveout_server.passes.precision import use_float32, use_widest_vectors
from leaveout_server.runtime import cgroups
from leaveout_server.runtime.scheduler import compute_thread

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # of glibc's mallopt


def tune() -> None:
    _use_container_cores()
    _keep_freed_memory()
    use_float32()
    # Parallel torch work on a second thread would make OpenMP's threads sleep between all operators from then on.
    compute_thread().run(use_widest_vectors)


def _use_container_cores() -> None:
    """torch counts the node's cores, and threads beyond a container's quota only wait for each other."""
    if "OMP_NUM_THREADS" not in os.environ and (cores := cgroups.cpu_limit()) < torch.get_num_threads():
        torch.set_num_threads(max(1, int(cores)))


def _keep_freed_memory() -> None:
    """glibc hands each batch's tensors back to the kernel, and faulting them in again costs more than using them."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_ARENA_MAX, 1), (_MMAP_THRESHOLD, 2**25), (_TRIM_THRESHOLD, 2**27)):
            ctypes.CDLL(None).mallopt(setting, value)
