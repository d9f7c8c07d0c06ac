"""What every form of the inverse curvature offers."""

from torch import Tensor

from leaveout_server.graph.layout import Layout
from leaveout_server.graph.rows import Tensors
from leaveout_server.graph.terms import Gradients


class Inverse:
    exact = True
    singular = False
    precision = 0.0  # the relative error to expect of a solve

    def solve(self, vectors: Tensor) -> Tensor:
        """H⁻¹ times each of [..., parameters]."""
        raise NotImplementedError

    def solve_rows(self, gradients: Gradients, layout: Layout) -> Tensor:
        """H⁻¹ times each gradient: [rows, cotangents, parameters]."""
        return self.solve(gradients.flat())

    def rotate(self, gradients: Gradients) -> Gradients:
        """Gradients in the basis that this inverse is simplest in."""
        return gradients

    def solve_rotated(self, rotated: Gradients, layout: Layout) -> list[Tensor]:
        """H⁻¹ times rotated gradients of one cotangent, by layer, and still rotated."""
        return layout.matrices(self.solve_rows(rotated, layout)[:, 0])

    def unseen(self, vectors: Tensor) -> Tensor:
        """For each of [q, parameters], whether it reaches into a direction that the data never sees."""
        return vectors.new_zeros(len(vectors)).bool()

    def state(self) -> Tensors:
        raise NotImplementedError
