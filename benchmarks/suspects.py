"""With a tenth of the labels flipped: how many the first tenth of each ranking holds, and what dropping it does."""

from functools import partial

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold

import leaveout
from cases.case import cached
from cases.recipes import RECIPES, UNSEEN_BY_SUSPECTS, Recipe
from harness import options, peer, print_table, served, some_of

SEEDS, FOLDS, RETRAININGS = (0, 1), 5, 2
DAMPINGS = [None, 1e-8, 1e-3, 1e-1]


def out_of_fold(recipe: Recipe) -> np.ndarray:
    """Each row's probabilities under a model that the same recipe trained on the other folds."""
    x, y = recipe.train
    chances = np.empty((len(y), int(y.max()) + 1))
    for _, held in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(y, y):
        model = recipe.fit(keep=~np.isin(np.arange(len(y)), held))
        chances[held] = model(x[held]).detach().double().softmax(1).numpy()
    return chances


def others_doubts(recipe: Recipe) -> dict[str, list[np.ndarray]]:
    """Each tool's scores, for each of its settings."""
    case, (x, y) = recipe.trained(), recipe.train
    return {
        "cleanlab": peer("cleanlab", "doubts", y.numpy(), out_of_fold(recipe)),
        "kronfluence": peer("kronfluence", "by_damping", case, DAMPINGS, None),
        "The model's own loss": [case.losses(case.module(x), y).detach().numpy()],
    }


def accuracy(recipe: Recipe, keep: np.ndarray | None) -> float:
    x, y = recipe.test
    return np.mean([(recipe.fit(1 + seed, keep)(x).argmax(1) == y).numpy() for seed in range(RETRAININGS)])


def shares(client: leaveout.Client, clean: Recipe, seed: int) -> dict[str, float | list[float]]:
    recipe, flipped = clean.with_flipped_labels(seed)
    case, count = recipe.trained(), int(flipped.sum())
    found = client.register(clean.name, case.module, case.train, **case.options).suspects(count)
    others = cached(f"{recipe.name}-doubts", partial(others_doubts, recipe))
    right = found.suggested == clean.train[1].numpy()[found.rows]
    return {
        "`suspects`": flipped[found.rows].mean(),
        **{tool: [flipped[np.argsort(-x)[:count]].mean() for x in scores] for tool, scores in others.items()},
        "Of those that `suspects` found, given their true label": right[flipped[found.rows]].mean(),
        "Test accuracy": accuracy(recipe, None),
        "The same, retrained without the suspects": accuracy(recipe, ~np.isin(np.arange(len(flipped)), found.rows)),
    }


def main() -> None:
    arguments, columns = options(__doc__, cases=some_of(RECIPES, UNSEEN_BY_SUSPECTS)), {}
    torch.set_num_threads(1)  # which makes training reproducible
    with served() as (client, _):
        for name in arguments.cases:
            draws = [shares(client, RECIPES[name](arguments.data), seed) for seed in SEEDS]
            # A peer gets its best setting in hindsight.
            columns[name] = {line: f"{np.mean([draw[line] for draw in draws], 0).max():.1%}" for line in draws[0]}
    print_table("Flipped labels found", columns)


if __name__ == "__main__":
    main()
