"""Checks the parts of a request, and turns them into the engine's terms."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from google.protobuf.message import Message

from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.data_pb2 import Examples, RowSet
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument, NotFound
from leaveout.wire.notes import RowNote
from leaveout_server.analysis.influence import Options
from leaveout_server.analysis.question import MeasureChoice, ParameterElement, Question, ask
from leaveout_server.analysis.removal import Method
from leaveout_server.index.base import Select
from leaveout_server.runtime.build import Served
from leaveout_server.runtime.contents import Contents
from leaveout_server.runtime.records import Records
from leaveout_server.storage.blocks import Block

Asking = pb.ScoreInfluenceRequest | pb.Group | pb.FindSmallestFlipRequest | pb.ScoreNewRowsRequest | pb.ValidateRequest
_DEFAULT_TOP_K = 10
_SELECTS = {
    pb.SELECT_UNSPECIFIED: Select.MAGNITUDE,
    pb.SELECT_MAGNITUDE: Select.MAGNITUDE,
    pb.SELECT_POSITIVE: Select.POSITIVE,
    pb.SELECT_NEGATIVE: Select.NEGATIVE,
}


def row_numbers(rows: RowSet, contents: Contents) -> torch.Tensor:
    numbers, count = np.array(rows.rows, dtype=np.int64), contents.count
    if len(ids := tensors.decode(rows.ids, "the ids")):
        records = Records(contents, packed=False)
        if not rows.rows:
            return torch.from_numpy(records.numbers(ids))
        with suppress(NotFound):
            if not np.isin(numbers, records.numbers(ids)).all():
                raise InvalidArgument(
                    "these rows look like ids or pandas labels, and as such are the ids of other rows than those at "
                    "their positions; pass ids as `ids=`, and positions as a result's `rows` or a plain NumPy array"
                )
    if (outside := numbers[(numbers < 0) | (numbers >= count)]).size:
        raise InvalidArgument(f"there is no training row {outside[0]}; the rows are 0 to {count - 1}")
    distinct, counts = np.unique(numbers, return_counts=True)
    if len(distinct) < len(numbers):
        raise InvalidArgument(f"row {distinct[counts.argmax()]} is listed more than once; list each row once")
    return torch.from_numpy(numbers)


def some_rows(rows: RowSet, contents: Contents) -> torch.Tensor:
    if not len(numbers := row_numbers(rows, contents)):
        raise InvalidArgument("the list of rows is empty; name at least one")
    return numbers


def positive(request: Message, field: str) -> int | None:
    """An optional field's value, which must be 1 or more."""
    value = getattr(request, field) if request.HasField(field) else None
    if value is not None and value < 1:
        raise InvalidArgument(f"{field} must be 1 or more, not {value}")
    return value


def options(request: pb.ScoreInfluenceRequest, served: Served) -> Options:
    top_k = positive(request, "top_k") or _DEFAULT_TOP_K
    if request.all_scores and request.with_rows:
        raise InvalidArgument("with_rows is for the top rows; fetch others with GetRows")
    if request.refine < 0:
        raise InvalidArgument(f"refine must be 0 or more, not {request.refine}")
    if request.select not in _SELECTS:
        raise InvalidArgument(f"{request.select} is not a value of Select")
    first = served.contents.blocks[0].inputs[0]
    if request.tokens and (request.all_scores or len(first.shape) != (3 if first.dtype.kind == "f" else 2)):
        raise InvalidArgument("token scores are for the top rows of a model whose first input is a sequence")
    candidates = some_rows(request.candidates, served.contents) if request.HasField("candidates") else None
    if request.all_scores and candidates is not None and not request.candidates.rows:
        ids = tensors.decode(request.candidates.ids)
        if not len(candidates) == len(ids) == len(set(ids.tolist())):
            raise InvalidArgument(
                "an id is listed twice, or several rows have it, so it has no one score; use row numbers"
            )
    count = None if request.all_scores else top_k
    return Options(count, _SELECTS[request.select], candidates, request.refine, request.tokens, request.exhaustive)


def method(value: int) -> Method:
    if not pb.METHOD_UNSPECIFIED <= value <= pb.METHOD_REFIT:
        raise InvalidArgument(f"{value} is not a Method that can be asked for")
    return Method(value)


def measure_choice(measure: pb.Measure) -> MeasureChoice:
    kind = measure.WhichOneof("kind")
    if kind == "parameter":
        return ParameterElement(measure.parameter.name, measure.parameter.index)
    return getattr(measure, kind) if kind else None


def examples(sent: Examples, served: Served, noun: str = "query") -> Block:
    contents = served.contents
    return contents.signature.queries(sent, contents.blocks[0].targets, contents.preparer, noun)


def queries(request: Asking, served: Served) -> Block | None:
    return examples(request.queries, served) if request.HasField("queries") else None


def ask_about(served: Served, choice: MeasureChoice, block: Block | None, mean: bool) -> Question:
    """The measure on each query, or its mean over them. Runs on the compute thread."""
    asked = ask(served.engine, choice, served.rows_of(block) if block else None)
    return asked.mean() if mean else asked


def question(
    request: Asking, served: Served, default: MeasureChoice = None, mean: bool = False
) -> tuple[Callable[[], Question], Sequence[RowNote]]:
    """Decodes the queries here. Returns the rest of the work, for the compute thread, and the notes on them."""
    choice, block = measure_choice(request.measure), queries(request, served)
    return partial(ask_about, served, default if choice is None else choice, block, mean), block.notes if block else ()
