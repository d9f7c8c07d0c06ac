"""A model at one set of weights: its outputs, and gradients for each row on its own.

The graph describes one row, and vmap runs it over a batch. So rows cannot affect each other, and no
operator's batch axis has to be guessed.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from leaveout_server.model.gradients import Gradients, Lookup, Outer, Term, Whole
from leaveout_server.model.layout import Layer, Layout
from leaveout_server.passes.batches import Batch


def run_rows(
    program: Program,
    run: Execution,
    weights: Mapping[str, Tensor],
    batch: Batch,
    inputs: Sequence[Tensor],
    own_weights: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Runs a graph on every row. Returns the results, and each row's flags for `run.fault_reasons`."""

    def one_row(row: Sequence[Tensor], own: Mapping[str, Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        if isinstance(run, Recorder) and len(batch) > 1:
            run.row = row[0]
        return program.run(run, {**weights, **own}, row), run.faults

    def all_rows() -> tuple[Tensor, Sequence[Tensor]]:
        if len(batch) > 1:
            return torch.vmap(one_row)([x[:, None] for x in inputs], own_weights or {})
        result, faults = one_row(inputs, {name: weight[0] for name, weight in (own_weights or {}).items()})
        return result[None], faults

    return program.guard.run(all_rows, inputs, len(batch))


def run_checked(
    program: Program,
    run: Execution,
    weights: Mapping[str, Tensor],
    batch: Batch,
    inputs: Sequence[Tensor],
    own_weights: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """As `run_rows`, but a fault is an error that names its row."""
    result, faults = run_rows(program, run, weights, batch, inputs, own_weights)
    if faults and not result.is_meta and torch.stack(list(faults)).any():
        for fault, reason in zip(faults, run.fault_reasons, strict=True):
            batch.refuse(fault, reason)
    return result


@dataclass(frozen=True)
class Footprint:
    """What one row takes, in elements."""

    output_shape: torch.Size
    inputs: int
    activations: int
    forward: int  # multiplications in its linear and convolution layers, frozen ones included
    recorded: int  # layer inputs, which all cotangents share
    deltas: int  # for each cotangent
    looked_up: int  # the part of those that belongs to embedding tables
    largest_whole: int  # the largest layer whose whole gradient has to be formed
    products: int  # multiplications to form the gradient
    single: tuple[bool, ...]  # for each layer, whether its gradient is one outer product


class Network:
    def __init__(self, program: Program, weights: Mapping[str, Tensor], parameters: Sequence[str]) -> None:
        self.program = program
        shapes = {name: weights[name].shape for name in parameters}
        self.layout = Layout(find_layers(program, shapes), shapes)
        for layer in self.layout.layers:
            if layer.fast and shapes[layer.weight][0] % layer.groups:
                raise InvalidArgument(f"the filters of {layer.weight!r} do not divide into {layer.groups} groups")
        self.is_linear = is_linear(program, parameters)
        self.used = [name for name in parameters if name in program.used]
        self.theta = self.layout.flatten(weights)
        self._constants = {name: x for name, x in weights.items() if name in program.used - set(shapes)}
        self.weights = self._weights_at(self.theta)
        self._footprints: dict[tuple[torch.Size, ...], Footprint] = {}

    def _weights_at(self, theta: Tensor) -> dict[str, Tensor]:
        return {**self._constants, **self.layout.unflatten(theta)}

    @property
    def bytes(self) -> int:
        return self.theta.nbytes + sum(constant.nbytes for constant in self._constants.values())

    def at(self, theta: Tensor) -> "Network":
        moved = copy.copy(self)
        moved.theta, moved.weights = theta, self._weights_at(theta)
        return moved

    def centred(self, centres: Mapping[str, Tensor]) -> "Network":
        """The same function, with its biases measured from `centres`."""
        if not centres:
            return self
        moved, theta = copy.copy(self), self.theta.clone()
        moved.layout = Layout(self.layout.layers, self.layout.shapes, centres)
        for layer, matrix in zip(self.layout.layers, self.layout.matrices(theta), strict=True):
            if layer.weight in centres:
                matrix[..., -1] += matrix @ centres[layer.weight]
        return moved.at(theta)

    def outputs(self, batch: Batch) -> Tensor:
        return run_checked(self.program, Execution(), self.weights, batch, batch.inputs)[:, 0]

    def outputs_at(self, thetas: Tensor, batch: Batch) -> Tensor:
        """Every row's outputs under each of several weights: [weights, rows, ...]."""
        if len(thetas) == 1:
            return self.at(thetas[0]).outputs(batch)[None]

        def under(named: Mapping[str, Tensor]) -> Tensor:
            return run_rows(self.program, _ManyWeights(), {**self._constants, **named}, batch, batch.inputs)[0]

        return torch.vmap(under)(self.layout.unflatten(thetas))[:, :, 0]

    def own_outputs_at(self, thetas: Tensor, batch: Batch) -> Tensor:
        """Each row's outputs under its own weights."""
        own = self.layout.unflatten(thetas)
        return run_checked(self.program, Execution(), self._constants, batch, batch.inputs, own)[:, 0]

    def trace(self, batch: Batch) -> "Trace":
        """Runs the batch so that per-row gradients can be taken."""
        recorder = Recorder(self.layout.layers, self.weights)
        # The general route: each row gets its own view of the parameter, and so its own gradient.
        own = {
            layer.weight: self.weights[layer.weight].expand(len(batch), *self.layout.shapes[layer.weight])
            for layer in self.layout.layers
            if not layer.fast
        }
        own = {name: view.detach().requires_grad_() for name, view in own.items()}
        outputs = run_checked(self.program, recorder, self.weights, batch, batch.inputs, own)[:, 0]
        return Trace(self.layout, outputs, recorder, own)

    def footprint(self, row: Batch) -> Footprint:
        """Measures a batch of one row, once for each shape."""
        shapes = tuple(x.shape for x in row.inputs)
        if shapes not in self._footprints:
            self._footprints[shapes] = self._measure(row)
        return self._footprints[shapes]

    def _measure(self, row: Batch) -> Footprint:
        counter = _Counter()
        result = run_checked(self.program, counter, self.weights, row, row.inputs)
        if result.shape[1:2] != (1,) or not result.is_floating_point() or not result.numel():
            raise InvalidArgument(
                f"the model must give floats with one entry for each row, but for one row it gave "
                f"{result.dtype} of shape {list(result.shape[1:])}"
            )
        trace = self.trace(row)
        terms = trace.gradients(torch.ones_like(trace.outputs)[:, None]).terms
        recorded = deltas = looked_up = largest = products = 0
        single = tuple(isinstance(term, Outer) and term.single for term in terms)
        for layer, term, is_single in zip(self.layout.layers, terms, single, strict=True):
            product, lookup = getattr(term, "product", term), getattr(term, "lookup", term)
            if isinstance(product, Outer):
                recorded += product.inputs.numel()
                deltas += product.deltas.numel()
                products += product.deltas.shape[3] * layer.size
            looked_up += lookup.deltas.numel() if isinstance(lookup, Lookup) else 0
            deltas += layer.size if isinstance(term, Whole) else 0
            if not is_single and not isinstance(term, Lookup):
                largest = max(largest, layer.size)
        inputs = sum(x.numel() for x in row.inputs)
        return Footprint(
            result.shape[2:],
            inputs,
            counter.elements,
            counter.products,
            recorded,
            deltas + looked_up,
            looked_up,
            largest,
            products,
            single,
        )

    def row_bytes(self, row: Batch, cotangents: int = 1, extra: int = 0) -> int:
        """The working memory for one row's gradients, plus `extra` elements."""
        size = self.footprint(row)
        each = 3 * size.deltas + 2 * size.largest_whole + 4 * size.output_shape.numel()
        shared = size.inputs + size.activations + 2 * size.recorded
        return self.theta.itemsize * (shared + cotangents * each + extra)

    def pass_bytes(self, row: Batch, copies: int = 1) -> int:
        """The working memory for `copies` ordinary forward and backward passes of one row."""
        size = self.footprint(row)
        return self.theta.itemsize * (size.inputs + copies * (2 * size.activations + 6 * size.output_shape.numel()))


class Trace:
    """A batch that has been run, ready for any number of backward passes."""

    def __init__(self, layout: Layout, outputs: Tensor, recorder: Recorder, own: dict[str, Tensor]) -> None:
        self._layout, self._live, self._records, self._own = layout, outputs, recorder.records, own
        self.outputs = outputs.detach()

    def gradients(self, cotangents: Tensor) -> Gradients:
        """For cotangents [rows, c, *outputs], the gradient of each one's product with its row's outputs."""
        return self._gradients([(self._live, cotangent) for cotangent in cotangents.unbind(1)])

    def gradients_of(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Gradients]:
        """Each row's value of a function of the outputs, and its gradient."""
        values = function(self._live)
        return values.detach(), self._gradients([(values, torch.ones_like(values))])

    def linear_inputs(self) -> list[Tensor]:
        """What each scored linear layer was first given, in the model's order: [rows, positions, width]."""
        firsts = (records[0] for records in self._records.values() if records)
        linear = (record.input for record in firsts if record.window is None and record.padding_id is None)
        return [x.reshape(len(x), -1, x.shape[-1]) for x in linear]

    def uses(self, cotangents: Tensor) -> Iterator[tuple[Layer, Outer | Lookup]]:
        """For one cotangent of each row, the gradient through each use of each fast layer."""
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
