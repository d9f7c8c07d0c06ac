"""The steps before a scikit-learn Pipeline's last, as a stored description."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline

from leaveout.data.chunks import Stream
from leaveout.data.frames import is_empty
from leaveout.data.spool import concatenate
from leaveout.data.tables import TableReader, table_cells
from leaveout.export.training_rows import NOUN, TrainingRows, prepare_rows
from leaveout.v1 import preparation_pb2 as pb
from leaveout.wire import tensors
from leaveout.wire.columns import Column, objects
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.preparation.base import Place
from leaveout.wire.preparation.table import TablePreparer, as_text
from leaveout.wire.rows import ONLY_INPUT, Rows

_REMEDY = """Register its last step on the transformed rows instead:
    features = pipeline[:-1].transform(x)
    client.register(name, pipeline[-1], (features, y))"""
_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
)


def split_pipeline(estimator: Any) -> tuple[Pipeline | None, Any]:
    """A Pipeline's steps before its last, or None if it has none; and that last step."""
    steps = []
    while isinstance(estimator, Pipeline):
        steps += [step for _, step in estimator.steps[:-1] if step not in (None, "passthrough")]
        estimator = estimator.steps[-1][1]
    return make_pipeline(*steps) if steps else None, estimator


def for_pipeline(steps: Pipeline, train: Any) -> TrainingRows:
    """Describes the steps before the estimator, and prepares the rows as described, checking each against them."""
    names, chunks = _column_names(steps), iter(TableReader().stream(train).chunks)
    first = next(chunks, None)
    if first is None or hasattr(first.inputs, "tocsr"):
        raise InvalidArgument(f"a pipeline needs its rows as a data frame or a dense array. {_REMEDY}")
    found = table_cells(first.inputs, names, ())
    columns = [pb.TableColumn(name=name, text=name in found and found[name].dtype.kind == "O") for name in names]
    preparation = pb.Preparation(table=_describe(steps, columns))
    preparer = TablePreparer(preparation.table)

    def checked(rows: Rows, place: Place, given: Any) -> Rows:
        prepared = prepare_rows(rows, place, preparer)
        if isinstance(given, Mapping):
            import pandas

            given = pandas.DataFrame(given).fillna(np.nan)
        _check_output(steps, given, prepared.inputs[ONLY_INPUT], place)
        # A chunk in which a text column is all empty looks like numbers.
        texts = [column.name for column in preparation.table.columns if column.text]
        blank = {name: np.full(len(rows), "", object) for name in texts if rows.raw[name].dtype.kind != "O"}
        return replace(prepared, raw={**rows.raw, **blank})

    reader = TableReader(preparation, columns=names)
    reader.rows_at_once = preparer.rows_at_once
    pieces = reader.read(Stream(itertools.chain([first], chunks)), NOUN)
    return TrainingRows(concatenate(itertools.starmap(checked, pieces)), preparation)


@dataclass(eq=False)
class _Column:
    """A raw column, or one of the `siblings` that a step makes of `source`."""

    text: bool
    name: str = ""
    source: "_Column | None" = None
    step: pb.TableStep | None = None
    siblings: list["_Column"] = field(default_factory=list)

    def then(self, step: pb.TableStep, text: bool = False, count: int = 1) -> list["_Column"]:
        made = [_Column(text, self.name, self, step) for _ in range(count)]
        for column in made:
            column.siblings = made
        return made


def _leaves(step: Any) -> Iterator[Any]:
    if type(step) is Pipeline:
        for _, inner in step.steps:
            yield from _leaves(inner)
    elif type(step) is ColumnTransformer and hasattr(step, "transformers_"):
        for _, inner, _ in _branches(step):
            yield from _leaves(inner)
    elif not _passes(step):
        yield step


def _branches(step: Any) -> list[tuple[str, Any, Sequence[int]]]:
    every = ((name, inner, step._transformer_to_input_indices[name]) for name, inner, _ in step.transformers_)
    return [(name, inner, places) for name, inner, places in every if len(places) and inner != "drop"]


def _passes(step: Any) -> bool:
    return step in (None, "passthrough") or (type(step) is preprocessing.FunctionTransformer and step.func is None)


def _column_names(steps: Pipeline) -> list[str]:
    """The columns that the steps were fitted on. It first refuses any step that cannot be stored."""
    for step in _leaves(steps):
        if type(step) not in (*_SCALERS, SimpleImputer, preprocessing.OneHotEncoder, ColumnTransformer):
            raise InvalidArgument(f"the pipeline's {type(step).__name__} cannot be stored as data. {_REMEDY}")
        if not hasattr(step, "n_features_in_"):
            raise InvalidArgument("the pipeline is not fitted; call fit() first")
    first = next(step for _, step in steps.steps if step not in (None, "passthrough"))
    return list(map(str, getattr(first, "feature_names_in_", [f"x{at}" for at in range(first.n_features_in_)])))


def _describe(steps: Pipeline, columns: Sequence[pb.TableColumn]) -> pb.TablePreparation:
    """The steps as data, with only the columns that reach the model."""
    given = [_Column(column.text, column.name) for column in columns]
    outputs, used = _through(steps, given), set[_Column]()
    for output in outputs:
        while output.source:
            output = output.source
        used.add(output)
    places = {column: at for at, column in enumerate(column for column in given if column in used)}
    description = pb.TablePreparation(columns=[pb.TableColumn(name=x.name, text=x.text) for x in places])

    def place_of(column: _Column) -> int:
        if column not in places:
            assert column.source and column.step
            column.step.source = place_of(column.source)
            description.steps.append(column.step)
            places.update({sibling: len(places) + at for at, sibling in enumerate(column.siblings)})
        return places[column]

    description.outputs.extend([place_of(column) for column in outputs])
    return description


def _through(step: Any, columns: list[_Column]) -> list[_Column]:
    if _passes(step):
        return columns
    if type(step) is Pipeline:
        for _, inner in step.steps:
            columns = _through(inner, columns)
        return columns
    if type(step) is ColumnTransformer:
        outputs = []
        for name, inner, places in _branches(step):
            made, weight = _through(inner, [columns[at] for at in places]), (step.transformer_weights or {}).get(name)
            outputs += made if weight is None else [_rescaled(x, 0, 1 / weight if weight else np.inf) for x in made]
        return outputs
    if type(step) is SimpleImputer:
        return _imputed(step, columns)
    if type(step) is preprocessing.OneHotEncoder:
        return [made for at, column in enumerate(columns) for made in _one_hot(step, at, column)]
    return _scaled(step, columns)


def _rescaled(column: _Column, shift: float, scale: float, **limits: float) -> _Column:
    return column.then(pb.TableStep(rescale=pb.Rescale(shift=shift, scale=scale, **limits)))[0]


def _scaled(scaler: Any, columns: list[_Column]) -> list[_Column]:
    scale = np.ones(len(columns)) if scaler.scale_ is None else scaler.scale_
    shift = scaler.mean_ if getattr(scaler, "with_mean", False) else getattr(scaler, "center_", None)
    if type(scaler) is preprocessing.MinMaxScaler:
        shift, scale = -scaler.min_ / scale, 1 / scale
    least, greatest = getattr(scaler, "feature_range", (-1, 1))
    limits = {"least": least, "greatest": greatest} if getattr(scaler, "clip", False) else {}
    return [_rescaled(x, 0 if shift is None else shift[at], scale[at], **limits) for at, x in enumerate(columns)]


def _value(value: Any) -> Any:
    return tensors.encode(objects([value]) if isinstance(value, str) else np.array([float(value)]), packed=False)


def _imputed(imputer: Any, columns: list[_Column]) -> list[_Column]:
    missing = None if is_empty(imputer.missing_values) else _value(imputer.missing_values)
    outputs = []
    for column, filler in zip(columns, imputer.statistics_, strict=True):
        if not is_empty(filler):  # the imputer drops a column that it never saw a value in
            step = pb.TableStep(missing=missing, fill=_value(filler))
            outputs += column.then(step, column.text or isinstance(filler, str))
    for at in imputer.indicator_.features_ if imputer.add_indicator else ():
        outputs += columns[at].then(pb.TableStep(missing=missing, flag=True))
    return outputs


def _one_hot(encoder: Any, at: int, column: _Column) -> list[_Column]:
    def keys(values: Any) -> list[Any]:
        values = values.astype(f"{values.dtype.kind}8[us]") if values.dtype.kind in "Mm" else values
        return [None if is_empty(value) else value for value in values.tolist()]

    categories = keys(encoder.categories_[at])
    rare = getattr(encoder, "infrequent_categories_", [None] * (at + 1))[at]
    common = np.array(
        [value not in merged for merged in [set(() if rare is None else keys(rare))] for value in categories]
    )
    # The rare categories share one slot, after the others. The last entry is for unknown values.
    pooled = common.sum() if rare is not None and encoder.handle_unknown != "ignore" else -1
    slots = np.append(np.where(common, common.cumsum() - 1, common.sum()), pooled)
    if encoder.drop_idx_ is not None and encoder.drop_idx_[at] is not None:
        dropped = slots[encoder.drop_idx_[at]]
        slots = np.where(slots == dropped, -1, slots - (slots > dropped))
    if column.text:
        stored = objects(as_text(x) if x is None or isinstance(x, int | float) else str(x) for x in categories)
    else:
        stored = np.array(categories, np.float64)
    step = pb.OneHot(
        categories=tensors.encode(stored, packed=False),
        slots=slots[:-1].tolist(),
        unknown=None if encoder.handle_unknown == "error" else int(slots[-1]),
    )
    return column.then(pb.TableStep(one_hot=step), count=int(slots.max()) + 1)


def _check_output(steps: Pipeline, given: Any, found: Column, place: Place) -> None:
    """Compares what the description made of some rows with what the pipeline itself makes."""
    if hasattr(given, "columns") and hasattr(steps, "feature_names_in_"):
        given = given[[name for name in steps.feature_names_in_ if name in given.columns]]
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = steps.transform(given)
        expected = np.asarray(expected.toarray() if hasattr(expected, "toarray") else expected, np.float64)
    except Exception as error:
        raise InvalidArgument(f"the pipeline fails on the training rows: {first_line(error)}") from error
    # A pipeline works in float32 if its columns are.
    close = found.shape == expected.shape and np.isclose(found[:], expected, rtol=1e-4, atol=1e-5).all(1)
    if not np.all(close):
        row = int(np.argmin(close))
        notes = [note.text for note in place.notes if note.row == place.first + row]
        cause = (
            f"it {' and '.join(notes)}, while the pipeline takes it for unknown"
            if notes
            else "as when a column tells '', None and NaN apart"
        )
        raise place.error(row, f"comes out of the pipeline unlike its stored description: {cause}. {_REMEDY}")
