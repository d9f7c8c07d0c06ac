"""Default settings against real retraining, beside kronfluence with its best damping chosen in hindsight."""

import numpy as np
import torch
from scipy.stats import spearmanr

import leaveout
import retraining
from cases.case import cached
from cases.recipes import RECIPES, UNSEEN, Recipe
from harness import options, peer, print_table, served, some_of

DAMPINGS = [None, 1e-8, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0]
METHODS = ("auto", "first_order")


def own_loss_changes(truth: retraining.Truth) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean loss when it was left out less that when it was kept, for rows left out at least twice."""
    out = ~truth.kept
    rows = np.flatnonzero(out.sum(0) >= 2)
    means = [(truth.train_losses * mask).sum(0)[rows] / mask.sum(0)[rows] for mask in (out, truth.kept)]
    return rows, means[0] - means[1]


def explained(predicted: np.ndarray, actual: np.ndarray) -> float:
    return 1 - np.square(predicted - actual).sum() / np.square(actual).sum()


def column(client: leaveout.Client, recipe: Recipe) -> dict[str, str]:
    case, halves, tenths = recipe.trained(), retraining.halves(recipe), retraining.nine_tenths(recipe)
    by_damping = cached(
        f"{case.name}-kronfluence", lambda: peer("kronfluence", "by_damping", case, DAMPINGS, case.queries)
    )
    model = client.register(case.name, case.module, case.train, **case.options)
    scores = model.scores(case.queries, measure="margin")
    ours, theirs = halves.lds(scores), max(map(halves.lds, by_damping))

    rows, actual = own_loss_changes(tenths)
    own = [(loo.loo_loss - loo.loss)[rows] for loo in (model.leave_one_out(method=method) for method in METHODS)]
    groups, changes = retraining.groups(recipe)
    joint = [[model.without(x, case.queries, measure="margin", method=m).change for x in groups] for m in METHODS]
    return {
        "LDS": f"{ours:.3f}",
        "kronfluence's, and the gain": f"{theirs:.3f}: {ours / theirs - 1:+.0%}",
        "kronfluence's with its own heuristic damping": f"{halves.lds(by_damping[0]):.3f}",
        "Slope on halves, on 90%": f"{halves.slope(scores):.2f}, {tenths.slope(scores):.2f}",
        "A row's own loss change: rank correlation": f"{spearmanr(own[0], actual)[0]:.2f}",
        "Its size, predicted over actual": "{:.2f} ({:.2f})".format(*(x.sum() / actual.sum() for x in own)),
        "Groups of 50: R² of the margin changes": "{:.2f} ({:.2f})".format(*(explained(x, changes) for x in joint)),
    }


def main() -> None:
    arguments = options(__doc__, cases=some_of(RECIPES, UNSEEN))
    torch.set_num_threads(1)  # which makes training reproducible
    with served() as (client, _):
        print_table("Model", {name: column(client, RECIPES[name](arguments.data)) for name in arguments.cases})


if __name__ == "__main__":
    main()
