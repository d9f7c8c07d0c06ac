"""The fast gradient route: records each layer's input and output while a batch runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout_server.backends.graph.execution import Execution, Window
from leaveout_server.model.gradients import Lookup, Outer, Term, Tied, Whole
from leaveout_server.model.layout import Layer


@dataclass
class Record:
    """One use of a layer. Both tensors have a first axis that counts the rows."""

    input: Tensor
    output: Tensor
    window: Window | None = None
    padding_id: int | None = None  # set for a lookup


class _Expose(torch.autograd.Function):
    """Hands `keep` the whole batch's tensors from inside vmap, where code sees one row's."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, dims: Sequence[int | None], x: Tensor, y: Tensor, row: Tensor, keep: Callable[..., Tensor]
    ) -> tuple[Tensor, int]:
        # What all rows share, such as a position embedding, needs a gradient for each row.
        x, y = (
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in ((x, dims[0]), (y, dims[1]))
        )
        return keep(x, y), 0


class Recorder(Execution):
    def __init__(self, layers: Sequence[Layer], weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.records: dict[str, list[Record]] = {layer.weight: [] for layer in layers if layer.fast}
        self._by_weight = {id(weights[name]): records for name, records in self.records.items()}
        self.row: Tensor | None = None  # under vmap, any tensor that differs by row

    def _record(self, weight: Tensor, x: Tensor, y: Tensor, **details: Any) -> Tensor:
        records = self._by_weight.get(id(weight))
        if records is None:
            return y

        def keep(inputs: Tensor, outputs: Tensor) -> Tensor:
            if not outputs.requires_grad:
                outputs = outputs.detach().requires_grad_()
            records.append(Record(inputs.detach(), outputs, **details))
            return outputs

        return keep(x[None], y[None])[0] if self.row is None else _Expose.apply(x, y, self.row, keep)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
        return self._record(weight, x, super().linear(x, weight, bias, transposed))

    def convolution(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        return self._record(weight, x, super().convolution(x, weight, bias, window), window=window)

    def embedding(self, weight: Tensor, ids: Tensor, padding_id: int) -> Tensor:
        return self._record(weight, ids, super().embedding(weight, ids, padding_id), padding_id=padding_id)


def fast_term(layer: Layer, shape: torch.Size, records: Sequence[Record], deltas: Sequence[Tensor]) -> Term:
    """A layer's gradients from its uses and the gradients [b, c, ...] of their outputs."""
    terms = [term_of_use(layer, shape, *use) for use in zip(records, deltas, strict=True)]
    products = [term for term in terms if isinstance(term, Outer)]
    lookups = [term for term in terms if isinstance(term, Lookup)]
    if products:
        product = Outer(_join([p.deltas for p in products], 3), _join([p.inputs for p in products], 3))
        if not lookups:
            return product
    lookup = Lookup(_join([p.ids for p in lookups], 1), _join([p.deltas for p in lookups], 3), layer.outputs)
    return Tied(product, lookup) if products else lookup


def term_of_use(layer: Layer, shape: torch.Size, record: Record, delta: Tensor) -> Outer | Lookup:
    return _product(layer, shape, record, delta) if record.padding_id is None else _lookup(layer, record, delta)


def general_term(layer: Layer, gradient: Tensor) -> Term:
    return Whole(gradient.reshape(*gradient.shape[:2], *layer.shape))


def _join(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _lookup(layer: Layer, record: Record, delta: Tensor) -> Lookup:
    ids = record.input.reshape(len(delta), -1).long()
    delta = delta.reshape(*delta.shape[:2], 1, -1, layer.inputs)
    if record.padding_id is not None and record.padding_id >= 0:
        delta = delta * ids.ne(record.padding_id)[:, None, None, :, None]
    return Lookup(ids, delta, layer.outputs)


def _product(layer: Layer, shape: torch.Size, record: Record, delta: Tensor) -> Outer:
    rows, cotangents = delta.shape[:2]
    width = layer.inputs - bool(layer.bias)
    if record.window is None:
        inputs = _with_ones(record.input.reshape(rows, 1, 1, -1, width), 1, layer)
        delta = delta.reshape(rows, cotangents, 1, -1, layer.outputs)
    else:
        patches = _patches(record.input, shape[2:], record.window)
        inputs = _with_ones(patches, len(shape) - 1, layer).reshape(rows, 1, layer.groups, -1, layer.inputs)
        delta = delta.reshape(rows, cotangents, delta.shape[2], layer.groups, layer.outputs, -1)
        delta = delta.permute(0, 1, 3, 2, 5, 4).flatten(3, 4)
    return Outer(delta, inputs)


def _with_ones(x: Tensor, axes: int, layer: Layer) -> Tensor:
    """Joins the last `axes`, and appends the bias's input, in one copy."""
    if not layer.bias:
        return x.flatten(-axes)
    joined = x.new_empty(*x.shape[:-axes], layer.inputs)
    joined[..., :-1].unflatten(-1, x.shape[-axes:]).copy_(x)
    joined[..., -1] = 1
    return joined


def _patches(x: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """[rows, images, channels, *space] as [rows, groups, images, *positions, channels, *kernel]."""
    x = F.pad(x, [side for pad in reversed(window.padding) for side in (pad, pad)])
    for axis, (size, stride, gap) in enumerate(zip(kernel, window.stride, window.dilation, strict=True)):
        x = x.unfold(3 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
    x = x.unflatten(2, (window.groups, -1))
    axes = len(kernel)
    return x.permute(0, 2, 1, *range(4, 4 + axes), 3, *range(4 + axes, 4 + 2 * axes))
