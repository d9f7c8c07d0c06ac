"""Which kernels multiply matrices, and in what precision."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from leaveout.wire.locks import TORCH_SETTINGS

_ONEDNN: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_C: Any = torch._C
_EXACT = ("ieee", "none")
_CPU, _CUDA = ([(backend, kind) for kind in ("matmul", "conv", "rnn")] for backend in ("mkldnn", "cuda"))
# torch's older switches, which it refuses to read while they disagree with the newer: getter, setter, and exact value.
_OLDER: Any = (
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    (_C._get_cudnn_allow_tf32, _C._set_cudnn_allow_tf32, False),
)
_owns_settings = False


@functools.cache
def has_bfloat16(device_type: str) -> bool:
    """Whether the hardware multiplies bf16. Emulated, it is hundreds of times slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def rough_products(device: torch.device) -> torch.autocast:
    """bf16, for work whose rounding cannot reach a returned score. The work inside must not pause."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device.type))


def _precisions() -> dict[tuple[str, str], str]:
    return {switch: _C._get_fp32_precision_getter(*switch) for switch in _CPU + _CUDA}


def _set_precisions(wanted: dict[tuple[str, str], str]) -> None:
    """A switch is left to follow the general one wherever that gives the value wanted."""
    for switch, value in wanted.items():
        for attempt in ("none", value):
            if _C._get_fp32_precision_getter(*switch) != value:
                _C._set_fp32_precision_setter(*switch, attempt)


def _stop_rounding() -> Callable[[], None]:
    """Turns TF32 and bf16 off for float32 operators, and returns how to undo that."""
    before, older = _precisions(), []
    for read, write, exact in _OLDER:
        with suppress(RuntimeError):
            if (value := read()) != exact:
                older.append((read, write, exact, value))
    for _, write, exact, _ in older:
        write(exact)
    _set_precisions({switch: "ieee" for switch, value in _precisions().items() if value not in _EXACT})
    ours = _precisions()

    def undo() -> None:
        """What another thread has set meanwhile stays."""
        wanted = {switch: before[switch] if value == ours[switch] else value for switch, value in _precisions().items()}
        for read, write, exact, value in older:
            with suppress(RuntimeError):
                if read() == exact:
                    write(value)
        _set_precisions(wanted)

    return undo


def use_float32() -> None:
    """Turns TF32 off for good, in a process that is the server's own. By default cuDNN rounds float32 to TF32."""
    global _owns_settings
    _stop_rounding()
    _owns_settings = True


@contextmanager
def float32_products() -> Iterator[None]:
    """Turns TF32 off for one step of work in a user's process. torch has no such setting for one thread."""
    switches = [] if _owns_settings else _CPU + _CUDA * torch.cuda.is_initialized()
    if all(_C._get_fp32_precision_getter(*switch) in _EXACT for switch in switches):
        yield
        return
    with TORCH_SETTINGS:  # an export would save our settings, and put them back after we had undone them
        undo = _stop_rounding()
        try:
            yield
        finally:
            undo()


def use_widest_vectors() -> None:
    """MKL leaves AVX-512 unused on AMD's processors, where oneDNN multiplies float32 twice as fast.

    torch hands products to oneDNN only if it may round them to bf16, which oneDNN does only on AMX.
    """
    if has_bfloat16("cpu") and not torch.cpu._is_amx_tile_supported():
        _ONEDNN.fp32_precision = "bf16"
        probe = torch.arange(512 * 512, device="cpu").sin().view(512, 512)
        if torch.dist(exact := probe.double() @ probe.double().mT, probe @ probe.mT) > 1e-5 * exact.norm():
            _ONEDNN.fp32_precision = "none"


@contextmanager
def thin_products() -> Iterator[None]:
    """Goes back to MKL, which reads a large matrix once where oneDNN first copies it. The work must not pause."""
    if _ONEDNN.fp32_precision != "bf16":  # as in a user's process, whose settings are not ours to touch
        yield
        return
    _ONEDNN.fp32_precision = "ieee"
    try:
        yield
    finally:
        _ONEDNN.fp32_precision = "bf16"
