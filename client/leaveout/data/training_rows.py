"""Reads and prepares the training rows, in bounded memory."""

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leaveout.data.forms import Form, stream, table_cells
from leaveout.data.sources import Stream
from leaveout.data.spool import Spool, SpoolFile
from leaveout.display.progress import progress_bar
from leaveout.v1.preparation_pb2 import Preparation, TableColumn, TablePreparation
from leaveout.wire import tensors
from leaveout.wire.columns import Column, Pixels, Sparse
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.labels import check_training_numbers
from leaveout.wire.preparation.base import Place, Preparer
from leaveout.wire.rows import CHAT, IDS, IGNORED, IMAGE, MASK, ONLY_INPUT, TYPES, Rows

_NOUN = "training row"


@dataclass(frozen=True)
class TrainingRows:
    rows: Rows
    preparation: Preparation = field(default_factory=Preparation)
    tokenizer: bytes = b""
    classes: np.ndarray | None = None  # if a module's labels are not class numbers
    class_names: Sequence[str] = ()


def for_estimator(estimator: Any, train: Any) -> TrainingRows:
    form = Form(columns=[str(name) for name in getattr(estimator, "feature_names_in_", ())])
    return TrainingRows(_gathered(_with_floats(rows) for rows, _, _ in form.read(stream(train, form), _NOUN)))


def _with_floats(rows: Rows) -> Rows:
    inputs = {name: x if x.dtype.kind == "f" else x[:].astype(np.float64) for name, x in rows.inputs.items()}
    return replace(rows, inputs=inputs)


def for_pipeline(steps: Any, train: Any) -> TrainingRows:
    """`steps` is the pipeline without its estimator."""
    from leaveout.export import pipeline
    from leaveout.wire.preparation.table import TablePreparer

    names, chunks = (
        pipeline.column_names(steps),
        iter(stream(train, Form(Preparation(table=TablePreparation()))).chunks),
    )
    first = next(chunks, None)
    if first is None or hasattr(first.inputs, "tocsr"):
        raise InvalidArgument(f"a pipeline needs its rows as a data frame or a dense array. {pipeline.REMEDY}")
    found = table_cells(first.inputs, names, ())
    columns = [TableColumn(name=name, text=name in found and found[name].dtype.kind == "O") for name in names]
    preparation = Preparation(table=pipeline.describe_pipeline(steps, columns))
    preparer = TablePreparer(preparation.table)

    def checked(rows: Rows, place: Place, given: Any) -> Rows:
        prepared = _prepared(rows, place, preparer)
        if isinstance(given, Mapping):
            import pandas

            given = pandas.DataFrame(given).fillna(np.nan)
        pipeline.check_output(steps, given, prepared.inputs[ONLY_INPUT], place)
        # A chunk in which a text column is all empty looks like numbers.
        texts = [column.name for column in preparation.table.columns if column.text]
        blank = {name: np.full(len(rows), "", object) for name in texts if rows.raw[name].dtype.kind != "O"}
        return replace(prepared, raw={**rows.raw, **blank})

    form = Form(preparation, columns=names, rows_at_once=preparer.rows_at_once)
    pieces = form.read(Stream(itertools.chain([first], chunks)), _NOUN)
    return TrainingRows(_gathered(itertools.starmap(checked, pieces)), preparation)


def for_module(
    module: Any, train: Any, loss: Any, tokenizer: Any, max_length: int | None, images: Any, classes: Any
) -> TrainingRows:
    config, keywords = getattr(module, "config", None), _keywords(module)
    generative = loss in ("causal_lm", "seq2seq_lm")
    two_sided = loss == "seq2seq_lm" or (generative and getattr(config, "is_encoder_decoder", False))
    preparation, definition, fillers, sees_padding = Preparation(), b"", {}, False
    preparer: Preparer | None = None
    if tokenizer is not None and images is not None:
        raise InvalidArgument("a model takes either `tokenizer` or `images`, not both")
    if tokenizer is not None:
        from leaveout.export.padding import idle_sides
        from leaveout.export.tokenizer import PROBES, describe_tokenizer
        from leaveout.wire.preparation.text import TextPreparer

        description, definition = describe_tokenizer(tokenizer, config, max_length, two_sided)
        preparation.text.CopyFrom(description)
        offered = [IDS, MASK] + [TYPES] * (TYPES in getattr(tokenizer, "model_input_names", [TYPES]))
        names = [name for name in offered if name in (keywords or ())] if IDS in (keywords or ()) else [ONLY_INPUT]
        kind = "seq2seq_lm" if two_sided else "causal_lm" if generative else ""
        preparer = TextPreparer(preparation.text, definition, names, kind)
        fillers = preparer.fillers
        idle, per_token = idle_sides(module, preparer.probe(PROBES[0]), fillers)
        sees_padding = ("left" if description.pad_left else "right") not in idle
        # Padding on the right can be cut off. Tags must stay where the caller lined them up.
        if len(idle) == 2 and MASK in names and (generative or not per_token):
            preparation.text.pad_left = False
    elif max_length is not None:
        raise InvalidArgument("max_length cuts text, so it needs a `tokenizer`")
    elif images is not None:
        from leaveout.export.images import describe_images
        from leaveout.wire.preparation.images import ImagePreparer

        preparation.image.CopyFrom(describe_images(images))
        preparer = ImagePreparer(
            preparation.image, "pixel_values" if "pixel_values" in (keywords or ()) else ONLY_INPUT
        )

    listed = None if classes is None else _checked_classes(classes)
    form = Form(preparation, keywords, generative=generative, class_names=_own_class_names(listed, config))
    source = stream(train, form)

    def prepared(rows: Rows, place: Place, _: Any) -> Rows:
        if images is not None and not rows.raw:
            raise InvalidArgument("with `images`, pass files or uint8 pixels; these rows are already floats")
        return _prepared(rows, place, preparer) if preparer and rows.raw else rows

    rows = _gathered(
        itertools.starmap(prepared, form.read(source, _NOUN)), fillers, preparation.text.pad_left, two_sided
    )
    if sees_padding:
        preparation.text.width = next(iter(rows.inputs.values())).shape[1]
    worded = rows.targets is not None and rows.targets.dtype.kind == "O"
    names = list(form.class_names or (source.classes if worded and listed is None else ()))
    if names and rows.targets is not None and len(rows.targets.shape) == 1 and not worded and not source.classes:
        check_training_numbers(rows.targets[:], names)
    labels = np.array(names) if names and worded else None if names else listed
    if labels is not None and rows.targets is not None:
        rows = replace(rows, targets=tensors.class_numbers(rows.targets[:], labels.tolist(), _NOUN))
    return TrainingRows(rows, preparation, definition, labels, names)


def _keywords(module: Any) -> list[str] | None:
    """The arguments of its forward, or None if it may use any."""
    module = module.get_base_model() if hasattr(module, "get_base_model") else module
    try:
        arguments = inspect.signature(module.forward).parameters.values()
    except ValueError:
        return None
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments) and not hasattr(module, "config"):
        return None
    return [argument.name for argument in arguments]


def _checked_classes(classes: Any) -> np.ndarray:
    labels = np.array(list(classes))
    if labels.ndim != 1 or len(set(labels.tolist())) < len(labels):
        raise InvalidArgument("`classes` must list each label once, in the order of the model's outputs")
    return labels


def _own_class_names(listed: np.ndarray | None, config: Any) -> list[str]:
    if listed is not None:
        return listed.tolist() if listed.dtype.kind == "U" else []
    names = [str(label) for _, label in sorted((getattr(config, "id2label", None) or {}).items())]
    return names if len(set(names)) == len(names) > 1 and names[0] != "LABEL_0" else []


def _prepared(rows: Rows, place: Place, preparer: Preparer) -> Rows:
    inputs, targets = preparer.apply({name: column[:] for name, column in rows.raw.items()}, place)
    pictures = isinstance(next(iter(inputs.values())), Pixels)  # which are their own record
    return replace(
        rows,
        inputs=inputs,
        targets=rows.targets if targets is None else targets,
        by_keyword=ONLY_INPUT not in inputs,
        raw={name: column for name, column in rows.raw.items() if not (pictures and name == IMAGE)},
    )


class _Gatherer:
    """One column of every chunk."""

    def __init__(self, file: SpoolFile, first: Column, filler: Any, what: str) -> None:
        self._first, self._sparse = first, list[Sparse]()
        if not isinstance(first, Sparse):
            self._spool = Spool(file, self._array(first), filler, what)

    @staticmethod
    def _array(column: Column) -> np.ndarray:
        return (column.stored if isinstance(column, Pixels) else column)[:]

    def add(self, column: Column) -> None:
        if isinstance(column, Sparse):
            self._sparse.append(column)
        else:
            self._spool.append(self._array(column))

    def whole(self, pad_left: bool = False) -> Column:
        if self._sparse:
            return Sparse.joined(self._sparse)
        self._spool.pad_left = pad_left
        return replace(self._first, stored=self._spool) if isinstance(self._first, Pixels) else self._spool


def _gathered(
    pieces: Iterable[Rows], fillers: Mapping[str, int] | None = None, pad_left: bool = False, two_sided: bool = False
) -> Rows:
    """Joins chunks. Labels and ids stay in memory; everything larger goes to a temporary file.

    Narrow chunks are padded on the left with `pad_left`, or if any mask shows padding there. The labels of a
    `two_sided` model never are.
    """
    rest = iter(pieces)
    first, second = next(rest), next(rest, None)
    if second is None:
        return first
    file, masked = SpoolFile(), MASK in first.inputs
    fillers = {**dict.fromkeys(first.inputs if masked else (), 0), **(fillers or {})}
    inputs = {name: _Gatherer(file, x, fillers.get(name), f"the input {name!r}") for name, x in first.inputs.items()}
    raw = {name: _Gatherer(file, x, "" if name == CHAT else None, repr(name)) for name, x in first.raw.items()}
    targets = (
        None if first.targets is None else _Gatherer(file, first.targets, IGNORED if fillers else None, "the target")
    )
    indexes, count = list[Any](), 0
    with progress_bar("reading", 0, unit=" rows") as bar:
        for rows in itertools.chain([first, second], rest):
            if (rows.inputs.keys(), rows.raw.keys(), rows.targets is None) != (inputs.keys(), raw.keys(), not targets):
                raise InvalidArgument(f"training row {count} has other fields than the rows before it")
            for gatherers, columns in ((inputs, rows.inputs), (raw, rows.raw)):
                for name, column in columns.items():
                    gatherers[name].add(column)
            if targets and rows.targets is not None:
                targets.add(rows.targets)
            if masked and len(rows.inputs[MASK].shape) == 2:
                ends = rows.inputs[MASK][:][:, [0, -1]] != 0
                pad_left = pad_left or bool((ends[:, 1] & ~ends[:, 0]).any())
            indexes.append(rows.index)
            count += len(rows)
            bar.update(len(rows))
    labels = targets.whole(pad_left and not two_sided) if targets else None
    return replace(
        first,
        inputs={
            name: gatherer.whole(pad_left and not name.startswith("decoder_")) for name, gatherer in inputs.items()
        },
        raw={name: gatherer.whole() for name, gatherer in raw.items()},
        targets=labels[:] if labels is not None and len(labels.shape) == 1 else labels,
        index=None if first.index is None else np.concatenate(indexes),
    )
