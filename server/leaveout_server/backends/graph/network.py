"""A graph as a Network.

The graph describes one row, and vmap runs it over a batch. So rows cannot affect each other, and no
operator's batch axis has to be guessed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.backends.graph.execution import Execution, Window
from leaveout_server.backends.graph.layers import find_layers
from leaveout_server.backends.graph.linearity import is_linear
from leaveout_server.backends.graph.program import Program
from leaveout_server.backends.graph.recording import Recorder, fast_term, general_term, term_of_use
from leaveout_server.model.autograd import backward
from leaveout_server.model.gradients import Gradients, Lookup, Outer, Term
from leaveout_server.model.layout import Layer, Layout
from leaveout_server.model.network import Network, Trace
from leaveout_server.passes.batches import Batch


def run_rows(
    program: Program,
    run: Execution,
    weights: Mapping[str, Tensor],
    batch: Batch,
    inputs: Sequence[Tensor],
    own_weights: Mapping[str, Tensor] | None = None,
    checked: bool = True,
) -> Tensor:
    """Runs a graph on every row. If `checked`, a fault such as a bad index is an error that names its row."""

    def one_row(row: Sequence[Tensor], own: Mapping[str, Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        if isinstance(run, Recorder) and len(batch) > 1:
            run.row = row[0]
        return program.run(run, {**weights, **own}, row), run.faults

    def all_rows() -> tuple[Tensor, Sequence[Tensor]]:
        if len(batch) > 1:
            return torch.vmap(one_row)([x[:, None] for x in inputs], own_weights or {})
        result, faults = one_row(inputs, {name: weight[0] for name, weight in (own_weights or {}).items()})
        return result[None], faults

    result, faults = program.guard.run(all_rows, inputs, len(batch))
    if checked and faults and torch.stack(list(faults)).any():
        for fault, reason in zip(faults, run.fault_reasons, strict=True):
            batch.refuse(fault, reason)
    return result


class GraphNetwork(Network):
    def __init__(self, program: Program, weights: Mapping[str, Tensor], parameters: Sequence[str]) -> None:
        shapes = {name: weights[name].shape for name in parameters}
        layout = Layout(find_layers(program, shapes), shapes)
        for layer in layout.layers:
            if layer.fast and shapes[layer.weight][0] % layer.groups:
                raise InvalidArgument(f"the filters of {layer.weight!r} do not divide into {layer.groups} groups")
        super().__init__(layout, weights, program.used, is_linear(program, parameters))
        self.program = program

    def outputs(self, batch: Batch) -> Tensor:
        return run_rows(self.program, Execution(), self.weights, batch, batch.inputs)[:, 0]

    def outputs_at(self, thetas: Tensor, batch: Batch) -> Tensor:
        if len(thetas) == 1:
            return self.at(thetas[0]).outputs(batch)[None]

        def under(named: Mapping[str, Tensor]) -> Tensor:
            return run_rows(
                self.program, _ManyWeights(), {**self._constants, **named}, batch, batch.inputs, checked=False
            )

        return torch.vmap(under)(self.layout.unflatten(thetas))[:, :, 0]

    def own_outputs_at(self, thetas: Tensor, batch: Batch) -> Tensor:
        own = self.layout.unflatten(thetas)
        return run_rows(self.program, Execution(), self._constants, batch, batch.inputs, own)[:, 0]

    def trace(self, batch: Batch) -> Trace:
        recorder = Recorder(self.layout.layers, self.weights)
        # The general route: each row gets its own view of the parameter, and so its own gradient.
        own = {
            layer.weight: self.weights[layer.weight].expand(len(batch), *self.layout.shapes[layer.weight])
            for layer in self.layout.layers
            if not layer.fast
        }
        own = {name: view.detach().requires_grad_() for name, view in own.items()}
        outputs = run_rows(self.program, recorder, self.weights, batch, batch.inputs, own, not batch.surveyed)[:, 0]
        return _GraphTrace(self.layout, outputs, recorder, own)

    def count(self, row: Batch) -> tuple[int, int]:
        counter = _Counter()
        result = run_rows(self.program, counter, self.weights, row, row.inputs, checked=not row.surveyed)
        if result.shape[1:2] != (1,) or not result.is_floating_point() or not result.numel():
            raise InvalidArgument(
                f"the model must give floats with one entry for each row, but for one row it gave "
                f"{result.dtype} of shape {list(result.shape[1:])}"
            )
        return counter.elements, counter.products


class _GraphTrace:
    def __init__(self, layout: Layout, outputs: Tensor, recorder: Recorder, own: dict[str, Tensor]) -> None:
        self._layout, self._live, self._records, self._own = layout, outputs, recorder.records, own
        self.outputs = outputs.detach()

    def gradients(self, cotangents: Tensor) -> Gradients:
        return self._gradients([(self._live, cotangent) for cotangent in cotangents.unbind(1)])

    def gradients_of(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Gradients]:
        values = function(self._live)
        return values.detach(), self._gradients([(values, torch.ones_like(values))])

    def linear_inputs(self) -> list[Tensor]:
        firsts = (records[0] for records in self._records.values() if records)
        linear = (record.input for record in firsts if record.window is None and record.padding_id is None)
        return [x.reshape(len(x), -1, x.shape[-1]) for x in linear]

    def uses(self, cotangents: Tensor) -> Iterator[tuple[Layer, Outer | Lookup]]:
        uses = [(x, record) for x in self._layout.layers if x.fast for record in self._records[x.weight]]
        deltas = backward(self._live, [record.output for _, record in uses], cotangents) if uses else ()
        for (layer, record), delta in zip(uses, deltas, strict=True):
            yield layer, term_of_use(layer, self._layout.shapes[layer.weight], record, delta[:, None])

    def _gradients(self, starts: Sequence[tuple[Tensor, Tensor]]) -> Gradients:
        ends = [record.output for records in self._records.values() for record in records]
        ends += self._own.values()
        passes = [backward(result, ends, cotangent, retain=True) for result, cotangent in starts]
        stacked = (
            parts[0][:, None] if len(parts) == 1 else torch.stack(parts, 1) for parts in zip(*passes, strict=True)
        )
        terms: dict[str, Term] = {}
        layers = {layer.weight: layer for layer in self._layout.layers}
        for name, records in self._records.items():
            deltas = [next(stacked) for _ in records]
            term = terms[name] = fast_term(layers[name], self._layout.shapes[name], records, deltas)
            if name in self._layout.centres and isinstance(term, Outer):
                terms[name] = Outer(term.deltas, term.inputs - self._layout.centres[name])
        for name in self._own:
            terms[name] = general_term(layers[name], next(stacked))
        return Gradients([terms[name] for name in layers])


class _Counter(Execution):
    elements = products = 0

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
        self.products += x.shape[:-1].numel() * weight.numel()
        return super().linear(x, weight, bias, transposed)

    def convolution(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        result = super().convolution(x, weight, bias, window)
        self.products += result.numel() * weight.shape[1:].numel()
        return result

    def saw(self, result: Tensor) -> None:
        if not result._is_view():
            self.elements += result.numel()


class _FoldedLinear(torch.autograd.Function):
    """Under vmap over weights, one wide matrix product in place of a slow stack of thin ones."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError("only used under vmap")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], x: Tensor, weight: Tensor) -> tuple[Tensor, int]:
        if dims[1] is None:
            return _folded_linear(x.movedim(dims[0] or 0, 0), weight), 0
        weight = weight.movedim(dims[1], 0)
        if dims[0] is None:
            product = _folded_linear(x, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
            return product, product.ndim - 2
        x = x.movedim(dims[0], 0)
        return (x.reshape(len(x), -1, x.shape[-1]) @ weight.mT).reshape(*x.shape[:-1], -1), 0


def _folded_linear(x: Tensor, weight: Tensor) -> Tensor:
    batched = torch._C._functorch.is_batchedtensor(weight)
    return _FoldedLinear.apply(x, weight) if batched else F.linear(x, weight)


class _ManyWeights(Execution):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
        if weight.dtype != x.dtype:
            return super().linear(x, weight, bias, transposed)
        if weight.ndim == 1:
            product = _folded_linear(x, weight[None])[..., 0]
        else:
            product = _folded_linear(x, weight.mT if transposed else weight)
        return product if bias is None else product + bias
