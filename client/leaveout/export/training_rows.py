"""Describes how a model's raw rows become its inputs, and reads and prepares its training rows in bounded memory."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leaveout.arguments import RegisterOptions
from leaveout.data.reader import Reader
from leaveout.data.readers import reader_for
from leaveout.data.spool import concatenate
from leaveout.v1.preparation_pb2 import Preparation
from leaveout.wire import tensors
from leaveout.wire.columns import Pixels
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.labels import check_training_numbers
from leaveout.wire.preparation.base import Place, Preparer
from leaveout.wire.rows import IDS, IMAGE, MASK, ONLY_INPUT, TYPES, Rows
from leaveout.wire.tasks import token_task

NOUN = "training row"


@dataclass(frozen=True)
class TrainingRows:
    rows: Rows
    preparation: Preparation = field(default_factory=Preparation)
    tokenizer: bytes = b""
    classes: np.ndarray | None = None  # if a module's labels are not class numbers
    class_names: Sequence[str] = ()


def for_estimator(estimator: Any, train: Any) -> TrainingRows:
    reader = Reader(columns=[str(name) for name in getattr(estimator, "feature_names_in_", ())])
    return TrainingRows(concatenate(_with_floats(rows) for rows, _, _ in reader.read(train, NOUN)))


def _with_floats(rows: Rows) -> Rows:
    inputs = {name: x if x.dtype.kind == "f" else x[:].astype(np.float64) for name, x in rows.inputs.items()}
    return replace(rows, inputs=inputs)


def for_module(module: Any, train: Any, options: RegisterOptions) -> TrainingRows:
    config, keywords, images = getattr(module, "config", None), _keywords(module), options.images
    task = token_task(options.loss, getattr(config, "is_encoder_decoder", False))
    takes, preparation, definition, fillers, sees_padding = keywords or (), Preparation(), b"", {}, False
    preparer: Preparer | None = None
    if options.tokenizer is not None and images is not None:
        raise InvalidArgument("a model takes either `tokenizer` or `images`, not both")
    if (tokenizer := options.tokenizer) is not None:
        from leaveout.export.padding import idle_sides
        from leaveout.export.tokenizer import PROBES, describe_tokenizer
        from leaveout.wire.preparation.text import TextPreparer

        description, definition = describe_tokenizer(tokenizer, config, options.max_length, task.labels_are_input)
        preparation.text.CopyFrom(description)
        offered = [IDS, MASK] + [TYPES] * (TYPES in getattr(tokenizer, "model_input_names", [TYPES]))
        names = [name for name in offered if name in takes] if IDS in takes else [ONLY_INPUT]
        preparer = TextPreparer(preparation.text, definition, names, task.loss)
        fillers = preparer.fillers
        idle, per_token = idle_sides(module, preparer.probe(PROBES[0]), fillers)
        sees_padding = ("left" if description.pad_left else "right") not in idle
        # Padding on the right can be cut off. Tags must stay where the caller lined them up.
        if len(idle) == 2 and MASK in names and (task.generative or not per_token):
            preparation.text.pad_left = False
    elif options.max_length is not None:
        raise InvalidArgument("max_length cuts text, so it needs a `tokenizer`")
    elif images is not None:
        from leaveout.export.images import describe_images
        from leaveout.wire.preparation.images import ImagePreparer

        preparation.image.CopyFrom(describe_images(images))
        preparer = ImagePreparer(preparation.image, "pixel_values" if "pixel_values" in takes else ONLY_INPUT)

    listed = None if options.classes is None else _checked_classes(options.classes)
    reader = reader_for(preparation, keywords=keywords, task=task, class_names=_own_class_names(listed, config))
    source = reader.stream(train)

    def prepared(rows: Rows, place: Place, _: Any) -> Rows:
        if images is not None and not rows.raw:
            raise InvalidArgument("with `images`, pass files or uint8 pixels; these rows are already floats")
        return prepare_rows(rows, place, preparer) if preparer and rows.raw else rows

    pieces = itertools.starmap(prepared, reader.read(source, NOUN))
    rows = concatenate(pieces, fillers, preparation.text.pad_left, task.labels_are_input)
    if sees_padding:
        preparation.text.width = next(iter(rows.inputs.values())).shape[1]
    worded = rows.targets is not None and rows.targets.dtype.kind == "O"
    names = list(reader.class_names or (source.classes if worded and listed is None else ()))
    if names and rows.targets is not None and len(rows.targets.shape) == 1 and not worded and not source.classes:
        check_training_numbers(rows.targets[:], names)
    labels = np.array(names) if names and worded else None if names else listed
    if labels is not None and rows.targets is not None:
        rows = replace(rows, targets=tensors.class_numbers(rows.targets[:], labels.tolist(), NOUN))
    return TrainingRows(rows, preparation, definition, labels, names)


def _keywords(module: Any) -> list[str] | None:
    """The names of the arguments of the module's `forward`, or None if it may use any."""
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


def prepare_rows(rows: Rows, place: Place, preparer: Preparer) -> Rows:
    inputs, targets = preparer.apply({name: column[:] for name, column in rows.raw.items()}, place)
    pictures = isinstance(next(iter(inputs.values())), Pixels)  # which are their own record
    return replace(
        rows,
        inputs=inputs,
        targets=rows.targets if targets is None else targets,
        by_keyword=ONLY_INPUT not in inputs,
        raw={name: column for name, column in rows.raw.items() if not (pictures and name == IMAGE)},
    )
