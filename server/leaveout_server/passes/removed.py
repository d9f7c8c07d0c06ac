"""Sets of removed rows, one for each of several problems."""

import numpy as np
import torch
from torch import Tensor


def kept(removed: Tensor, numbers: Tensor) -> Tensor:
    """Which of the rows `numbers` each problem keeps. `removed` has a sorted line for each."""
    if removed.shape[1] == 1:
        return removed != numbers
    if len(removed) == 1:
        return torch.from_numpy(np.isin(numbers.numpy(), removed[0].numpy(), invert=True))[None]
    places = torch.searchsorted(removed, numbers.repeat(len(removed), 1)).clamp_max(removed.shape[1] - 1)
    return removed.gather(1, places) != numbers
