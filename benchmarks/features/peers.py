"""One peer on one case, in the peers' environment: PEER CASE SIZE DAMPING. Its last line is JSON.

Each has the fastest set-up that we found for it: large batches, no progress bars, frozen garbage collection, and the
training rows' gradients kept in memory wherever it can do that. `scores` is [queries, rows], up to scale.
"""

import gc
import json
import logging
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from features import cases
from features.cases import ACCURACY_QUERIES, Case, head
from features.timing import measured
from kronfluence_peer import Batches
from tasks import Rows

_MOST_KEPT_BYTES = 3e9


def _batch_rows(case: Case) -> int:
    return {"cnn": 128, "llama": 64, "mlp": 512}.get(case.name, 10_000)


def _loader(case: Case, rows: Rows) -> DataLoader:
    return DataLoader(Batches(*rows), _batch_rows(case), collate_fn=list)


class Kronfluence:
    def __init__(self, case: Case, damping: float, folder: str) -> None:
        import kronfluence
        from kronfluence.utils.dataset import DataLoaderKwargs

        class Loss(kronfluence.Task):
            def compute_train_loss(self, batch: Rows, model: nn.Module, sample: bool = False) -> Tensor:
                outputs, targets = model(batch[0]), batch[1]
                if sample:
                    logits = getattr(outputs, "logits", outputs).detach()
                    targets = torch.multinomial(logits.flatten(0, -2).softmax(1), 1).view(targets.shape)
                    targets = targets.roll(1, 1) if case.loss == "causal_lm" else targets
                return case.row_losses(outputs, targets).sum()

            def compute_measurement(self, batch: Rows, model: nn.Module) -> Tensor:
                return self.compute_train_loss(batch, model)

            def get_influence_tracked_modules(self) -> list[str]:
                return layers

        layers, task, self._case = list(case.layers), Loss(), case
        model = kronfluence.prepare_model(case.module, task)
        self._analyzer = kronfluence.Analyzer("bench", model, task, cpu=True, disable_tqdm=True, output_dir=folder)
        self._analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=tuple))
        self._settings = {"score_args": kronfluence.ScoreArguments(damping_factor=damping)}

    def fit(self) -> None:
        self._analyzer.fit_all_factors("ekfac", Batches(*self._case.train), _batch_rows(self._case))

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        data = Batches(*queries), Batches(*(rows or self._case.train)), len(queries[0]), _batch_rows(self._case)
        self._analyzer.compute_pairwise_scores("s", "ekfac", *data, overwrite_output_dir=True, **self._settings)
        return self._analyzer.load_pairwise_scores("s")["all_modules"]


class Captum:
    """The dense Hessian for a linear model, and else Arnoldi's."""

    def __init__(self, case: Case, damping: float, folder: str) -> None:
        self._case, self._damping = case, damping

    def fit(self) -> None:
        from captum.influence._core.arnoldi_influence_function import ArnoldiInfluenceFunction
        from captum.influence._core.influence_function import NaiveInfluenceFunction

        case = self._case

        def loss(outputs: Tensor, targets: Tensor) -> Tensor:
            return case.row_losses(outputs, targets).sum()

        loss.reduction, train = "sum", _loader(case, case.train)
        self._method = (NaiveInfluenceFunction if case.estimator else ArnoldiInfluenceFunction)(
            *(case.module, train, "", lambda *_: 1.0, list(case.layers), loss),
            sample_wise_grads_per_batch=True,
            hessian_reg=self._damping * len(case.train[0]),
            projection_dim=case.parameters if case.estimator else 50,
            **({} if case.estimator else {"arnoldi_dim": 60}),
        )
        self._kept = self._method.compute_intermediate_quantities(train)

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        embed = self._method.compute_intermediate_quantities
        return embed(queries) @ (embed(rows) if rows else self._kept).T


class PyDVL:
    """The dense Hessian for a linear model, and else EK-FAC."""

    def __init__(self, case: Case, damping: float, folder: str) -> None:
        from pydvl.influence.torch import DirectInfluence, EkfacInfluence

        self._case = case
        if case.estimator:
            self._method = DirectInfluence(case.module, lambda *both: case.row_losses(*both).mean(), damping)
        else:
            self._method = EkfacInfluence(case.module, update_diagonal=True, hessian_regularization=damping)
        self._keeps = 4 * case.parameters * len(case.train[0]) <= _MOST_KEPT_BYTES

    def fit(self) -> None:
        train = _loader(self._case, self._case.train)
        self._method.fit(train)
        if self._keeps:
            self._kept = torch.cat([self._method.influence_factors(*batch) for batch in train])

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        method = self._method
        if self._keeps and not rows:
            return method.influences_from_factors(self._kept, *queries).T
        factors, batches = method.influence_factors(*queries), _loader(self._case, rows or self._case.train)
        return torch.cat([method.influences_from_factors(factors, *batch) for batch in batches], 1)


class Dattri:
    """The dense Hessian for a linear model, and else EK-FAC."""

    def __init__(self, case: Case, damping: float, folder: str) -> None:
        from dattri.algorithm.influence_function import IFAttributorEKFAC, IFAttributorExplicit
        from dattri.task import AttributionTask

        def loss(parameters: dict, batch: Rows) -> Tensor:
            return case.row_losses(torch.func.functional_call(case.module, parameters, batch[0]), batch[1]).mean()

        task, self._case = AttributionTask(loss, case.module, case.module.state_dict()), case
        if case.estimator:
            self._method = IFAttributorExplicit(task, regularization=damping)
        else:
            self._method = IFAttributorEKFAC(task, damping=damping)

    def fit(self) -> None:
        self._method.cache(_loader(self._case, self._case.train))

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        return self._method.attribute(_loader(self._case, rows or self._case.train), _loader(self._case, queries)).T


class Bergson:
    """EK-FAC, and an index of whole gradients. Its damping is a share of each layer's mean eigenvalue."""

    def __init__(self, case: Case, damping: float, folder: str) -> None:
        import datasets

        self._case, self._folder = case, folder
        case.module.save_pretrained(f"{folder}/model")
        cases.tokenizer().save_pretrained(f"{folder}/model")
        for name, (tokens, _) in (("train", case.train), ("candidates", case.candidates)):
            columns = {"input_ids": tokens.tolist(), "length": [cases.TOKENS] * len(tokens)}
            datasets.Dataset.from_dict(columns).save_to_disk(f"{folder}/{name}")

    def _config(self, path: str, rows: str) -> object:
        import bergson

        data = bergson.DataConfig(dataset=f"{self._folder}/{rows}")
        return bergson.IndexConfig(f"{self._folder}/{path}", model=f"{self._folder}/model", data=data, overwrite=True)

    def _attributor(self, rows: str) -> object:
        import bergson
        from bergson.build import build

        shutil.rmtree(f"{self._folder}/{rows}-index", ignore_errors=True)
        build(self._config(f"{rows}-index", rows), bergson.PreprocessConfig())
        return bergson.Attributor(
            f"{self._folder}/{rows}-index", hessian_path=f"{self._folder}/ekfac", ev_correction=True
        )

    def fit(self) -> None:
        from bergson.config.config import HessianConfig
        from bergson.hessians.hessian_approximations import approximate_hessians

        approximate_hessians(self._config("ekfac", "train"), HessianConfig("kfac", ev_correction=True))
        self._kept = self._attributor("train")

    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        attributor, module = self._attributor("candidates") if rows else self._kept, self._case.module
        with attributor.trace(module.base_model, None) as found:
            self._case.row_losses(module(queries[0]), queries[1]).sum().backward()
        return torch.zeros_like(found.scores).scatter_(1, found.indices, found.scores)


def influence(kind: type, case: Case, damping: float, folder: str) -> dict:
    tool = kind(case, damping, folder)
    figures = {"register": measured(tool.fit, once=True)}
    for count in (1, 10, cases.QUERIES):
        queries = head(case.queries, count)
        figures[f"influence {count}"] = measured(lambda queries=queries: tool.scores(queries).abs().topk(10))
    figures["scores"] = measured(lambda: tool.scores(case.queries))
    figures["score_new"] = measured(lambda: tool.scores(head(case.queries, 10), case.candidates))
    torch.save(tool.scores(head(case.queries, ACCURACY_QUERIES)).detach(), Path(folder, "../scores.pt"))
    return figures


def scikit_learn(case: Case, *_: object) -> dict:
    """A refit for a group. For ridge regression, RidgeCV leaves each row out exactly."""
    from sklearn.base import clone
    from sklearn.linear_model import RidgeCV

    (x, y), queries = (part.double().numpy() for part in case.train), case.queries[0][:10].double().numpy()
    solvers = ("cholesky", "lsqr") if case.loss == "mse" else ("lbfgs", "newton-cholesky")
    estimators = (clone(case.estimator).set_params(solver=solver, tol=1e-8) for solver in solvers)
    refits = [measured(lambda e=e: e.fit(x[cases.GROUP :], y[cases.GROUP :]).predict(queries)) for e in estimators]
    figures = {"without": min(refits, key=lambda figure: figure["seconds"])}
    if case.loss == "mse":
        figures["leave_one_out"] = measured(lambda: RidgeCV([case.estimator.alpha], store_cv_results=True).fit(x, y))
    return figures


def rand_alo(case: Case, *_: object) -> dict:
    """Its estimate of the mean loss after Newton steps, from 100 random probes."""
    from randalo import RandALO

    x, y = (part.numpy() for part in case.train)
    case.estimator.penalty = "l2"  # it reads a setting that scikit-learn has retired

    def risk(targets: Tensor, outputs: Tensor) -> float:
        targets = targets if case.loss == "mse" else targets.clamp_min(0)
        return float(case.row_losses(outputs[:, None].clamp(-1e3, 1e3), targets).mean())  # few rows give infinities

    figure = measured(lambda: RandALO.from_sklearn(case.estimator, x, y).evaluate(risk))
    return {"leave_one_out" if case.loss == "mse" else "leave_one_out newton": figure}


def _scoring(kind: type) -> Callable[..., dict]:
    return lambda *arguments: influence(kind, *arguments)


PEERS = {
    "kronfluence": _scoring(Kronfluence),
    "bergson": _scoring(Bergson),
    "dattri": _scoring(Dattri),
    "Captum": _scoring(Captum),
    "pyDVL": _scoring(PyDVL),
    "scikit-learn": scikit_learn,
    "RandALO": rand_alo,
}


def main(peer: str, name: str, size: str, damping: str, folder: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for each in ("warm-up", size):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            figures = PEERS[peer](cases.load(name, each), float(damping), own)
        gc.freeze()  # kronfluence collects garbage several times a call
    print("\n" + json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
