"""A trained model with its rows, as leaveout and every peer are given it."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CACHE = Path(__file__).parent.parent / ".cache"
ACCURACY_QUERIES, GROUP = 8, 50
Rows = tuple[Any, Tensor]  # the inputs are a tensor, or a dict of them


@dataclass(frozen=True)
class Case:
    name: str
    module: nn.Module
    loss: str
    l2: float | None
    train: Rows
    queries: Rows
    candidates: Rows | None = None
    estimator: Any = None  # what leaveout is given in place of the module
    scored: str | None = None  # a glob of the scored layers; by default, all parameters are scored
    large: bool = False
    device: str = "cpu"  # where the tools compute
    batch: int | None = None  # the peers' rows at a time

    @property
    def layers(self) -> dict[str, nn.Module]:
        return {
            name: layer
            for name, layer in self.module.named_modules()
            if type(layer).__name__ in ("Linear", "Conv2d", "Conv1D") and fnmatchcase(name, self.scored or "*")
        }

    @property
    def parameters(self) -> int:
        return sum(p.numel() for layer in self.layers.values() for p in layer.parameters())

    @property
    def options(self) -> dict[str, Any]:
        """Those of `Client.register`."""
        globs = {"parameters": [f"{layer}.*" for layer in self.layers]} if self.scored else {}
        return {} if self.estimator else {"loss": self.loss, "l2": self.l2, **globs}

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return losses(self.loss, outputs, targets)


def forward(module: nn.Module, inputs: Any) -> Tensor:
    outputs = module(**inputs) if isinstance(inputs, dict) else module(inputs)
    return getattr(outputs, "logits", outputs)


def losses(loss: str, outputs: Tensor, targets: Tensor) -> Tensor:
    """Each row's."""
    if loss == "causal_lm":
        tokens = F.cross_entropy(outputs[:, :-1].flatten(0, 1), targets[:, 1:].flatten(), reduction="none")
        return tokens.view(len(targets), -1).sum(1)
    if loss == "cross_entropy":
        return F.cross_entropy(outputs, targets, reduction="none")
    function = F.mse_loss if loss == "mse" else F.binary_cross_entropy_with_logits
    return function(outputs[..., 0], targets.reshape(outputs.shape[:-1]), reduction="none")


def margins(outputs: Tensor, targets: Tensor) -> Tensor:
    """The log-odds of the target class, or the output itself for regression."""
    if targets.is_floating_point():
        return outputs[:, 0]
    others = outputs.scatter(1, targets[:, None], -torch.inf)
    return outputs.gather(1, targets[:, None])[:, 0] - others.logsumexp(1)


def part(rows: Rows, which: slice | Tensor) -> Rows:
    x, y = rows
    return {name: each[which] for name, each in x.items()} if isinstance(x, dict) else x[which], y[which]


def linear_case(name: str, estimator: Any, train: Rows, *others: Rows) -> Case:
    """Fits a Ridge or a binary LogisticRegression, and copies it into a module for the peers."""
    estimator.fit(*(each.double().numpy() for each in train))
    module = nn.Sequential(nn.Linear(train[0].shape[1], 1))
    module[0].weight.data[:], module[0].bias.data[:] = map(torch.tensor, (estimator.coef_, estimator.intercept_))
    loss, l2 = (
        ("mse", 2 * estimator.alpha) if hasattr(estimator, "alpha") else ("binary_cross_entropy", 1 / estimator.C)
    )
    return Case(name, module, loss, l2 / len(train[1]), train, *others, estimator=estimator)


def cached(name: str, compute: Callable[[], Any]) -> Any:
    """Keeps weights and slow results in benchmarks/.cache. Delete that folder after changing a model or a peer."""
    path = CACHE / f"{name}.pt"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        torch.save(compute(), path)
    return torch.load(path, weights_only=False)
