"""Finds out whether padding changes a text model's outputs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from leaveout.export.one_row import OneRow, private_copy
from leaveout.export.precision import Widened
from leaveout.export.tracing import differ, plain_torch
from leaveout.wire.rows import LABELS, ONLY_INPUT

_PADS = 3


def idle_sides(module: nn.Module, row: Mapping[str, list[int]], fillers: Mapping[str, int]) -> tuple[set[str], bool]:
    """The sides on which padding leaves the row's outputs as they are, and whether each token has its own."""
    with plain_torch(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        model = OneRow(private_copy(module, trained), None if ONLY_INPUT in row else list(row))

        def outputs(before: int, after: int) -> Tensor:
            inputs = (
                ids if name == LABELS else [fillers[name]] * before + ids + [fillers[name]] * after
                for name, ids in row.items()
            )
            with Widened(module):
                return model.plain(*(torch.tensor([ids, ids]) for ids in inputs))

        try:
            alone, left, right = outputs(0, 0), outputs(_PADS, 0), outputs(0, _PADS)
        except Exception:  # such as a model of one length; the export says what is wrong with any other
            return set(), False
    per_token = left.shape != alone.shape
    real = {"left": left[:, _PADS:], "right": right[:, :-_PADS]} if per_token else {"left": left, "right": right}
    return {side for side, found in real.items() if not differ(found, alone)}, per_token
