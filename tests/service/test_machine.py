"""What the server finds out about its machine: the limits of its cgroups, and why a GPU cannot be used."""

import logging
import math
import os
import threading
from unittest.mock import patch

import psutil
import pytest
import torch

from leaveout.wire.errors import InvalidArgument
from leaveout_server.rpc import server
from leaveout_server.runtime import cgroups, device, process

GIB, UNLIMITED = 2**30, 9223372036854771712
V1 = "4:memory:{0}\n3:cpuset:/\n2:cpu,cpuacct:{0}\n0::/"


def v1_limits(group, memory, quota):
    return {
        f"memory/{group}/memory.limit_in_bytes": memory,
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 100000,
    }


# The process's groups, the group at which the hierarchies are mounted, their files, and the memory and cores.
MACHINES = {
    "v1 container": (V1.format("/docker/a"), "/docker/a", v1_limits(".", GIB, 150000), GIB, 1.5),
    "v1 nested": (
        V1.format("/job/step"),
        "/",
        v1_limits("job", GIB, 300000) | v1_limits("job/step", UNLIMITED, -1) | v1_limits("other", 1, 1),
        GIB,
        3,
    ),
    "v1 limit above the container": (
        V1.format("/pod/a"),
        "/pod/a",
        v1_limits(".", UNLIMITED, -1) | {"memory/memory.stat": f"rss 5\nhierarchical_memory_limit {GIB}"},
        GIB,
        math.inf,
    ),
    "v2 container": ("0::/", "/", {"v2/memory.max": GIB, "v2/cpu.max": "50000 100000"}, GIB, 0.5),
    "v2 nested": (
        "0::/slice/unit:1",
        "/",
        {"v2/slice/memory.max": GIB, "v2/slice/cpu.max": "max 100000"}
        | {"v2/slice/unit:1/memory.max": 2 * GIB, "v2/slice/unit:1/cpu.max": "200000 100000"},
        GIB,
        2,
    ),
    "no limits": ("0::/", "/", {"v2/memory.max": "max", "v2/cpu.max": "max 100000"}, math.inf, math.inf),
    "no cgroups": ("", "/", {}, math.inf, math.inf),
}


@pytest.mark.parametrize(("groups", "root", "files", "memory", "cores"), MACHINES.values(), ids=MACHINES)
def test_the_tightest_cgroup_limits_are_obeyed(tmp_path, monkeypatch, groups, root, files, memory, cores):
    mounts = [
        "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw",
        f"30 20 0:1 {root} {tmp_path}/memory rw shared:2 - cgroup cgroup rw,memory",
        f"31 20 0:2 {root} {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
        f"32 20 0:3 / {tmp_path}/v2 rw - cgroup2 cgroup2 rw",
    ]
    for name, text in (files | {"cgroup": groups, "mountinfo": "\n".join(mounts)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_SELF", tmp_path)
    assert device.choose_device("cpu", None).budget == min(memory, psutil.virtual_memory().total) // 2

    threads = [64]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    process._use_container_cores()
    assert threads[-1] == max(1, int(min(cores, 64)))


@pytest.mark.parametrize(
    ("owner", "call", "error", "cause"),
    [
        (torch.cuda, "init", "The NVIDIA driver on your system is too old (found version 12040). Please", "too old"),
        (torch, "ones", "CUDA error: no kernel image is available for execution on the device\nSearch", "no kernel"),
    ],
    ids=["old driver", "old GPU"],
)
def test_a_gpu_that_cannot_be_used_is_explained(monkeypatch, caplog, owner, call, error, cause):
    def fail(*arguments, **options):
        raise RuntimeError(error)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(owner, call, fail)
    assert device.choose_device("auto", None).torch.type == "cpu"
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and cause in record.message and "CUDA 13.0" in record.message
    with pytest.raises(InvalidArgument, match=f"{cause}.*CUDA 13.0"):
        device.choose_device("cuda", None)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_cpu_build_of_torch_warns_only_beside_a_gpu(tmp_path, monkeypatch, caplog, has_gpu):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(device, "_DRIVER_FILE", tmp_path if has_gpu else tmp_path / "none")
    assert device.choose_device("auto", None).torch.type == "cpu"
    assert ("built without CUDA" in caplog.text) == has_gpu


@pytest.mark.parametrize("on_this_node", ["2", "1"])
def test_ranks_keep_to_loopback_if_they_share_one_node(tmp_path, monkeypatch, on_this_node):
    monkeypatch.setattr(server, "World", lambda *_: os.environ.get("GLOO_SOCKET_IFNAME", ""))
    torchrun = {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": on_this_node}
    with patch.dict(os.environ, torchrun, clear=True):
        interface = server.join_world(server.Config("", tmp_path, redis="unix://none", device="cpu"), threading.Event())
    assert interface.startswith("lo") == (on_this_node == "2")
