"""What every form of the inverse curvature offers."""

from torch import Tensor

from leaveout.v1.model_service_pb2 import Plan
from leaveout_server.model.gradients import Gradients
from leaveout_server.model.layout import Layout
from leaveout_server.passes.checkpoints import Tensors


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

    def solve_rotated(self, rotated: Gradients, layout: Layout) -> Tensor:
        """As `solve_rows`, for rotated gradients. The result is still rotated."""
        return self.solve_rows(rotated, layout)

    def unseen(self, vectors: Tensor) -> Tensor:
        """For each of [q, parameters], whether it reaches into a direction that the data never sees."""
        return vectors.new_zeros(len(vectors)).bool()

    def notes(self, plan: Plan, rows: int) -> list[str]:
        """How it was built, in words."""
        return []

    def state(self) -> Tensors:
        raise NotImplementedError
