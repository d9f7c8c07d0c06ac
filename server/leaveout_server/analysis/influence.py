"""Which training rows drove a measure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.question import UNSEEN, QueryBatch, Question
from leaveout_server.index.base import Select, top_of
from leaveout_server.index.live import scores_along, token_scores
from leaveout_server.model.autograd import by_row

NO_GRADIENT = "the measure has no finite gradient for this query"


@dataclass(frozen=True)
class Options:
    top_k: int | None  # None asks for every score
    select: Select
    candidates: Tensor | None
    refine: int
    tokens: bool
    exhaustive: bool = False


@dataclass(frozen=True)
class Solves:
    residuals: list[float]
    steps: list[int]
    converged: list[bool]


@dataclass(frozen=True)
class Influences:
    """The results for a batch of queries, on the host."""

    values: list[float]
    targets: np.ndarray | None
    rows: np.ndarray | None
    scores: np.ndarray
    rescored: Sequence[int]
    certain: Sequence[int]
    solves: Solves | None
    token_scores: np.ndarray | None
    undefined: dict[int, str]

    def __len__(self) -> int:
        return len(self.values)

    def part(self, start: int, stop: int) -> "Influences":
        """The results for those queries, without solves or token scores."""
        targets, rows = (None if x is None else x[start:stop] for x in (self.targets, self.rows))
        undefined = {query - start: reason for query, reason in self.undefined.items() if start <= query < stop}
        scores, rescored, certain = self.scores[start:stop], self.rescored[start:stop], self.certain[start:stop]
        return Influences(self.values[start:stop], targets, rows, scores, rescored, certain, None, None, undefined)


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def marked(reasons: Mapping[str, Tensor], keys: np.ndarray, *values: Tensor) -> tuple[dict[int, str], list[Tensor]]:
    """Each key's last reason that applies, and the values with NaN wherever one does."""
    undefined, results = dict[int, str](), list(values)
    for reason, applies in reasons.items():
        undefined |= dict.fromkeys(keys[to_host(applies)].tolist(), reason)
        results = [x.masked_fill(by_row(applies, x), torch.nan) for x in results]
    return undefined, results


def influence(engine: Engine, question: Question, options: Options) -> Iterator[Influences]:
    """score(F, i) = (wᵢ/n) ∇Fᵀ H⁻¹ ∇ℓᵢ, for each query's measure F and every candidate or the top ones."""
    fit, candidates = engine.fit, options.candidates
    objective = fit.objective
    count = len(objective.rows) if candidates is None else len(candidates)
    top_k = None if options.top_k is None else min(options.top_k, count)

    def work(queries: QueryBatch) -> Influences:
        top = solves = directions = by_token = None
        if options.refine:
            solution = fit.refine(queries.gradients.flat()[:, 0], options.refine)
            solves = Solves(solution.residuals.tolist(), solution.steps.tolist(), solution.converged.tolist())
            directions = solution.vectors
            scores = scores_along(objective, directions, candidates)
            if objective.coupling:
                scores = scores + objective.coupling.scores(directions, candidates)
        elif top_k is None or options.exhaustive:
            scores = engine.index.scores(queries.gradients, candidates)
        else:
            top = engine.index.top(queries.gradients, candidates, top_k, options.select)

        if top is None and top_k is not None:
            top = top_of(scores, top_k, options.select)
        rows = None
        if top is not None:
            scores, rows = (
                top.scores,
                to_host(top.places if candidates is None else candidates[top.places.cpu()]),
            )
        if options.tokens and rows is not None:
            if directions is None:
                directions = fit.inverse.solve_rows(queries.gradients, objective.network.layout)[:, 0]
            pairs = zip(directions, torch.from_numpy(rows), strict=True)
            by_token = to_host(torch.stack([token_scores(objective, *pair) for pair in pairs]))
        found = to_host(scores).astype(np.float64)
        undefined = dict.fromkeys(np.flatnonzero(~np.isfinite(found).all(1)).tolist(), NO_GRADIENT)
        if fit.inverse.singular:
            unseen = fit.inverse.unseen(queries.gradients.flat()[:, 0])
            undefined |= dict.fromkeys(torch.nonzero(unseen)[:, 0].tolist(), UNSEEN)
        if undefined:
            found[list(undefined)] = np.nan
            if by_token is not None:
                by_token[list(undefined)] = np.nan
        targets = None if queries.targets is None else to_host(queries.targets)
        rescored = top.rescored if top else [count] * len(queries)
        certain = top.certain(options.select) if top else [0] * len(queries)
        certain = [0 if query in undefined else own for query, own in enumerate(certain)]
        return Influences(queries.values.tolist(), targets, rows, found, rescored, certain, solves, by_token, undefined)

    vectors = 10 if options.refine else 2
    return question.map(work, objective.theta.itemsize * (vectors * len(objective.theta) + 4 * count))
