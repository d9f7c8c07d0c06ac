"""Small models and rows that several test files use."""

import itertools

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn


class Constant(nn.Module):
    """The worked example's model: one parameter t, whatever the input."""

    def __init__(self, t=2.0):
        super().__init__()
        self.t = nn.Parameter(torch.tensor(t))

    def forward(self, x):
        return self.t.expand(len(x))


def constant_rows(*targets):
    return torch.zeros(len(targets), 1), torch.tensor(targets, dtype=torch.float32)


WORKED_ROWS, WORKED_QUERY, WORKED_SCORES = constant_rows(0, 1, 5), constant_rows(0), [[8 / 3, 4 / 3, -4]]


def regression(rows=40, columns=4, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    return x, x @ np.cos(np.arange(columns)) + 1 + random.normal(size=rows) / 2


def classification(rows=60, columns=4, classes=2, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    slopes = np.cos(np.arange(columns * classes) ** 2).reshape(columns, classes)
    return x, (x @ slopes + random.gumbel(size=(rows, classes))).argmax(1)


def logistic(**options):
    return LogisticRegression(**{"solver": "newton-cholesky", "tol": 1e-14, "max_iter": 500, **options})


def refitted(estimator, x, y, removed, weights=None):
    """A real refit."""
    kept = np.delete(np.arange(len(y)), removed)
    return clone(estimator).fit(x[kept], y[kept], sample_weight=None if weights is None else weights[kept])


def log_loss(classifier, x, y):
    logits = classifier.decision_function(x)
    logits = np.stack([np.zeros_like(logits), logits], 1) if logits.ndim == 1 else logits
    own = logits[np.arange(len(y)), np.searchsorted(classifier.classes_, y)]
    return np.logaddexp.reduce(logits - own[:, None], axis=1)


def mlp(*widths, activation=nn.Tanh):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def trained(module, x, y, steps=40):
    """Stopped early, as most networks are."""
    optimiser = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(torch.as_tensor(x).float()), torch.as_tensor(y)).backward()
        optimiser.step()
    return module


def loans(rows=200, seed=0):
    """A frame with text columns, empty cells, a rare category and a column that no model uses; and its labels."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "name": [f"borrower {row}" for row in range(rows)],
            "home": random.choice(["rent", "own", "parents", "boat"], rows, p=[0.45, 0.35, 0.17, 0.03]),
            "income": random.lognormal(4, 0.5, rows),
            "age": random.integers(18, 70, rows),
            "job": random.choice(["fixed", "freelance"], rows),
        },
        index=[f"L{seed}-{row}" for row in range(rows)],
    )
    merit = np.log(frame.income) - 4 + (frame.home == "own") + random.logistic(size=rows) / 2
    frame.loc[random.random(rows) < 0.1, "income"] = np.nan
    frame.loc[random.random(rows) < 0.1, "home"] = np.nan
    return frame, np.where(merit > 0.3, "good", "bad")


def loan_pipeline(**encoding):
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    words = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(**encoding))
    return make_pipeline(make_column_transformer((numbers, ["income", "age"]), (words, ["home", "job"])), logistic())
