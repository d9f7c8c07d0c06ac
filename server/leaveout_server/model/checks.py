"""Checks the fast gradient route against plain autograd before anything is computed from it."""

import torch

from leaveout.wire.errors import Internal, InvalidArgument
from leaveout_server.model.autograd import backward
from leaveout_server.model.losses import Loss
from leaveout_server.model.network import Network
from leaveout_server.passes.rows import BLOCK_ROWS, Rows
from leaveout_server.passes.seeded import seeded_normal


def largest_batch(network: Network, loss: Loss, rows: Rows) -> int:
    """The most rows to run together: 1 if the model fails or goes wrong in a batch, as when sizes depend on data."""
    loss.check(network.outputs(rows.first), rows.first)
    try:
        if _wrong_layer(network, loss, rows, [0, len(rows) - 1]) is None:
            return BLOCK_ROWS
    except InvalidArgument:
        pass
    if name := _wrong_layer(network, loss, rows, [0]):
        raise Internal(f"the per-row gradients of {name!r} differ from autograd's; please report this")
    return 1


def _wrong_layer(network: Network, loss: Loss, rows: Rows, chosen: list[int]) -> str | None:
    numbers = torch.tensor(chosen, device="cpu")
    batch = rows.source.take(numbers)
    trace = network.trace(batch)
    loss.check(trace.outputs, batch)
    cotangents = seeded_normal(*trace.outputs.shape, like=trace.outputs)
    terms = trace.gradients(cotangents[:, None]).terms

    theta = network.theta.detach().requires_grad_()
    live = network.at(theta)
    alone = torch.cat([live.outputs(rows.source.take(number)) for number in numbers.split(1)])
    expected = backward(alone, [theta], cotangents)[0]
    # In float32, another kernel's rounding can move an input across a ReLU's kink.
    slack = 1e-6 if theta.dtype == torch.float64 else 1e-2
    floor = slack * expected.norm()
    for layer, term, truth in zip(network.layout.layers, terms, network.layout.matrices(expected), strict=True):
        if (term.whole().sum((0, 1)) - truth).norm() > slack * (truth.norm() + floor):
            return layer.weight
    return None
