"""The same jobs through the stubs, the Python client and the command line. A job that one lacks is left out."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import pandas as pd
from PIL import Image

import leaveout
from features import cases
from features.cases import GROUP, QUERIES, Case, head
from leaveout import tensors
from leaveout.registration import prepare
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1 import model_service_pb2 as models_pb
from leaveout.v1.data_pb2 import Examples, ModelRef, RowSet
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub
from tasks import Rows

NAME, COUNTS = "bench", (1, 10, QUERIES)
Jobs = dict[str, Callable[[], object]]


def as_given(case: Case, rows: Rows) -> tuple[Any, Any]:
    """Rows as a user has them: texts, pictures or numbers."""
    x, y = rows
    if case.name == "llama":
        return cases.texts(x), None
    if case.name == "cnn":
        return (x * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy(), y.numpy()
    return (x.double().numpy(), y.double().numpy()) if case.estimator else (x.numpy(), y.numpy())


def _frame(x: Any) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x")


def registration(case: Case) -> tuple[Any, Any, dict[str, Any]]:
    """The model, the rows and the options. A table's columns are named, so that the command line can match them."""
    x, y = as_given(case, case.train)
    if case.estimator:
        return case.estimator, (_frame(x), y), {}
    options = {"loss": case.loss, "l2": case.l2}
    if case.name == "llama":
        return case.module, x, options | {"tokenizer": cases.tokenizer(), "parameters": "*_proj.*"}
    if case.name == "cnn":
        return case.module, (x, y), options | {"images": leaveout.Images(cases.PIXELS)}
    return case.module, (_frame(x), y), options


def _flip(case: Case) -> tuple[str, float]:
    """A measure of the first query, and a threshold that some rows' removal can take it across."""
    if case.loss in ("cross_entropy", "binary_cross_entropy"):
        return "margin", 0.0
    x, y = head(case.queries, 1)
    return "loss", 1.05 * float(case.row_losses(case.module(x), y).detach())


class Python:
    def __init__(self, case: Case, builder: leaveout.Client, asked: leaveout.Client, folder: Path) -> None:
        self._case, self._builder, self._asked, self._folder = case, builder, asked, folder

    def register(self) -> Callable[[], object]:
        model, train, options = registration(self._case)
        return lambda: self._builder.register(NAME, model, train, **options)

    def jobs(self) -> Jobs:
        case, model = self._case, self._asked.model(NAME)
        queries = {count: as_given(case, head(case.queries, count)) for count in COUNTS}
        candidates, (measure, threshold) = as_given(case, case.candidates), _flip(case)
        return {
            **{f"influence {count}": lambda rows=rows: list(model.influence(rows)) for count, rows in queries.items()},
            "scores": lambda: model.scores(queries[QUERIES]),
            "leave_one_out newton": lambda: model.leave_one_out(method="newton"),
            "leave_one_out": model.leave_one_out,
            "without": lambda: model.without(range(GROUP), queries[10]),
            "suspects": model.suspects,
            "smallest_flip": lambda: model.smallest_flip(queries[1], measure=measure, threshold=threshold),
            "score_new": lambda: model.score_new(candidates, queries[10]),
            "report": lambda: model.report(queries[10], validate=False).html,
            "validate": model.validate,
        }


class Stubs(Python):
    """Requests are made beforehand, and replies are only parsed."""

    def register(self) -> Callable[[], object]:
        model, train, options = registration(self._case)
        made = prepare(model, train, **options).with_blobs()
        blobs = {digest: blob.read() for digest, blob in made.blobs.items()}
        stub = ModelServiceStub(grpc.insecure_channel(self._builder.address))

        def messages() -> Iterator[models_pb.RegisterModelRequest]:
            yield models_pb.RegisterModelRequest(header=models_pb.RegisterHeader(name=NAME, spec=made.spec))
            for digest, data in blobs.items():
                for start in range(0, len(data), 2**20):
                    chunk = models_pb.BlobChunk(digest=digest, data=data[start : start + 2**20])
                    yield models_pb.RegisterModelRequest(chunk=chunk)

        watch = models_pb.WatchModelRequest(model=ModelRef(name=NAME))
        return lambda: (stub.RegisterModel(messages()), list(stub.WatchModel(watch)))

    def _examples(self, rows: Rows) -> Examples:
        x, y = as_given(self._case, rows)
        if y is None:
            return Examples(raw={"text": tensors.encode(pd.Series(x).to_numpy(object))})
        given = {"raw": {"image": tensors.encode(x)}} if x.ndim > 2 else {"inputs": {"input": tensors.encode(x)}}
        return Examples(**given, targets=tensors.encode(y))

    def jobs(self) -> Jobs:
        case, (measure, threshold) = self._case, _flip(self._case)
        stub = InfluenceServiceStub(grpc.insecure_channel(self._asked.address))
        queries = {count: self._examples(head(case.queries, count)) for count in COUNTS}

        def job(call: str, **fields: Any) -> Callable[[], object]:
            request = getattr(pb, f"{call}Request")(model=ModelRef(name=NAME), **fields)
            return lambda: list(getattr(stub, call)(request))

        return {
            **{f"influence {count}": job("ScoreInfluence", queries=rows) for count, rows in queries.items()},
            "scores": job("ScoreInfluence", queries=queries[QUERIES], all_scores=True, packed=True),
            "leave_one_out newton": job("ApproxLeaveOneOut", method=pb.METHOD_NEWTON, packed=True),
            "leave_one_out": job("ApproxLeaveOneOut", packed=True),
            "without": job("ApproxLeaveOneOut", rows=RowSet(rows=range(GROUP)), group=pb.Group(queries=queries[10])),
            "suspects": job("FindSuspects"),
            "smallest_flip": job(
                "FindSmallestFlip", queries=queries[1], measure=pb.Measure(name=measure), threshold=threshold
            ),
            "score_new": job("ScoreNewRows", queries=queries[10], candidates=self._examples(case.candidates)),
        }


class CommandLine(Python):
    """Each time is a whole process's. Only a Hugging Face model can be registered this way."""

    def _job(self, address: str, command: str, *arguments: object) -> Callable[[], object]:
        words = [Path(sys.executable).with_name("leaveout"), command, NAME, *arguments, "--address", address]
        return lambda: subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)

    def _saved(self, name: str, rows: Rows) -> Path:
        (x, y), path = as_given(self._case, rows), self._folder / name
        if self._case.name != "cnn":
            (pd.DataFrame({"text": x}) if y is None else _frame(x).assign(y=y)).to_csv(path, index=False)
            return path
        for number, (picture, label) in enumerate(zip(x, y, strict=True)):
            (path / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(path / str(label) / f"{number}.png")
        return path

    def register(self) -> Callable[[], object] | None:
        if self._case.name != "llama":
            return None
        for part in (self._case.module, cases.tokenizer()):
            part.save_pretrained(self._folder / "model")
        train = "--train", self._saved("train", self._case.train)
        options = "--l2", self._case.l2, "--parameters", "*_proj.*"
        return self._job(self._builder.address, "register", self._folder / "model", *train, *options)

    def jobs(self) -> Jobs:
        case, (measure, threshold) = self._case, _flip(self._case)
        label = () if case.name in ("cnn", "llama") else ("--label", "y")
        queries = {n: ("--queries", self._saved(f"queries-{n}", head(case.queries, n)), *label) for n in COUNTS}

        def job(*words: object) -> Callable[[], object]:
            return self._job(self._asked.address, *words)

        return {
            **{f"influence {count}": job("influence", *rows, "--json") for count, rows in queries.items()},
            "leave_one_out newton": job("loo", "--method", "newton", "--csv", "-"),
            "leave_one_out": job("loo", "--csv", "-"),
            "without": job("loo", "--rows", f"0-{GROUP - 1}", *queries[10]),
            "suspects": job("suspects"),
            "smallest_flip": job("flip", *queries[1], "--measure", measure, "--threshold", threshold),
            "score_new": job("score-new", "--candidates", self._saved("candidates", case.candidates), *queries[10]),
            "report": job("report", *queries[10], "--no-validate", "--out", self._folder / "report.html"),
        }


INTERFACES = {"Python": Python, "stubs": Stubs, "command": CommandLine}
