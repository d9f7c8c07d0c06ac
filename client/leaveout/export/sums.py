"""Splits the loss of a batch into each row's terms and a function of their sums.

The loss is watched on a batch and on that batch twice. A call reduces over the rows if its input doubles and its
result does not, and a plain number that changes comes from the batch's size. The loss is then run on one row, with
each such call giving its term and getting the sum over all rows in return.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leaveout.export.functions import Function
from leaveout.export.probes import Probe

_DEEPEST = 8
_CHECKED_ROWS = 48
Total = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Call:
    function: Any
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").strip("_").removeprefix("linalg_")

    def run(self) -> Any:
        return self.function(*self.arguments, **self.keywords)

    def given(self, place: int, *names: str, default: Any = None) -> Any:
        named = (self.keywords[name] for name in names if name in self.keywords)
        return self.arguments[place] if place < len(self.arguments) else next(named, default)


def _summing(x: Tensor, call: _Call, total: Total, place: int = 2) -> Callable[[Tensor], Tensor]:
    """A function that sums over the call's axes, and over all rows."""
    axes, keep = call.given(1, "dim", "axis"), call.given(place, "keepdim", default=False)
    axes = list(range(x.ndim)) if axes is None or isinstance(axes, bool) else axes
    return lambda values: total(values.sum(axes, keepdim=keep))


def _mean(call: _Call, total: Total) -> Tensor:
    x = call.arguments[0]
    over, counted = _summing(x, call, total), x == x if call.name == "nanmean" else torch.ones_like(x, dtype=torch.bool)
    return over(torch.where(counted, x, 0)) / over(counted)


def _spread(call: _Call, total: Total) -> Tensor:
    x = call.arguments[0]
    unbiased = call.arguments[1] if isinstance(call.given(1), bool) else call.given(2, "unbiased", "correction")
    over = _summing(x, call, total, 3)
    count = over(torch.ones_like(x))
    variance = (over(x.square()) - over(x).square() / count) / (count - (1 if unbiased is None else float(unbiased)))
    return variance.sqrt() if call.name == "std" else variance


def _norm(call: _Call, total: Total) -> Tensor:
    order = call.given(2 if call.name == "dist" else 1, "p", "ord")
    power = order if isinstance(order, int | float) else 2
    return total(call.run() ** power) ** (1 / power)


def _cosine(call: _Call, total: Total) -> Tensor:
    left, right, axis = *call.arguments[:2], call.given(2, "dim", default=1)
    product, *squares = (total((a * b).sum(axis)) for a, b in ((left, right), (left, left), (right, right)))
    return product / (squares[0] * squares[1]).sqrt()


def _torch_loss(call: _Call, total: Total) -> Tensor:
    named = inspect.signature(call.function).bind(*call.arguments, **call.keywords).arguments
    summed, reduction = total(call.function(**named | {"reduction": "sum"})), named.get("reduction", "mean")
    if reduction != "mean":
        return summed if reduction == "sum" else summed / total(summed.new_ones(()))
    if call.function in (F.cross_entropy, F.nll_loss) and not named["target"].is_floating_point():
        labels = {key: named[key] for key in ("target", "weight", "ignore_index") if key in named}
        return summed / total(F.nll_loss(-torch.ones_like(named["input"]), **labels, reduction="sum"))
    return summed / total(torch.ones_like(call.function(**named | {"reduction": "none"})).sum())


_REDUCTIONS: dict[str, Callable[[_Call, Total], Tensor]] = {
    **dict.fromkeys(
        ("sum", "nansum", "count_nonzero", "dot", "vdot", "inner", "vecdot", "matmul", "mm", "mv", "einsum"),
        lambda call, total: total(call.run()),
    ),
    **dict.fromkeys(("mean", "nanmean"), _mean),
    **dict.fromkeys(("var", "std"), _spread),
    **dict.fromkeys(("norm", "vector_norm", "dist"), _norm),
    "cosine_similarity": _cosine,
}
_ARITHMETIC = {
    prefix + name for name in ("add", "sub", "mul", "div", "truediv", "true_divide") for prefix in ("", "r", "i")
}


def _reduction(call: _Call) -> Callable[[_Call, Total], Tensor] | None:
    is_loss = inspect.isfunction(call.function) and "reduction" in call.function.__code__.co_varnames
    return _torch_loss if is_loss else _REDUCTIONS.get(call.name)


class _Watcher(TorchFunctionMode):
    """Hands `handle` each call that may reduce over the rows or use their number, and its place among those."""

    def __init__(self, handle: Callable[[int, _Call], Any]) -> None:
        super().__init__()
        self._handle, self._seen = handle, 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        call = _Call(function, arguments, keywords or {})
        if call.name not in _ARITHMETIC and _reduction(call) is None:
            return call.run()
        self._seen += 1
        return self._handle(self._seen - 1, call)


def _watched(loss: Function, probe: Probe) -> list[tuple[_Call, Any]]:
    calls: list[tuple[_Call, Any]] = []

    def note(_: int, call: _Call) -> Any:
        calls.append((call, call.run()))
        return calls[-1][1]

    with _Watcher(note):
        loss(probe.outputs.clone(), probe.targets.clone())
    return calls


def _of_count(small: float, large: float, rows: int) -> Callable[[Any, Tensor], Tensor]:
    """From a number's values for `rows` and for twice as many: its value for any count, given that for one row."""
    power = math.log2(large / small) if small * large > 0 else math.nan
    if math.isfinite(power) and abs(2 * power - round(2 * power)) < 1e-9:
        return lambda one, count: one * count ** (round(2 * power) / 2)
    return lambda one, count: one + (large - small) / rows * (count - 1)


class SplitLoss(nn.Module):
    """Gives one row's terms and the loss, from its outputs and targets and from the sums, which are [1, count]."""

    def __init__(self, loss: Function, probe: Probe) -> None:
        super().__init__()
        self.loss = loss
        self._reducing: set[int] = set()
        self._counting: dict[int, Callable[[Any, Tensor], Tensor]] = {}
        runs = zip(_watched(loss, probe), _watched(loss, probe.twice()), strict=True)
        for place, ((small, result), (large, doubled)) in enumerate(runs):
            pairs = list(zip(small.arguments, large.arguments, strict=True))
            if _reduction(small):
                grew = any(isinstance(a, Tensor) and a.shape != b.shape for a, b in pairs)
                self._reducing |= {place} if grew and result.shape == doubled.shape else set()
            elif pairs[1:] and isinstance(pairs[1][0], int | float) and pairs[1][0] != pairs[1][1]:
                self._counting[place] = _of_count(*pairs[1], len(probe))

    def forward(self, outputs: Tensor, targets: Tensor, sums: Tensor | None) -> tuple[Tensor, Tensor]:
        terms: list[Tensor] = []

        def total(term: Tensor) -> Tensor:
            start = sum(part.numel() for part in terms)
            terms.append(term.to(outputs.dtype).reshape(-1))
            own = torch.ones_like(terms[-1]) if sums is None else sums[0, start : start + term.numel()]
            return own.reshape(term.shape).clone()

        def replaced(place: int, call: _Call) -> Any:
            if place in self._reducing and (reduce := _reduction(call)):
                return reduce(call, total)
            if place in self._counting:
                first, number, *rest = call.arguments
                count = self._counting[place](number, total(outputs.new_ones(())))
                return call.function(first, count, *rest, **call.keywords)
            return call.run()

        with _Watcher(replaced):
            value = self.loss(outputs, targets)
        return torch.cat(terms)[None], value

    def settle(self, probe: Probe) -> tuple[Tensor, int]:
        """The sums over those rows, and how many rounds it takes until none changes."""
        rows, sums = [probe[row : row + 1] for row in range(len(probe))], None
        for depth in range(_DEEPEST + 1):
            found = torch.cat([self(row.outputs.clone(), row.targets.clone(), sums)[0] for row in rows])
            found = found.double().sum(0, keepdim=True).nan_to_num(1, 1, 1).to(found)
            if sums is not None and torch.equal(found, sums):
                return sums, depth
            sums = found
        raise ValueError("the sums do not settle")


def split_into_sums(loss: Function, probe: Probe) -> tuple[SplitLoss, Tensor, int] | None:
    """The split and what its `settle` gives; or None unless it equals the loss on batches of other sizes."""
    probe = probe[:_CHECKED_ROWS]
    try:
        with torch.no_grad():
            split = SplitLoss(loss, probe)
            for batch in (probe[1:], probe[[*range(len(probe)), 0, 1, 1]]):
                sums, depth = split.settle(batch)
                values = [float(split(batch.outputs[at, None], batch.targets[at, None], sums)[1]) for at in (0, -1)]
                expected = batch.together(loss)
                if not all(math.isfinite(x) and batch.agree(x, expected, 30 * (1 + abs(expected))) for x in values):
                    return None
    except Exception:  # the user's function may fail in any way on one row
        return None
    return split, sums, depth
