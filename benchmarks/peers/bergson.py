"""bergson: EK-FAC, and an index of whole gradients. Its damping is a share of each layer's mean eigenvalue."""

import shutil
import tempfile
from dataclasses import replace

import bergson
import datasets
import torch
from bergson.build import build
from bergson.config.config import HessianConfig
from bergson.hessians.hessian_approximations import approximate_hessians
from torch import Tensor

from cases import synthetic
from cases.case import Case, Rows, forward
from peers.base import Scorer
from timing import measured

_PROJECTION = 16  # of each side of a layer's gradient, as in its TrackStar pipeline


def _dataset(tokens: Tensor) -> datasets.Dataset:
    return datasets.Dataset.from_dict({"input_ids": tokens.tolist(), "length": [tokens.shape[1]] * len(tokens)})


def _scores(attributor: bergson.Attributor, case: Case, queries: Rows, layers: set[str] | None = None) -> Tensor:
    x, y = (each.to(case.device) for each in queries)
    with attributor.trace(case.module.base_model, None, modules=layers) as found:
        case.losses(forward(case.module, x), y).sum().backward()
    return torch.zeros_like(found.scores).scatter_(1, found.indices, found.scores)


class Bergson(Scorer):
    def __init__(self, case: Case, damping: float) -> None:
        super().__init__(case, damping)
        self._folder = tempfile.mkdtemp()
        for each in (case.module, synthetic.tokenizer()):
            each.save_pretrained(f"{self._folder}/model")
        for name, (tokens, _) in (("train", case.train), ("candidates", case.candidates)):
            _dataset(tokens).save_to_disk(f"{self._folder}/{name}")

    def _config(self, path: str, rows: str) -> bergson.IndexConfig:
        data = bergson.DataConfig(dataset=f"{self._folder}/{rows}")
        return bergson.IndexConfig(f"{self._folder}/{path}", model=f"{self._folder}/model", data=data, overwrite=True)

    def _attributor(self, rows: str) -> bergson.Attributor:
        shutil.rmtree(index := f"{self._folder}/{rows}-index", ignore_errors=True)
        build(self._config(f"{rows}-index", rows), bergson.PreprocessConfig())
        return bergson.Attributor(index, hessian_path=f"{self._folder}/ekfac", ev_correction=True)

    def fit(self) -> None:
        approximate_hessians(self._config("ekfac", "train"), HessianConfig("kfac", ev_correction=True))
        self._kept = self._attributor("train")

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        return _scores(self._attributor("candidates") if rows else self._kept, self.case, queries)


class Projected(Scorer):
    """For a large model, whose whole gradients would not fit: projected ones, with no curvature, in bf16 on a GPU."""

    def __init__(self, case: Case, damping: float | None) -> None:
        super().__init__(case, damping)
        case.module.to(case.device, torch.bfloat16 if case.device == "cuda" else torch.float32).requires_grad_(False)
        case.module.get_input_embeddings().requires_grad_(True)
        scored = set(case.layers.values())
        self._layers = {name for name, layer in case.module.base_model.named_modules() if layer in scored}
        self._rows = _dataset(case.train[0])

    def fit(self) -> None:
        config = bergson.IndexConfig(f"{tempfile.mkdtemp()}/index", projection_dim=_PROJECTION)
        processor, index = bergson.GradientProcessor(projection_dim=_PROJECTION), config.partial_run_path
        batches = [each.tolist() for each in torch.arange(len(self._rows)).split(self.batch)]
        given = self.case.module, self._rows, processor, config
        figure, _ = measured(
            lambda: bergson.collect_gradients(*given, batches=batches, target_modules=self._layers), once=True
        )
        self.figures["index"] = replace(figure, stored_bytes=(index / "gradients.bin").stat().st_size)
        self._kept = bergson.Attributor(index, self.case.device)

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        return _scores(self._kept, self.case, queries, self._layers)


def speed(warm_up: Case, case: Case, *more: object) -> object:
    return (Projected if case.large else Bergson).speed(warm_up, case, *more)
