"""`validate` against retraining from scratch, and on set-ups that are wrong on purpose."""

import numpy as np
import torch

import leaveout
from cases.case import part
from cases.recipes import RECIPES, Recipe
from harness import options, print_table, served, some_of
from retraining import centred, measure

QUERIES = 64


def column(client: leaveout.Client, recipe: Recipe) -> dict[str, str]:
    case, (x, y), queries = recipe.trained(), recipe.train, part(recipe.queries, slice(QUERIES))
    found = client.register(case.name, case.module, case.train, **case.options).validate(queries)
    # From scratch without the very same groups, with the seed that the model had.
    real = np.array([measure(recipe, 0, ~np.isin(np.arange(len(y)), group))[0][:QUERIES] for group in found.groups])
    real, predicted, actual = (centred(values).ravel() for values in (real, found.predicted, found.actual))
    slope = predicted @ real / (predicted @ predicted)
    wrong = {
        "its labels in another order": ((x, y[torch.randperm(len(y))]), {}),
        "a damping of 1e-8": (case.train, {"l2": 0.0, "damping": 1e-8}),
        "a damping of 100": (case.train, {"damping": 100.0}),
    }
    cells = {
        "Mark": found.mark,
        "Correlation and slope": f"{found.correlation:.2f}, {found.slope:.2f}",
        "The same, from scratch": f"{np.corrcoef(predicted, real)[0, 1]:.2f}, {slope:.2f}",
        "The two kinds of refit correlate by": f"{np.corrcoef(actual, real)[0, 1]:.2f}",
    }
    for fault, (train, settings) in wrong.items():
        model = client.register("wrong", case.module, train, **case.options | settings)
        cells[f"Mark, with {fault}"] = model.validate(queries, groups=6).mark
    return cells


def main() -> None:
    arguments = options(__doc__, cases=some_of(RECIPES, ("fashion_mlp", "text", "lending")))
    with served() as (client, _):
        print_table("Model", {name: column(client, RECIPES[name](arguments.data)) for name in arguments.cases})


if __name__ == "__main__":
    main()
