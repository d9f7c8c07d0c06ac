"""Ground truth for the accuracy benchmarks: models retrained on random subsets of the rows."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import rankdata

from cases.case import GROUP, cached, losses, margins
from cases.recipes import TUNING, Recipe


@dataclass(frozen=True)
class Truth:
    """One line for each subset, averaged over its retrainings."""

    kept: np.ndarray  # [subsets, rows], true where the row was trained on
    query_margins: np.ndarray  # [subsets, queries]
    train_losses: np.ndarray  # [subsets, rows], kept or not

    def lds(self, scores: np.ndarray) -> float:
        """The linear datamodeling score of margin scores [queries, rows]: the mean Spearman correlation."""
        predicted = centred(rankdata(~self.kept @ scores.T, axis=0))
        actual = centred(rankdata(self.query_margins, axis=0))
        norms = np.linalg.norm(predicted, axis=0) * np.linalg.norm(actual, axis=0)
        return float(((predicted * actual).sum(0) / norms).mean())

    def slope(self, scores: np.ndarray) -> float:
        """The actual change in margin for each unit of predicted change, pooled over the queries.

        A row counts for more in a smaller training set, so exact scores of a well-determined model have a
        slope of 1 / (share of rows kept): 2 on halves, 1.1 on `nine_tenths`.
        """
        predicted = centred(~self.kept @ scores.T)
        return float((predicted * centred(self.query_margins)).sum() / np.square(predicted).sum())


def centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(0)


def measure(recipe: Recipe, seed: int, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The queries' margins and all rows' losses, after training on the rows in `keep`."""
    model, (x, y), (query_x, query_y) = recipe.fit(seed, keep), recipe.train, recipe.queries
    return margins(model(query_x), query_y).detach().numpy(), losses(recipe.loss, model(x), y).detach().numpy()


def retrain(recipe: Recipe, share: float, subsets: int, repeats: int) -> Truth:
    rows, random = len(recipe.train[0]), np.random.default_rng(subsets)
    kept = np.stack([random.permutation(rows) < share * rows for _ in range(subsets)])

    def outcomes() -> list[np.ndarray]:
        # Every run has its own seed, and none has that of the explained model (0).
        runs = [measure(recipe, 1 + run, keep) for run, keep in enumerate(kept.repeat(repeats, 0))]
        return [np.reshape(values, (subsets, repeats, -1)).mean(1) for values in zip(*runs, strict=True)]

    return Truth(kept, *cached(f"{recipe.name}-{share}-{subsets}x{repeats}", outcomes))


def halves(recipe: Recipe) -> Truth:
    """The usual protocol of the linear datamodeling score, with fewer repeats for the tuning recipes."""
    return retrain(recipe, 0.5, subsets=64, repeats=3 if recipe.name in TUNING else 5)


def nine_tenths(recipe: Recipe) -> Truth:
    """Nearer to removing one row: too noisy for ranks, but the better test of the scores' size."""
    return retrain(recipe, 0.9, subsets=48, repeats=1)


def groups(recipe: Recipe, repeats: int = 12) -> tuple[list[np.ndarray], np.ndarray]:
    """Groups of rows, each the nearest to a query in its class, and every query's change in margin without it."""
    model, (x, y), (query_x, query_y) = recipe.trained().module, recipe.train, recipe.queries
    distances = torch.cdist(model(query_x[:6]), model(x)) + 1e6 * (query_y[:6, None] != y)
    chosen = list(distances.argsort(dim=1, stable=True)[:, :GROUP].numpy())
    keeps = [~np.isin(np.arange(len(y)), group) for group in [[], *chosen]]
    means = cached(
        f"{recipe.name}-groups-{repeats}",
        lambda: np.mean([[measure(recipe, 1000 + seed, keep)[0] for seed in range(repeats)] for keep in keeps], 1),
    )
    return chosen, means[1:] - means[0]
