"""Checks made on a network before anything is computed from it."""

import torch

from leaveout.errors import Internal, InvalidArgument
from leaveout_server.graph.execution import Execution
from leaveout_server.graph.losses import Loss
from leaveout_server.graph.network import Network, backward, run_rows
from leaveout_server.graph.rows import BLOCK_ROWS, Batch, Rows, seeded_normal


def largest_batch(network: Network, loss: Loss, rows: Rows) -> int:
    """1 for a graph that vmap cannot run, as when a size depends on the data."""
    outputs = network.outputs(rows.first)
    loss.check(outputs, rows.first)
    twice = rows.source.take(torch.zeros(2, dtype=torch.int64, device="cpu"))
    try:
        loss.values(run_rows(network.program, Execution(), network.weights, twice, twice.inputs)[0][:, 0], twice)
    except InvalidArgument:
        return 1
    return BLOCK_ROWS


def check_fast_route(network: Network, batch: Batch) -> None:
    """Compares each layer's recorded gradients with plain autograd."""
    trace = network.trace(batch)
    cotangents = seeded_normal(*trace.outputs.shape, like=trace.outputs)
    terms = trace.gradients(cotangents[:, None]).terms
    theta = network.theta.detach().requires_grad_()
    expected = backward(network.at(theta).outputs(batch), [theta], cotangents)[0]
    slack = torch.finfo(theta.dtype).eps ** 0.5
    floor = slack * expected.norm()
    for layer, term, truth in zip(network.layout.layers, terms, network.layout.matrices(expected), strict=True):
        if (term.whole().sum((0, 1)) - truth).norm() > 10 * slack * (truth.norm() + floor):
            raise Internal(f"the per-row gradients of {layer.weight!r} differ from autograd's; please report this")
