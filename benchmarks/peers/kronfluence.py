"""kronfluence's EK-FAC."""

import tempfile
from dataclasses import replace

import kronfluence
import numpy as np
import torch
from kronfluence.utils.common.factor_arguments import all_low_precision_factor_arguments
from kronfluence.utils.common.score_arguments import all_low_precision_score_arguments
from kronfluence.utils.dataset import DataLoaderKwargs
from torch import Tensor, nn

from cases.case import Case, Rows, forward, margins
from peers.base import Batches, Scorer


class _OneHotLinear(nn.Module):
    """An embedding as a linear layer: kronfluence would otherwise leave its parameters out of the scores."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.linear = _linear(embedding.weight, None)

    def forward(self, tokens: Tensor) -> Tensor:
        one_hot = torch.zeros(*tokens.shape, self.linear.in_features)
        return self.linear(one_hot.scatter_(-1, tokens[..., None], 1.0))


def _linear(transposed: Tensor, bias: nn.Parameter | None) -> nn.Linear:
    layer = nn.Linear(*transposed.shape)
    layer.weight.data, layer.bias = transposed.data.T.contiguous(), bias
    return layer


class _Task(kronfluence.Task):
    def __init__(self, case: Case, margin: bool) -> None:
        self._case, self._margin, self._layers = case, margin, list(case.layers)

    def compute_train_loss(self, batch: Rows, model: nn.Module, sample: bool = False) -> Tensor:
        outputs, targets, loss = forward(model, batch[0]).float(), batch[1], self._case.loss
        if sample and loss == "mse":
            # With this variance, the squared gradient averages to the loss's second derivative.
            targets = torch.normal(outputs.detach(), 0.5**0.5)
        elif sample:
            drawn = torch.multinomial(outputs.detach().flatten(0, -2).softmax(1), 1).view(targets.shape)
            targets = (drawn.roll(1, 1) if loss == "causal_lm" else drawn).masked_fill(targets == -100, -100)
        return self._case.losses(outputs, targets).sum()

    def compute_measurement(self, batch: Rows, model: nn.Module) -> Tensor:
        return margins(model(batch[0]), batch[1]).sum() if self._margin else self.compute_train_loss(batch, model)

    def get_influence_tracked_modules(self) -> list[str]:
        return self._layers

    def get_attention_mask(self, batch: Rows) -> Tensor | dict[str, Tensor] | None:
        if isinstance(batch[0], dict):
            return batch[0].get("attention_mask")
        return {"embedding.linear": (batch[0] != 0).long()} if "embedding.linear" in self._layers else None


class Kronfluence(Scorer):
    def __init__(self, case: Case, damping: float | None, margin: bool = False, **factors: object) -> None:
        super().__init__(case, damping)
        for path, layer in list(case.module.named_modules()):
            if hasattr(layer, "nf"):  # GPT-2's transposed linear layers
                case.module.set_submodule(path, _linear(layer.weight, layer.bias))
            elif isinstance(layer, nn.Embedding) and not case.scored:
                case.module.set_submodule(path, _OneHotLinear(layer))
        task = _Task(case, margin)
        model, folder = kronfluence.prepare_model(case.module, task), tempfile.mkdtemp()
        on_cpu = case.device == "cpu"
        self._analyzer = kronfluence.Analyzer(case.name, model, task, cpu=on_cpu, disable_tqdm=True, output_dir=folder)
        self._analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=tuple))
        # It gets leaveout's economies: float32 eigenvectors, and for a large model a sample of the rows and bf16.
        sampled = {"covariance_max_examples": 512, "lambda_max_examples": 1024} if case.large else {}
        rough = torch.bfloat16 if case.large and torch.cpu._is_avx512_bf16_supported() else None
        fitting = kronfluence.FactorArguments() if on_cpu else all_low_precision_factor_arguments()
        self._scoring = kronfluence.ScoreArguments(amp_dtype=rough) if on_cpu else all_low_precision_score_arguments()
        self._factors = replace(fitting, **{"eigendecomposition_dtype": torch.float32} | sampled | factors)

    def _settings(self) -> dict[str, object]:
        scoring = replace(self._scoring, damping_factor=self.damping)
        return {"per_device_train_batch_size": self.batch, "score_args": scoring, "overwrite_output_dir": True}

    def fit(self) -> None:
        self._analyzer.fit_all_factors("ekfac", Batches(self.case.train), self.batch, factor_args=self._factors)

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        data = Batches(queries), Batches(rows or self.case.train)
        self._analyzer.compute_pairwise_scores("pairs", "ekfac", *data, len(queries[1]), **self._settings())
        return self._analyzer.load_pairwise_scores("pairs")["all_modules"]

    def self_influence(self) -> Tensor:
        self._analyzer.compute_self_scores("self", "ekfac", Batches(self.case.train), **self._settings())
        return self._analyzer.load_self_scores("self")["all_modules"]


def by_damping(case: Case, dampings: list[float | None], queries: Rows | None) -> list[np.ndarray]:
    """For each damping, the queries' margin scores, or without queries each row's self-influence.

    None is kronfluence's heuristic, a tenth of each layer's mean eigenvalue; 1e-8 is its default.
    """
    tool, found = Kronfluence(case, None, margin=True, eigendecomposition_dtype=torch.float64), []
    tool.fit()
    for tool.damping in dampings:
        found.append((tool.scores(queries) if queries else tool.self_influence()).numpy())
    return found


speed = Kronfluence.speed
