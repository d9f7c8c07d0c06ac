"""A measure on some queries: its value now, its gradient, and its value under other weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from leaveout.wire.errors import InvalidArgument, listing
from leaveout_server.analysis.engine import Engine
from leaveout_server.model.autograd import backward
from leaveout_server.model.gradients import Gradients
from leaveout_server.model.layout import as_gradients
from leaveout_server.model.measures import Measure, Output
from leaveout_server.model.network import Network
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.rows import Rows

T = TypeVar("T")

UNSEEN = (
    "the measure depends on a direction of the parameters that the training rows leave free, such as the "
    "split between duplicated columns or the shift of all logits; use the loss or the margin, or a penalty"
)


@dataclass(frozen=True)
class ParameterElement:
    name: str
    index: int


# A name, the position of an output, a parameter, or None for the default.
MeasureChoice = str | int | ParameterElement | None


@dataclass(frozen=True)
class QueryBatch:
    """Some of a question's queries."""

    values: Tensor  # at the weights as given
    targets: Tensor | None  # one for each query, if the measure used any
    gradients: Gradients  # where changes are taken
    under: Callable[[Network], Tensor]

    def __len__(self) -> int:
        return self.values.shape[0]


class Question:
    name: str
    count: int

    def map(self, work: Callable[[QueryBatch], T], query_bytes: int) -> Iterator[T]:
        """Applies `work` to the queries in batches, allowing it `query_bytes` for each."""
        raise NotImplementedError

    def values_under(self, network: Network) -> Iterator[Tensor]:
        """The measure's values under other weights, in batches."""
        raise NotImplementedError

    def mean(self) -> "_Linearised":
        """One query: the mean of the measure over these."""
        raise NotImplementedError


def ask(engine: Engine, choice: MeasureChoice, queries: Rows | None) -> Question:
    if isinstance(choice, ParameterElement):
        return _about_parameter(engine, choice, len(queries) if queries else 1)
    if queries is None:
        raise InvalidArgument("queries are missing; only a parameter can be asked about without them")
    return _AboutOutputs(engine, *_resolve(engine, choice, queries.first), queries)


def _resolve(engine: Engine, choice: str | int | None, query: Batch) -> tuple[str, Measure]:
    loss, margin = engine.fit.objective.loss.plain, engine.task.margin
    if choice is None:
        if query.targets is not None or not loss.needs_targets:
            choice = "loss"
        elif margin:
            choice = "margin"
        elif (outputs := engine.given.footprint(query).outputs) == 1:
            choice = 0
        else:
            raise InvalidArgument(f"the model has {outputs} outputs; give targets, or choose one as the measure")
    if isinstance(choice, int):
        return f"output[{choice}]", Output(choice, engine.link)
    if choice == "margin" and not margin:
        raise InvalidArgument(
            "the margin needs a classifier with one class for each row or token; use the loss or an output"
        )
    measures: dict[str, Measure] = {"loss": loss, **({"margin": margin} if margin else {}), **engine.measures}
    if choice not in measures:
        raise InvalidArgument(
            f"there is no measure {choice!r}; the model has {listing(measures)}, its outputs and its parameters"
        )
    return choice, measures[choice]


class _AboutOutputs(Question):
    def __init__(self, engine: Engine, name: str, measure: Measure, queries: Rows) -> None:
        self.name, self._engine, self._measure, self._queries = name, engine, measure, queries
        self.count = len(queries)

    def _checked(self, batch: Batch, outputs: Tensor) -> Batch:
        """Checks a batch against its outputs at the given weights, and predicts any targets that it lacks."""
        if batch.targets is None and self._measure.needs_targets:
            batch = self._engine.task.with_predicted_targets(outputs, batch)
        self._measure.check(outputs, batch)
        return batch

    def _finite(self, batch: Batch, values: Tensor) -> Tensor:
        if not math.isfinite(values.sum()):
            batch.refuse(~values.isfinite(), f"its {self.name} is NaN or infinite")
        return values

    def _evaluated(self, batch: Batch) -> QueryBatch:
        engine, measure = self._engine, self._measure
        trace = engine.fit.objective.network.trace(batch)
        given = engine.given.outputs(batch) if engine.fit.at_optimum else trace.outputs
        batch = self._checked(batch, given)
        values, gradients = trace.gradients_of(lambda outputs: measure.values(outputs, batch))
        values = self._finite(batch, measure.values(given, batch) if engine.fit.at_optimum else values)
        targets = batch.targets
        single = measure.needs_targets and targets is not None and targets.numel() == len(batch)
        return QueryBatch(
            values,
            targets.reshape(-1) if targets is not None and single else None,
            gradients,
            lambda network: measure.values(network.outputs(batch), batch),
        )

    def map(self, work: Callable[[QueryBatch], T], query_bytes: int) -> Iterator[T]:
        row_bytes = self._engine.given.footprint(self._queries.first).row_bytes() + query_bytes
        return self._queries.map(lambda batch: work(self._evaluated(batch)), row_bytes)

    def values_under(self, network: Network) -> Iterator[Tensor]:
        def work(batch: Batch) -> Tensor:
            checked = self._checked(batch, self._engine.given.outputs(batch))
            return self._measure.values(network.outputs(batch), checked)

        return self._queries.map(work, network.footprint(self._queries.first).pass_bytes())

    def mean(self) -> "_Linearised":
        engine, queries = self._engine, self._queries
        network = engine.fit.objective.network

        def work(batch: Batch) -> list[Tensor]:
            live = network.theta.detach().requires_grad_()
            outputs = network.at(live).outputs(batch)
            given = engine.given.outputs(batch) if engine.fit.at_optimum else outputs.detach()
            batch = self._checked(batch, given)
            values = self._finite(batch, self._measure.values(given, batch))
            gradient = backward(self._measure.values(outputs, batch), [live], batch.weights)[0]
            return [values @ batch.weights, gradient]

        value, gradient = queries.sum(work, network.footprint(queries.first).pass_bytes())
        return _Linearised(engine, self.name, value, gradient, 1)


class _Linearised(Question):
    """A measure known by its value and its gradient, asked `count` times."""

    def __init__(self, engine: Engine, name: str, value: Tensor, gradient: Tensor, count: int) -> None:
        self._engine, self.name, self.value, self.gradient, self.count = engine, name, value, gradient, count

    def map(self, work: Callable[[QueryBatch], T], query_bytes: int) -> Iterator[T]:
        gradients = as_gradients(self._engine.given.layout, self.gradient[None])
        result = work(QueryBatch(self.value[None], None, gradients, lambda at: (at.theta @ self.gradient)[None]))
        return (result for _ in range(self.count))

    def values_under(self, network: Network) -> Iterator[Tensor]:
        yield (network.theta @ self.gradient).expand(self.count)

    def mean(self) -> "_Linearised":
        return _Linearised(self._engine, self.name, self.value, self.gradient, 1)


class RunningMean:
    """The mean of a measure over queries that arrive in parts."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._name, self._count = engine, "", 0
        self._value: Tensor | int = 0
        self._gradient: Tensor | int = 0

    def add(self, question: Question) -> None:
        if self._name not in ("", question.name):
            raise InvalidArgument("either all queries of an aggregate need targets, or none")
        mean = question.mean()
        self._name, self._count = question.name, self._count + question.count
        self._value, self._gradient = (
            self._value + question.count * mean.value,
            self._gradient + question.count * mean.gradient,
        )

    def question(self) -> Question:
        value, gradient = (torch.as_tensor(x / self._count) for x in (self._value, self._gradient))
        return _Linearised(self._engine, self._name, value, gradient, 1)


def _about_parameter(engine: Engine, element: ParameterElement, count: int) -> Question:
    layout, theta = engine.fit.objective.network.layout, engine.fit.objective.theta
    if element.name not in layout.shapes:
        raise InvalidArgument(f"there is no scored parameter {element.name!r}; there are {listing(layout.shapes)}")
    size = layout.shapes[element.name].numel()
    if not 0 <= element.index < size:
        raise InvalidArgument(f"{element.name!r} has elements 0 to {size - 1}, but not {element.index}")
    live = theta.detach().requires_grad_()
    value = layout.unflatten(live)[element.name].reshape(-1)[element.index]
    gradient = backward(value, [live], torch.ones_like(value))[0]
    given = engine.given.weights[element.name].reshape(-1)[element.index]
    return _Linearised(engine, f"{element.name}[{element.index}]", given, gradient, count)
