"""The sequence lengths that a traced graph holds for.

A branch on a length is traced down one arm only, and shows just in the conditions that tracing recorded.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from leaveout.export.one_row import OneRow
from leaveout.export.tokenizer import stated_positions
from leaveout.v1.model_service_pb2 import Length


def could_be_sequence(row: torch.Tensor) -> bool:
    """Token ids and masks are [1, length]; sequences of vectors are [1, length, width]."""
    return row.ndim == 3 or (row.ndim == 2 and not row.is_floating_point())


class _SpareEntries(TorchFunctionMode):
    """Notes, for each lookup, how many entries its table has beyond the last one used. It stops after `most`."""

    def __init__(self, most: int | None) -> None:
        super().__init__()
        self.counts, self._most = list[int](), most

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is F.embedding:
            self.counts.append(len(arguments[1]) - 1 - int(arguments[0].max()))
            if len(self.counts) == self._most:
                raise InterruptedError
        return function(*arguments, **(keywords or {}))


def most_positions(model: OneRow, row: Sequence[torch.Tensor], varied: Sequence[bool]) -> int | None:
    """The longest that the `varied` inputs can be, by the model's config and by its tables of positions."""

    def spare(length: int, lookups: int | None = None) -> list[int]:
        # The largest values are a real token, which is not masked.
        same = (x.amax(1, True).repeat_interleave(length, 1) if own else x for x, own in zip(row, varied, strict=True))
        with suppress(Exception), torch.no_grad(), (entries := _SpareEntries(lookups)):
            model(*same)
        return entries.counts

    example = row[varied.index(True)]
    length, stated = example.shape[1], stated_positions(getattr(model.model, "config", None))
    for lookup, (now, before) in enumerate(zip(spare(length), spare(length - 1), strict=False)):
        # Positions that are clamped or put in buckets never leave their table.
        if now < before and spare(length + now + 1, lookup + 1)[lookup:] in ([], [-1]):
            return length + now
    return stated if length <= stated and not example.is_floating_point() else None


def traced_lengths(program: ExportedProgram, names: Sequence[str]) -> dict[str, Length]:
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"][-len(names) :]
    found: dict[Any, Length] = {}
    lengths = {}
    for name, node in zip(names, placeholders, strict=True):
        size = node.meta["val"].shape[1] if node.meta["val"].ndim > 1 else None
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
            symbol = size.node.expr
            if not symbol.is_symbol:
                return {}
            if symbol not in found:
                found[symbol] = _range(symbol, size.node, len(found))
            lengths[name] = found[symbol]
    return lengths


def _range(symbol: Any, size: Any, group: int) -> Length:
    environment = size.shape_env
    recorded = [guard.expr for guard in environment.guards]
    recorded += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
    conditions = [c for c in map(environment.replace, recorded) if symbol in c.free_symbols]
    if any(len(condition.free_symbols) > 1 for condition in conditions):
        return Length(group=group, minimum=size.hint, maximum=size.hint)

    def holds(length: int) -> bool:
        return all(condition.xreplace({symbol: sympy.Integer(length)}) == sympy.true for condition in conditions)

    # A condition changes its answer at a short length, next to a number that it names, or for good.
    named = {abs(int(number)) for condition in conditions for number in condition.atoms(sympy.Number)}
    marks = {size.hint, *named, *(2**power for power in range(5, 21))}
    tried = sorted({*range(2, 34), *(mark + step for mark in marks for step in (-1, 0, 1) if 2 < mark < 2**31)})
    low = high = tried.index(size.hint)
    while low > 0 and holds(tried[low - 1]):
        low -= 1
    while high + 1 < len(tried) and holds(tried[high + 1]):
        high += 1
    return Length(group=group, minimum=tried[low], maximum=tried[high] if high + 1 < len(tried) else None)
