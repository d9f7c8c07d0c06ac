"""Passes over the training rows that several ranks can share.

Rank 0 runs all the logic. The others only run these functions, by name, on their own rows.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Protocol

import torch
from torch import Tensor

P = ParamSpec("P")
Pass = Callable[Concatenate[Any, P], list[Tensor]]  # its first argument is an Objective

PASSES: dict[str, Callable[..., list[Tensor]]] = {}


class RankGroup(Protocol):
    def run(self, name: str, objective: Any, arguments: Sequence[Any], summed: bool) -> list[list[Tensor]]:
        """Each rank's results; or, if they are `summed`, their one sum. A rank without rows for it gives []."""


def _shared(function: Pass[P], summed: bool) -> Pass[P]:
    name = f"{function.__module__}.{function.__qualname__}"
    PASSES[name] = function

    @functools.wraps(function)
    def run(objective: Any, /, *arguments: P.args, **keywords: P.kwargs) -> list[Tensor]:
        assert not keywords
        if objective.ranks is None:
            return function(objective, *arguments, **keywords)
        results = objective.ranks.run(name, replace(objective, ranks=None), arguments, summed)
        return results[0] if summed else [torch.cat(parts) for parts in zip(*filter(None, results), strict=True)]

    return run


def summed(function: Pass[P]) -> Pass[P]:
    """Runs the pass on every rank, and adds up the results, which are those of `Rows.sum`."""
    return _shared(function, True)


def joined(function: Pass[P]) -> Pass[P]:
    """Runs the pass on every rank, and joins the results, which are those of `Rows.collect`, in the ranks' order."""
    return _shared(function, False)
