"""One layer's per-row gradients, in whichever form is cheapest to hold.

Axes: b rows, c cotangents (several gradients of each row), g groups, t positions, o outputs, i inputs,
q directions. A basis is [g, size, size] with eigenvectors as columns; None is the identity.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Basis = Tensor | None
_PIECE_ELEMENTS = 2**21
_CACHED_ELEMENTS = 2**19


class Term:
    """One layer's gradients. These methods form the whole gradient; subclasses avoid that where they can."""

    deltas: Tensor

    @property
    def counts(self) -> torch.Size:
        return self.deltas.shape[:2]

    def whole(self) -> Tensor:
        """[b, c, g, o, i]"""
        raise NotImplementedError

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """The whole gradient, a few rows at a time."""
        yield slice(None), self.whole()

    def for_reuse(self) -> "Term":
        """The same gradients, formed once if each use would form them again."""
        return self

    def rotated(self, output_basis: Basis, input_basis: Basis) -> "Term":
        raise NotImplementedError

    def output_moment(self, weights: Tensor) -> Tensor:
        """The weighted Kronecker factor of the output side, up to scale: [g, o, o]."""
        return _moment(self.whole().mT, weights)

    def input_moment(self, weights: Tensor) -> Tensor:
        return _moment(self.whole(), weights)

    def squares(self, weights: Tensor) -> Tensor:
        """The sum over rows and cotangents of the weighted squared gradient: [g, o, i]."""
        sums = None
        for rows, whole in self.pieces():
            each, squares = weights[rows].repeat_interleave(whole.shape[1]), whole.square().flatten(2).flatten(0, 1)
            sums = each @ squares if sums is None else sums.addmv_(squares.mT, each)
        assert sums is not None
        return sums.reshape(whole.shape[2:])

    def dot(self, directions: Tensor) -> Tensor:
        """Products with [q, g, o, i]: [b, c, q]."""
        return self.whole().flatten(2) @ directions.flatten(1).mT

    def products_with_first(self, scale: Tensor) -> Tensor:
        """The sum of `scale` [g, o, i] times each gradient times its row's first: [b, c]."""
        flat = self.whole().flatten(2)
        return (flat @ (flat[:, 0] * scale.flatten())[:, :, None])[:, :, 0]

    def fold_into(self, buckets: Tensor, scale: Tensor, start: int) -> Tensor:
        """Adds element j of the first gradient times `scale` to bucket `start` + j of [b, n], wrapping round.

        Returns the squared length of what was added, before folding.
        """
        width, squares = buckets.shape[1], []
        for rows, whole in self.pieces():
            flat, at = (whole[:, 0] * scale).flatten(1), start
            squares.append(torch.linalg.vector_norm(flat, dim=1).square())
            while flat.shape[1]:
                piece, flat = flat[:, : width - at], flat[:, width - at :]
                buckets[rows, at : at + piece.shape[1]] += piece
                at = 0
        return torch.cat(squares)

    def times(self, matrix: Tensor) -> Tensor:
        """The flattened gradient times [g·o·i, e]: [b, c, e]."""
        return self.whole().flatten(2) @ matrix

    def transposed_times(self, other: Tensor) -> Tensor:
        """The sum over rows and cotangents of the flattened gradient times [b, c, e]: [g·o·i, e]."""
        return self.whole().flatten(2).flatten(0, 1).mT @ other.flatten(0, 1)


@dataclass(frozen=True)
class Whole(Term):
    value: Tensor

    @property
    def counts(self) -> torch.Size:
        return self.value.shape[:2]

    def whole(self) -> Tensor:
        return self.value

    def rotated(self, output_basis: Basis, input_basis: Basis) -> "Whole":
        turned = _turn(self.value, input_basis)
        return Whole(turned if output_basis is None else output_basis.mT @ turned)


@dataclass(frozen=True)
class Outer(Term):
    """The sum over positions of `deltas` [b, c, g, t, o] times `inputs` [b, 1, g, t, i]."""

    deltas: Tensor
    inputs: Tensor

    @property
    def single(self) -> bool:
        """Whether each row's gradient is one outer product."""
        return self.deltas.shape[2] == self.deltas.shape[3] == 1

    def factors(self) -> tuple[Tensor, Tensor]:
        """For a single product: [b, c, o] and [b, i]."""
        return self.deltas.flatten(2), self.inputs.flatten(1)

    def whole(self) -> Tensor:
        if self.deltas.shape[3] == 1:
            return self.deltas.mT * self.inputs
        if self.deltas.shape[1] == 1:
            return self.deltas.mT @ self.inputs
        return torch.einsum("bcgto,bgti->bcgoi", self.deltas, self.inputs[:, 0])

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        # On a CPU, gradients that leave its cache cost several times as much.
        count, cotangents, groups, _, outputs = self.deltas.shape
        size = max(1, _CACHED_ELEMENTS // (cotangents * groups * outputs * self.inputs.shape[4]))
        size = size if self.deltas.is_cpu else count
        for start in range(0, count, size):
            rows = slice(start, start + size)
            yield rows, Outer(self.deltas[rows], self.inputs[rows]).whole()

    def for_reuse(self) -> Term:
        return self if self.single else Whole(self.whole().contiguous())

    def rotated(self, output_basis: Basis, input_basis: Basis) -> Term:
        cotangents, _, positions, outputs = self.deltas.shape[1:]
        inputs = self.inputs.shape[-1]
        by_factors = positions * (cotangents * outputs**2 + inputs**2)
        if positions > 1 and cotangents * outputs * inputs * (outputs + inputs) < by_factors:
            return Whole(self.whole()).rotated(output_basis, input_basis)
        return Outer(_turn(self.deltas, output_basis), _turn(self.inputs, input_basis))

    def output_moment(self, weights: Tensor) -> Tensor:
        return _moment(self.deltas, weights)

    def input_moment(self, weights: Tensor) -> Tensor:
        # Padding has inputs but no gradient, and must not shape the basis.
        if self.deltas.shape[3] == 1:
            return _moment(self.inputs, weights)
        return _moment(self.inputs * self.deltas.ne(0).any(-1, keepdim=True).any(1, keepdim=True), weights)

    def squares(self, weights: Tensor) -> Tensor:
        if not self.single:
            return super().squares(weights)
        deltas, inputs = self.factors()
        return ((deltas.square().sum(1) * weights[:, None]).mT @ inputs.square())[None]

    def dot(self, directions: Tensor) -> Tensor:
        cotangents, positions, count = self.deltas.shape[1], self.deltas.shape[3], len(directions)
        if self.single:
            deltas, inputs = self.factors()
            moved = (inputs @ directions.flatten(0, 2).mT).unflatten(1, (count, -1))
            return (moved * deltas).sum(2)[:, None] if cotangents == 1 else deltas @ moved.mT
        if positions * count >= cotangents * (positions + count):
            return super().dot(directions)
        moved = torch.einsum("bgti,qgoi->bqgto", self.inputs[:, 0], directions)
        return self.deltas.flatten(2) @ moved.flatten(2).mT

    def by_position(self, direction: Tensor) -> Tensor:
        """The first gradient's product with [g, o, i], split by position: [b, t]."""
        return ((self.inputs[:, 0] @ direction.mT) * self.deltas[:, 0]).sum((1, 3))

    def products_with_first(self, scale: Tensor) -> Tensor:
        if not self.single:
            return super().products_with_first(scale)
        deltas, inputs = self.factors()
        return torch.linalg.vecdot(deltas, (deltas[:, 0] * (inputs.square() @ scale[0].mT))[:, None])

    def times(self, matrix: Tensor) -> Tensor:
        if not self.single:
            return super().times(matrix)
        deltas, inputs = self.factors()
        first, *others = matrix.unflatten(0, (deltas.shape[2], -1))
        result = deltas[:, :, :1] * (inputs @ first)[:, None]
        for output, rows in enumerate(others, 1):
            result.addcmul_(deltas[:, :, output, None], (inputs @ rows)[:, None])
        return result

    def transposed_times(self, other: Tensor) -> Tensor:
        if not self.single:
            return super().transposed_times(other)
        deltas, inputs = self.factors()
        pieces = deltas.split(max(1, _PIECE_ELEMENTS // (len(other) * other.shape[2])), 2)
        products = [(inputs.mT @ (piece.mT @ other).flatten(1)).unflatten(1, (-1, other.shape[2])) for piece in pieces]
        return torch.cat([product.transpose(0, 1) for product in products]).flatten(0, 1)


@dataclass(frozen=True)
class Lookup(Term):
    """An embedding table's gradient: `deltas` [b, c, 1, t, i] added to the entries `ids` [b, t].

    Its output side is never rotated.
    """

    ids: Tensor
    deltas: Tensor
    entries: int

    def whole(self) -> Tensor:
        return self.added_to(self.deltas.new_zeros(*self.deltas.shape[:3], self.entries, self.deltas.shape[4]))

    def added_to(self, whole: Tensor) -> Tensor:
        return whole.scatter_add_(3, self.ids[:, None, None, :, None].expand_as(self.deltas), self.deltas.to(whole))

    def rotated(self, output_basis: Basis, input_basis: Basis) -> "Lookup":
        return Lookup(self.ids, _turn(self.deltas, input_basis), self.entries)

    def input_moment(self, weights: Tensor) -> Tensor:
        return _moment(self.deltas, weights)

    def _entry_totals(self) -> Tensor:
        """[b, c, t, i]: at each position, the whole gradient of the entry that it uses."""
        same = (self.ids[:, :, None] == self.ids[:, None, :]).to(self.deltas.dtype)
        return same[:, None] @ self.deltas[:, :, 0]

    def squares(self, weights: Tensor) -> Tensor:
        shares = ((self._entry_totals() * self.deltas[:, :, 0]).sum(1) * weights[:, None, None]).flatten(0, 1)
        table = shares.new_zeros(self.entries, shares.shape[1])
        return table.index_add_(0, self.ids.flatten(), shares).clamp_min_(0)[None]

    def dot(self, directions: Tensor) -> Tensor:
        return torch.einsum("bcti,qbti->bcq", self.deltas[:, :, 0], directions[:, 0][:, self.ids])

    def products_with_first(self, scale: Tensor) -> Tensor:
        return (self._entry_totals() * (self.deltas[:, 0, 0] * scale[0][self.ids])[:, None]).sum((2, 3))

    def by_position(self, direction: Tensor) -> Tensor:
        return torch.linalg.vecdot(self.deltas[:, 0, 0], direction[0][self.ids])

    def fold_into(self, buckets: Tensor, scale: Tensor, start: int) -> Tensor:
        scales, width = scale[0][self.ids], scale.shape[2]
        scaled = self.deltas[:, 0, 0] * scales
        places = start + self.ids[..., None] * width + torch.arange(width, device=scale.device)
        buckets.scatter_add_(1, places.flatten(1) % buckets.shape[1], scaled.flatten(1))
        return (self._entry_totals()[:, 0] * scales * scaled).sum((1, 2))

    def transposed_times(self, other: Tensor) -> Tensor:
        shares = torch.einsum("bcti,bce->btie", self.deltas[:, :, 0], other).flatten(0, 1)
        return shares.new_zeros(self.entries, *shares.shape[1:]).index_add_(0, self.ids.flatten(), shares).flatten(0, 1)


@dataclass(frozen=True)
class Tied(Term):
    """A table that is both looked up and multiplied by."""

    product: Outer
    lookup: Lookup

    @property
    def counts(self) -> torch.Size:
        return self.lookup.counts

    def whole(self) -> Tensor:
        return self.lookup.added_to(self.product.whole())

    def rotated(self, output_basis: Basis, input_basis: Basis) -> "Tied":
        product = Outer(self.product.deltas, _turn(self.product.inputs, input_basis))
        return Tied(product, self.lookup.rotated(None, input_basis))

    def input_moment(self, weights: Tensor) -> Tensor:
        sizes = self.product.deltas.square().sum((1, 4), keepdim=True).sqrt()
        return _moment(self.product.inputs * sizes, weights) + self.lookup.input_moment(weights)

    def dot(self, directions: Tensor) -> Tensor:
        return self.product.dot(directions) + self.lookup.dot(directions)


def _turn(x: Tensor, basis: Basis) -> Tensor:
    """The last axis of [b, c, g, t, size] in the given basis."""
    if basis is None:
        return x
    return x @ basis[0] if len(basis) == 1 else torch.einsum("bcgtj,gjk->bcgtk", x, basis)


def _moment(x: Tensor, weights: Tensor) -> Tensor:
    scaled = (x * weights.sqrt()[:, None, None, None, None]).movedim(2, 0).flatten(1, 3)
    return scaled.mT @ scaled


@dataclass(frozen=True)
class Gradients:
    """Per-row gradients of every layer, in the layout's order."""

    terms: Sequence[Term]

    @property
    def counts(self) -> torch.Size:
        """The numbers of rows and of cotangents."""
        return self.terms[0].counts

    def flat(self) -> Tensor:
        """[b, c, parameters]"""
        pieces = [term.whole().flatten(2) for term in self.terms]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2)

    def dot(self, directions: Sequence[Tensor]) -> Tensor:
        """Products with each layer's [q, g, o, i], summed over the layers: [b, c, q]."""
        return total([term.dot(part) for term, part in zip(self.terms, directions, strict=True)])


def total(parts: Sequence[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
