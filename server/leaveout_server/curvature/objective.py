"""The training objective R = Σ (w/n) loss + (l2/2)‖θ‖²: its value, its gradient and its rows' own."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from leaveout.v1.model_service_pb2 import CURVATURE_EXACT, Plan
from leaveout.wire.errors import InvalidArgument
from leaveout_server.curvature.coupling import Coupling, couple, evaluate
from leaveout_server.curvature.sharing import RankGroup, summed
from leaveout_server.model.autograd import backward, by_row
from leaveout_server.model.footprint import Footprint
from leaveout_server.model.gradients import Gradients
from leaveout_server.model.losses import Loss
from leaveout_server.model.network import Network
from leaveout_server.model.sums import Linearised, Sums
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.removed import kept
from leaveout_server.passes.rows import Rows
from leaveout_server.passes.seeded import seeded_signs


@dataclass(frozen=True)
class Objective:
    """The objective around `network`'s weights. `l2` has one entry for each parameter."""

    network: Network
    loss: Loss
    rows: Rows
    l2: Tensor
    plan: Plan = field(default_factory=Plan)
    ranks: RankGroup | None = None  # the ranks that share its passes, if there are several
    sums: Sums | None = None  # the loss of all rows together, if removing one changes what the others count for
    coupling: Coupling | None = None

    @property
    def theta(self) -> Tensor:
        return self.network.theta

    @property
    def exact(self) -> bool:
        return self.plan.curvature == CURVATURE_EXACT

    @property
    def footprint(self) -> Footprint:
        return self.network.footprint(self.rows.first)

    @property
    def rank(self) -> int:
        """The columns of one row's curvature root."""
        return self.loss.rank(self.footprint.output_shape)

    @property
    def pass_products(self) -> int:
        """Roughly, the multiplications in one forward pass over all rows."""
        size = self.footprint
        return len(self.rows) * max(size.forward, size.products, size.activations)

    def at(self, theta: Tensor) -> "Objective":
        return replace(self, network=self.network.at(theta))

    def linearised(self, coupled: bool = True) -> "Objective":
        """Takes the sums at these weights, which gives each row a loss of its own. Unless `coupled`, they are held."""
        if self.sums is None:
            return self
        (value,), _, (point,) = evaluate(self, self.theta[None], None)
        if not (value.isfinite() and point.isfinite().all()):
            raise InvalidArgument("the loss of all rows together, or its gradient, is NaN or infinite")
        loss = self.loss
        if not self.sums.is_reweighting:
            sums, multipliers = point.chunk(2)
            loss = Linearised(self.sums, loss.plain, sums, multipliers, value - multipliers @ sums)
        return (
            replace(self, loss=loss, coupling=couple(self, point)) if coupled else replace(self, loss=loss, sums=None)
        )

    def row_gradients(self, batch: Batch) -> Gradients:
        """The gradient of (w/n) loss for each row."""
        trace = self.network.trace(batch)
        return trace.gradients_of(lambda outputs: self.loss.values(outputs, batch) * batch.weights)[1]

    def root_gradients(self, batch: Batch, samples: int = 0, draw: int = 0) -> Gradients:
        """Gradients whose outer products sum to each row's unweighted Gauss-Newton matrix.

        With `samples`, that many random ones, which do so on average. Each `draw` gives others.
        """
        trace = self.network.trace(batch)
        if not samples:
            return trace.gradients(self.loss.roots(trace.outputs, batch))
        shape = (self.loss.rank(trace.outputs.shape[1:]), samples)
        signs = seeded_signs(self.rows.keys[batch.numbers] + (draw << 40), shape, trace.outputs)
        return trace.gradients(self.loss.root_product(trace.outputs, batch, signs.mT / samples**0.5))

    def weighted_roots(self, batch: Batch) -> Gradients:
        """As `root_gradients`, with each row's w/n included."""
        trace = self.network.trace(batch)
        roots = self.loss.roots(trace.outputs, batch)
        return trace.gradients(roots * by_row(batch.weights.sqrt(), roots))

    def loss_and_gradient(
        self, thetas: Tensor, removed: Tensor | None = None, numbers: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Σ (w/n) loss and its gradient at each of [r, parameters].

        The sum is over the rows `numbers`, less each one's line of `removed`.
        """
        values, gradients = self._loss_and_gradient(thetas, removed, numbers)
        return values, gradients

    @summed
    def _loss_and_gradient(self, thetas: Tensor, removed: Tensor | None, numbers: Tensor | None) -> list[Tensor]:
        def work(batch: Batch) -> tuple[Tensor, Tensor]:
            live = thetas.detach().requires_grad_()
            outputs = self.network.outputs_at(live, batch)
            losses = torch.vmap(lambda each: self.loss.values(each, batch))(outputs)
            if removed is not None:
                losses = torch.where(kept(removed, batch.numbers).to(losses.device), losses, 0)
            totals = losses @ batch.weights
            return totals.detach(), backward(totals, [live], torch.ones_like(totals))[0]

        return self.rows.sum(work, self.footprint.pass_bytes(len(thetas)), numbers)

    def value_and_gradient(self, thetas: Tensor, removed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """R and its gradient at each of [r, parameters], each without its line of `removed`."""
        values, gradients, *_ = (
            evaluate(self, thetas, removed) if self.sums else self.loss_and_gradient(thetas, removed)
        )
        pull = self.l2 * thetas
        return values + (pull * thetas).sum(1) / 2, gradients + pull
