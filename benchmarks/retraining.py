"""Ground truth for the accuracy benchmark: models retrained on random subsets of the rows.

    python benchmarks/retraining.py --data FOLDER mlp cnn text

Results are cached in benchmarks/.cache; delete it after changing a task.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import rankdata

import tasks


@dataclass(frozen=True)
class Truth:
    """One line for each subset, averaged over its retrainings."""

    kept: np.ndarray  # [subsets, rows], true where the row was trained on
    query_margins: np.ndarray  # [subsets, queries]
    query_losses: np.ndarray
    train_margins: np.ndarray  # [subsets, rows], kept or not
    train_losses: np.ndarray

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


def measure(task: tasks.Task, model: torch.nn.Module) -> list[np.ndarray]:
    with torch.no_grad():
        pairs = [(model(x), y) for x, y in (task.queries, task.train)]
    return [of(*pair).numpy() for pair in pairs for of in (task.margins, task.losses)]


def retrain(task: tasks.Task, share: float, subsets: int, repeats: int) -> Truth:
    path = tasks.CACHE / f"{task.name}-{share}-{subsets}x{repeats}.npz"
    if not path.exists():
        rows = len(task.train[0])
        random = np.random.default_rng(subsets)
        kept = np.stack([random.permutation(rows) < share * rows for _ in range(subsets)])
        # Every run has its own seed, and none has that of the explained model (0).
        seeds = 1 + np.arange(subsets * repeats).reshape(subsets, repeats)
        means = []
        for keep, own in zip(kept, seeds.tolist(), strict=True):
            runs = [measure(task, task.fit(seed, keep)) for seed in own]
            means.append([np.mean(values, axis=0) for values in zip(*runs, strict=True)])
        tasks.CACHE.mkdir(exist_ok=True)
        np.savez(path, kept, *map(np.stack, zip(*means, strict=True)))
    with np.load(path) as file:
        return Truth(*file.values())


def halves(task: tasks.Task) -> Truth:
    """The usual protocol of the linear datamodeling score, with fewer repeats for the tuning tasks."""
    return retrain(task, 0.5, subsets=64, repeats=3 if task.name in tasks.TUNING else 5)


def nine_tenths(task: tasks.Task) -> Truth:
    """Nearer to removing one row: too noisy for ranks, but the better test of the scores' size."""
    return retrain(task, 0.9, subsets=48, repeats=1)


def groups(task: tasks.Task, repeats: int = 12) -> tuple[list[np.ndarray], np.ndarray]:
    """Groups of 50 rows, each the nearest to a query in its class, and every query's change in margin without it."""
    (x, y), (query_x, query_y) = task.train, task.queries
    with torch.no_grad():
        distances = torch.cdist(task.trained()(query_x[:6]), task.trained()(x)) + 1e6 * (query_y[:6, None] != y)
    chosen = list(distances.argsort(dim=1, stable=True)[:, :50].numpy())
    path = tasks.CACHE / f"{task.name}-groups-{repeats}.npy"
    if not path.exists():
        keeps = [~np.isin(np.arange(len(y)), group) for group in [[], *chosen]]
        runs = [[measure(task, task.fit(1000 + seed, keep))[0] for seed in range(repeats)] for keep in keeps]
        np.save(path, np.mean(runs, axis=1))
    margins = np.load(path)
    return chosen, margins[1:] - margins[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Retrain tasks on random subsets, and cache the results.")
    parser.add_argument("names", nargs="+", choices=tasks.TASKS)
    parser.add_argument("--data", required=True, help="the folder of data sets")
    arguments = parser.parse_args()
    # These models are too small to gain from threads, and one thread makes the sums reproducible.
    torch.set_num_threads(1)
    for name in arguments.names:
        task = tasks.load(name, arguments.data)
        task.trained()
        halves(task)
        nine_tenths(task)
        groups(task)
        print(f"{name}: done", flush=True)


if __name__ == "__main__":
    main()
