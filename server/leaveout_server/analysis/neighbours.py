"""Guesses each row's class from the other rows alone, by how the model sees them."""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.index.largest import largest
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.rows import Scheduler
from leaveout_server.passes.seeded import seeded_signs

FLOOR = 0.003  # added to an opinion's probabilities, so that it cannot rule a label out alone
_LAYERS, _ROWS_AT_ONCE = 4, 256
_FEWEST_VOTERS, _MOST_VOTERS, _MOST_NEIGHBOURS = 10, 16384, 200
_FEWEST_FEATURES, _MOST_FEATURES, _FEATURE_ELEMENTS = 64, 2048, 2**26


def _folded(x: Tensor, width: int) -> Tensor:
    """At most `width` columns. Adding columns up with random signs keeps angles on average."""
    if x.shape[1] <= width:
        return x
    signed = x * seeded_signs(torch.zeros(1, dtype=torch.int64, device="cpu"), x.shape[1:], x)
    return F.pad(signed, (0, -x.shape[1] % width)).unflatten(1, (-1, width)).sum(1)


def _features(objective: Objective) -> Tensor | None:
    """The inputs of a few layers, averaged over positions; and which tokens a row has, if their table is trained."""
    network, rows = objective.network, objective.rows
    tokens = not rows.first.inputs[0].is_floating_point() and any(layer.looked_up for layer in network.layout.layers)
    # A trained table memorises labels, and passes them on to the layers after pooling. The tokens cannot.
    layers = [at for at, x in enumerate(network.trace(rows.first).linear_inputs()) if x.shape[1] > 1 or not tokens]
    chosen = sorted({layers[step * (len(layers) - 1) // (_LAYERS - 1)] for step in range(_LAYERS) if layers})
    if not chosen and not tokens:
        return None
    width = max(_FEWEST_FEATURES, min(_FEATURE_ELEMENTS // len(rows), _MOST_FEATURES) // (len(chosen) + tokens))

    def work(batch: Batch) -> list[Tensor]:
        inputs, lengths, parts = network.trace(batch).linear_inputs(), rows.source.lengths, []
        for x in (inputs[at].float() for at in chosen):
            real = x.new_ones(x.shape[:2])
            if lengths is not None and x.shape[1] == batch.inputs[0].shape[1]:
                real = (torch.arange(x.shape[1], device="cpu") < lengths[batch.numbers, None]).to(x)
            parts.append(_folded((x * real[..., None]).sum(1) / real.sum(1, keepdim=True), width))
        if tokens:
            buckets = batch.inputs[0].reshape(len(batch), -1).long() % width
            bag = torch.zeros(len(batch), width, device=buckets.device)
            parts.append(bag.scatter_(1, buckets, 1.0))
        return parts

    parts = rows.collect(work, objective.footprint.row_bytes(extra=_MOST_FEATURES), stage="reading features")
    if network.is_linear and not tokens and parts[0].ne(0).float().mean() > 0.1:
        parts[0] = parts[0] / parts[0].std(0, correction=0).clamp_min(1e-30)  # a table's columns have any units
    if tokens:
        parts[-1] = F.normalize(parts[-1] * (len(rows) / parts[-1].sum(0).clamp_min(1)).log())
    return F.normalize(torch.cat([F.normalize(x - x.mean(0)) for x in parts], 1))


def _nearest(features: Tensor, voters: Tensor, places: Tensor, count: int, scheduler: Scheduler) -> Iterator[Tensor]:
    """In parts, the positions among `voters` of those nearest to the rows at `places`. No row votes for itself."""
    known, seats = features[voters], torch.full_like(features[:, 0], -1, dtype=torch.int64)
    seats[voters] = torch.arange(len(voters), device=voters.device)
    for some in places.split(_ROWS_AT_ONCE) if len(places) else ():
        scheduler.pause("asking neighbours", int(some[0]), len(features))
        likeness, own = features[some] @ known.mT, (seats[some] >= 0).nonzero()[:, 0]
        likeness[own, seats[some[own]]] = -2
        yield largest(likeness, count)


def _votes(nearest: Iterable[Tensor], ballots: Tensor) -> Tensor:
    """Σ ballot / (5 + rank) over each row's nearest voters, scaled to sum to 1."""

    def tally(some: Tensor) -> Tensor:
        weights = 1 / (5 + torch.arange(some.shape[1], device=ballots.device, dtype=ballots.dtype))
        return F.embedding_bag(some, ballots, mode="sum", per_sample_weights=weights.expand_as(some))

    return F.normalize(torch.cat([*map(tally, nearest)]), 1)


def _probe(features: Tensor, voters: Tensor, ballots: Tensor) -> Tensor:
    """Ridge regression on the voters, each predicted as if it were left out, at the penalty that predicts best."""
    prior, centred = ballots.mean(0), features - features[voters].mean(0)
    seen = centred[voters]
    # In float32 this can fail to converge when many columns are all zero.
    values, vectors = (part.to(seen) for part in torch.linalg.eigh((seen.mT @ seen).double()))
    seen, values = seen @ vectors, values.clamp_min(0)
    pulls, squares = seen.mT @ (ballots - prior), seen.square()

    def fitted(penalty: float) -> tuple[Tensor, Tensor]:
        gains = 1 / (values + penalty)
        weights, leverages = gains[:, None] * pulls, squares @ gains + 1 / len(seen)
        return weights, ballots - (ballots - prior - seen @ weights) / (1 - leverages[:, None])

    penalties = [(float(values.mean()) or 1) * 10 ** (step / 2) for step in range(-4, 5)]
    weights, left_out = min(map(fitted, penalties), key=lambda fit: float((fit[1] - ballots).square().sum()))
    guesses = (centred @ (vectors @ weights) + prior).index_copy_(0, voters, left_out)
    return F.normalize(guesses.clamp(0.1 / max(10, len(prior)), 1), 1)


def held_out_evidence(objective: Objective, labels: Tensor) -> list[Tensor]:
    """For binary labels [rows, labels], what the neighbours and the probe each add to the log-odds of a 1."""
    rows, features = objective.rows, _features(objective)
    voters = rows.sample(_MOST_VOTERS).to(labels.device)
    if features is None or len(voters) < _FEWEST_VOTERS:
        return []
    ballots = torch.cat([labels, 1 - labels], 1)[voters].to(features)
    everyone = torch.arange(len(rows), device=labels.device)
    nearest = _nearest(features, voters, everyone, min(_MOST_NEIGHBOURS, len(voters) // 4), rows.scheduler)

    def log_odds(shares: Tensor) -> Tensor:
        ones, zeros = (shares * labels.shape[1] + FLOOR).log().chunk(2, -1)
        return ones - zeros

    # Counted once by each opinion, a rare label's rarity would make every row that has it a suspect.
    prior = log_odds(ballots.mean(0) / labels.shape[1]) / 2
    return [log_odds(shares) - prior for shares in (_votes(nearest, ballots), _probe(features, voters, ballots))]


def held_out_guesses(objective: Objective, labels: Tensor, labelled: Tensor, classes: int) -> list[Tensor]:
    """Class probabilities by a vote of neighbours and by a linear probe; none if the model offers nothing to go by."""
    rows, features = objective.rows, _features(objective)
    voters = rows.sample(_MOST_VOTERS).to(labels.device)
    voters = voters[labelled[voters]]
    if features is None or len(voters) < _FEWEST_VOTERS:
        return []
    ballots = F.one_hot(labels[voters], classes).to(features)
    count = max(1, min(_MOST_NEIGHBOURS, len(voters) // (2 * classes)))
    among_voters = list(_nearest(features, voters, voters, count, rows.scheduler))
    # A voter whose own label its neighbours dispute counts for less.
    support = _votes(among_voters, ballots)
    trust = (3 * (support * ballots).sum(1) / support.amax(1)).clamp(0.03, 1).square()
    others = torch.ones_like(labelled).index_fill_(0, voters, False).nonzero()[:, 0]
    votes = _votes(
        chain(among_voters, _nearest(features, voters, others, count, rows.scheduler)), ballots * trust[:, None]
    )
    return [votes[torch.cat([voters, others]).argsort()], _probe(features, voters, ballots)]
