"""Default settings against real retraining, beside kronfluence with its best damping chosen in hindsight."""

import numpy as np
import torch
from scipy.stats import spearmanr

import retraining
import tasks
from harness import data_folder, peer, served


def own_loss_changes(truth: retraining.Truth) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean loss when it was left out less that when it was kept, for rows left out at least twice."""
    out = ~truth.kept
    rows = np.flatnonzero(out.sum(0) >= 2)
    means = [(truth.train_losses * mask).sum(0)[rows] / mask.sum(0)[rows] for mask in (out, truth.kept)]
    return rows, means[0] - means[1]


def explained(predicted: np.ndarray, actual: np.ndarray) -> float:
    return 1 - np.square(predicted - actual).sum() / np.square(actual).sum()


def main() -> None:
    names = {"nargs": "+", "default": [*tasks.REPORT, *tasks.UNSEEN], "choices": [*tasks.REPORT, *tasks.UNSEEN]}
    arguments = data_folder(__doc__, tasks=names)
    torch.set_num_threads(1)
    print("task | curvature | LDS: ours, peer's, gain | slope on halves, on 90%: ours; peer's", end=" | ")
    print("own loss: rank, size (first_order's) | groups: R² (first_order's)")
    with served() as (client, _):
        for name in arguments.tasks:
            task = tasks.load(name, arguments.data)
            halves, tenths = retraining.halves(task), retraining.nine_tenths(task)
            peer("kronfluence_peer.py", "accuracy", name, "--data", arguments.data)
            with np.load(tasks.CACHE / f"{name}-kronfluence.npz") as by_damping:
                theirs = max(by_damping.values(), key=halves.lds)
            model = client.register(name, task.trained(), task.train, loss=task.loss, l2=task.l2)
            ours = model.scores(task.queries, measure="margin")

            rows, actual = own_loss_changes(tenths)
            own, plain = (
                (loo.loo_loss - loo.loss)[rows]
                for method in ("auto", "first_order")
                for loo in [model.leave_one_out(method=method)]
            )
            groups, changes = retraining.groups(task)
            joint, summed = (
                np.array([model.without(rows, task.queries, measure="margin", method=method).change for rows in groups])
                for method in ("auto", "first_order")
            )
            cells = [
                name,
                model.info.curvature,
                f"{halves.lds(ours):.3f}, {halves.lds(theirs):.3f}, {halves.lds(ours) / halves.lds(theirs) - 1:+.0%}",
                "; ".join(f"{halves.slope(scores):.2f}, {tenths.slope(scores):.2f}" for scores in (ours, theirs)),
                f"{spearmanr(own, actual)[0]:.2f}, {own.sum() / actual.sum():.2f} ({plain.sum() / actual.sum():.2f})",
                f"{explained(joint, changes):.2f} ({explained(summed, changes):.2f})",
            ]
            print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
