"""Recognises a lack of memory, however a library reports it."""

import torch

# Only torch's GPU allocator raises OutOfMemoryError. The host's allocator, the driver and CUDA's libraries say these.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "std::bad_alloc",
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "cudaErrorMemoryAllocation",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "when calling `cusolverDnCreate",
    "Unable to find a valid cuDNN algorithm",
    "unable to find an engine to execute this computation",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
