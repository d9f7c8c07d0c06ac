"""Which kernels multiply matrices, and in what precision."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_ONEDNN: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


@functools.cache
def has_bfloat16(device_type: str) -> bool:
    """Whether the hardware multiplies it. Emulated, it is hundreds of times slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def rough_products(device: torch.device) -> torch.autocast:
    """bf16, for work whose rounding cannot reach a returned score. The work inside must not pause."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device.type))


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
