"""bergson: EK-FAC, and an index of whole gradients. Its damping is a share of each layer's mean eigenvalue."""

import shutil
import tempfile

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


class Bergson(Scorer):
    def __init__(self, case: Case, damping: float) -> None:
        super().__init__(case, damping)
        self._folder = tempfile.mkdtemp()
        for each in (case.module, synthetic.tokenizer()):
            each.save_pretrained(f"{self._folder}/model")
        for name, (tokens, _) in (("train", case.train), ("candidates", case.candidates)):
            columns = {"input_ids": tokens.tolist(), "length": [tokens.shape[1]] * len(tokens)}
            datasets.Dataset.from_dict(columns).save_to_disk(f"{self._folder}/{name}")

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
        attributor, module = self._attributor("candidates") if rows else self._kept, self.case.module
        with attributor.trace(module.base_model, None) as found:
            self.case.losses(forward(module, queries[0]), queries[1]).sum().backward()
        return torch.zeros_like(found.scores).scatter_(1, found.indices, found.scores)


speed = Bergson.speed
