"""The memory and arithmetic that one row takes."""

from torch import Tensor

from leaveout_server.model.gradients import Gradients, Lookup, Outer, Whole
from leaveout_server.model.layout import Layout
from leaveout_server.passes.batches import Batch


class Footprint:
    def __init__(
        self, layout: Layout, row: Batch, outputs: Tensor, gradients: Gradients, activations: int, forward: int
    ) -> None:
        self.output_shape, self.outputs, self._itemsize = outputs.shape[1:], outputs.numel(), outputs.itemsize
        self._inputs, self.activations = sum(x.numel() for x in row.inputs), activations
        self.forward = forward  # multiplications in its linear and convolution layers, frozen ones included
        self.products = 0  # multiplications to form the gradient
        # For each layer, whether its gradient is one outer product.
        self.single = tuple(isinstance(term, Outer) and term.single for term in gradients.terms)
        # Elements: of layers' inputs, which all cotangents share; of their output gradients, for each cotangent; of
        # the part of those in embedding tables; and of the largest layer whose whole gradient has to be formed.
        self._recorded = self._deltas = self._looked_up = self._largest_whole = 0
        for layer, term, single in zip(layout.layers, gradients.terms, self.single, strict=True):
            product, lookup = getattr(term, "product", term), getattr(term, "lookup", term)
            if isinstance(product, Outer):
                self._recorded += product.inputs.numel()
                self._deltas += product.deltas.numel()
                self.products += product.deltas.shape[3] * layer.size
            self._looked_up += lookup.deltas.numel() if isinstance(lookup, Lookup) else 0
            self._deltas += layer.size if isinstance(term, Whole) else 0
            if not single and not isinstance(term, Lookup):
                self._largest_whole = max(self._largest_whole, layer.size)
        self._deltas += self._looked_up

    def row_bytes(self, cotangents: int = 1, extra: int = 0) -> int:
        """The working memory for one row's gradients, plus `extra` elements."""
        each = 3 * self._deltas + 2 * self._largest_whole + 4 * self.outputs
        return self._itemsize * (self._inputs + self.activations + 2 * self._recorded + cotangents * each + extra)

    def dot_bytes(self, cotangents: int, directions: int) -> int:
        """For products of a row's gradients with that many directions, which may each be applied to its inputs."""
        copies = directions if any(self.single) else min(2 * cotangents, directions)
        return self.row_bytes(cotangents, copies * self._deltas + directions * self._looked_up)

    def pass_bytes(self, copies: int = 1) -> int:
        """For `copies` ordinary forward and backward passes of one row."""
        return self._itemsize * (self._inputs + copies * (2 * self.activations + 6 * self.outputs))
