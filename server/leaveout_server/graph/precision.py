"""bf16 products, for work whose rounding cannot reach a returned score."""

import functools

import torch


@functools.cache
def has_bfloat16(device_type: str) -> bool:
    """Whether the hardware multiplies it. Emulated, it is hundreds of times slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def rough_products(device: torch.device) -> torch.autocast:
    """The setting belongs to the thread, so the work inside must not pause."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device.type))
