"""With a tenth of the labels flipped: how many the first tenth of each ranking holds, and what dropping it does."""

from pathlib import Path

import numpy as np
import torch

import tasks
from harness import data_folder, peer, report, served, timed

SEEDS = (0, 1)  # the method was chosen with another
RETRAININGS = 2


def accuracy(task: tasks.Task, test: tasks.Rows, keep: np.ndarray | None) -> float:
    models = [task.fit(1 + seed, keep) for seed in range(RETRAININGS)]
    return np.mean([float((model(test[0]).argmax(1) == test[1]).float().mean()) for model in models])


def held_out(name: str, data: Path) -> tasks.Rows:
    """More rows than the task's queries, as accuracy needs them."""
    tasks.QUERIES, usual = 2000 if name == "mlp" else 1000, tasks.QUERIES
    rows, tasks.QUERIES = tasks.load(name, data).queries, usual
    return rows


def main() -> None:
    data = data_folder(__doc__).data
    for name in ("mlp", "text", "credit"):
        clean, figures = tasks.load(name, data), []
        test = held_out(name, data)
        for seed in SEEDS:
            task, flipped = clean.with_flipped_labels(seed)
            network, (x, y) = task.trained(), task.train
            with served() as (client, _):
                model = client.register(name, network, task.train, loss=task.loss, l2=task.l2)
                seconds, found = timed(model.suspects, int(flipped.sum()))
            with torch.no_grad():
                by_loss = tasks.share_found(task.losses(network(x), y).numpy(), flipped)
            right = (found.suggested == clean.train[1].numpy()[found.rows])[flipped[found.rows]].mean()
            accuracies = [accuracy(task, test, keep) for keep in (None, ~np.isin(np.arange(len(y)), found.rows))]
            figures.append([flipped[found.rows].mean(), by_loss, right, seconds, *accuracies])
        ours, by_loss, right, seconds, before, after = np.mean(figures, 0)
        theirs = list(peer("suspects_peers.py", data, name, *SEEDS).values())
        best = {tool: np.mean([seed[tool] for seed in theirs], 0).max() for tool in theirs[0]} | {"loss": by_loss}
        others = ", ".join(f"{tool} {share:.1%}" for tool, share in best.items())
        enough = ours > max(best.values()) and (name != "mlp" or ours >= 0.85)
        report(f"{name}: flipped labels found, in {seconds:.1f} s", f"{ours:.1%} against {others}", "the most", enough)
        report("  Of those, given their true label", f"{right:.1%}")
        report(
            "  Test accuracy, retrained without the suspects", f"{before:.1%} to {after:.1%}", "a rise", after > before
        )


if __name__ == "__main__":
    main()
