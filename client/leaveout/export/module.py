"""A torch module as a graph of one row, checked against the module itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from leaveout.arguments import RegisterOptions
from leaveout.export.exported import Exported, input_specs, matching, with_numeric_targets
from leaveout.export.functions import add_measures
from leaveout.export.lengths import could_be_sequence, most_positions, traced_lengths
from leaveout.export.losses import add_loss
from leaveout.export.one_row import OneRow, private_copy, row_of
from leaveout.export.precision import Widened
from leaveout.export.serialise import serialise
from leaveout.export.tracing import differ, gradients, output_position, plain_torch, runner, trace
from leaveout.v1 import model_service_pb2 as pb
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.rows import IDS, LABELS, MASK, Rows
from leaveout.wire.tasks import token_task

_SEARCHED_ROWS = 4096
_TRAINED_BIASES = {"all": (".bias",), "lora_only": (".base_layer.bias",)}


def _scored(module: nn.Module, globs: str | Iterable[str] | None, aliases: Mapping[str, str]) -> list[str]:
    if globs is not None:
        return matching(globs, aliases, "parameters")
    if getattr(module, "peft_config", None):
        active: Any = module.active_adapters
        adapters = set(active() if callable(active) else active)
        # A saved adapter is loaded frozen, so requires_grad says nothing here.
        configs: Any = module.peft_config
        biases = tuple(end for name in adapters for end in _TRAINED_BIASES.get(getattr(configs[name], "bias", ""), ()))
        names = [n for n, _ in module.named_parameters() if adapters & set(n.split(".")) or n.endswith(biases)]
    else:
        names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    if not names:
        raise InvalidArgument("no parameter requires gradients; say which to score, as in parameters=['*']")
    return names


def _sample(rows: Rows, dtype: torch.dtype) -> list[Tensor]:
    """The first row, the last, and one with much padding."""
    mask = rows.inputs.get(MASK)
    middle = len(rows) // 2 if mask is None else int(np.argmin([row.sum() for row in mask[:_SEARCHED_ROWS]]))
    chosen = [torch.from_numpy(np.nan_to_num(x[[0, middle, len(rows) - 1]])) for x in rows.inputs.values()]
    return [x.to(dtype) if x.is_floating_point() else x for x in chosen]


def _difference(graph: Callable[..., Tensor], row_model: OneRow, inputs: Sequence[Tensor]) -> str | None:
    """Names the output or gradient in which the graph differs from the module, if there is one."""
    named = {name: p for name, p in row_model.model.named_parameters() if p.requires_grad}
    found, expected = (run(*(x.clone() for x in inputs)) for run in (graph, row_model))
    if differ(found, expected):
        return "its outputs"
    slopes = [gradients(result, list(named.values())) for result in (found, expected)]
    floor = 1e-2 * max(float(slope.to_dense().float().nan_to_num(0, 0, 0).norm()) for slope in slopes[1])
    changed = (name for name, a, b in zip(named, *slopes, strict=True) if differ(a, b, floor))
    return next((f"the gradient of {name!r}" for name in changed), None)


def _trace(row_model: OneRow, sample: Sequence[Tensor]) -> ExportedProgram:
    row = row_of(sample, 0)
    lengths = {x.shape[1] for x in row if could_be_sequence(x)} - {1}
    dynamic = [{1: Dim.AUTO} if x.ndim > 1 and x.shape[1] in lengths else {} for x in row]
    try:
        return trace(row_model, row, dynamic, "the module")
    except InvalidArgument:
        if not any(dynamic):
            raise
        return trace(row_model, row, [], "the module")


def _checked_lengths(
    program: ExportedProgram, row_model: OneRow, sample: Sequence[Tensor], names: Sequence[str]
) -> dict[str, pb.Length]:
    lengths = traced_lengths(program, names)

    def holds_at(group: pb.Length, size: int) -> bool:
        cut = [
            x[:, :size] if lengths.get(name) is group else x for name, x in zip(names, row_of(sample, 0), strict=True)
        ]
        try:
            with torch.no_grad():
                return not differ(runner(program)(*cut), row_model(*cut))
        except Exception:
            return False

    for group in {id(length): length for length in lengths.values()}.values():
        if not holds_at(group, max(3, group.minimum)):
            lengths = {}
            break
        # Tracing rules out any size of 1, a length less one included, whether or not that matters.
        while 1 < group.minimum <= 3 and holds_at(group, group.minimum - 1):
            group.minimum -= 1
        varied = [lengths.get(name) is group for name in names]
        if (most := most_positions(row_model, row_of(sample, 0), varied)) and most < (group.maximum or most + 1):
            group.maximum = most
    if IDS in names and not lengths and (ids := sample[names.index(IDS)]).ndim == 2:
        only = pb.Length(minimum=ids.shape[1], maximum=ids.shape[1])  # so that other lengths are refused as such
        return {name: only for name, x in zip(names, sample, strict=True) if x.shape == ids.shape and name != LABELS}
    return lengths


def _padding_is_idle(
    row_model: OneRow, sample: Sequence[Tensor], lengths: Mapping[str, pb.Length], per_token: bool
) -> bool:
    """Whether the most padded row gives the same outputs without its padding."""
    row, limits = dict(zip(row_model.keywords or (), row_of(sample, 1), strict=True)), lengths[MASK]
    if row[MASK].ndim != 2 or not row[MASK].any():
        return False
    length = max(int(row[MASK][0].nonzero()[-1]) + 1, limits.minimum)
    cut = [x[:, :length] if lengths.get(name) is limits else x for name, x in row.items()]
    with torch.no_grad():
        padded = row_model(*row.values())
        return length < row[MASK].shape[1] and not differ(row_model(*cut), padded[:, :length] if per_token else padded)


def export_module(model: Any, rows: Rows, weights: np.ndarray | None, options: RegisterOptions) -> Exported:
    rows = with_numeric_targets(rows)
    if isinstance(model, torch.jit.ScriptModule):
        raise InvalidArgument("TorchScript cannot be exported; register the module that it was made from")
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    aliases = {name: first_names[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}
    scored = _scored(model, options.parameters, aliases)
    task = token_task(options.loss, getattr(getattr(model, "config", None), "is_encoder_decoder", False))
    if task.labels_are_input:
        if rows.targets is None or not rows.by_keyword:
            raise InvalidArgument("an encoder-decoder needs rows of ({'input_ids': …}, labels)")
        rows = replace(rows, inputs={**rows.inputs, LABELS: rows.targets}, targets=None)
    with plain_torch(), torch.random.fork_rng(devices=[]):
        private = private_copy(model, scored)
        named = dict(private.named_parameters())
        row_model = OneRow(private, list(rows.inputs) if rows.by_keyword else None)
        sample = _sample(rows, next(p.dtype for p in named.values() if p.is_floating_point()))
        with (widened := Widened(private)):
            outputs = row_model.settle(sample)
        program = _trace(row_model, sample)
        held: dict[str, Any] = {name: named[name].detach() for name in scored}
        for name in scored:  # a gradient has its parameter's type
            named[name].data = held[name].to(widened.dtype)
        with widened:
            for row in (1, 2):
                if what := _difference(runner(program), row_model, row_of(sample, row)):
                    raise InvalidArgument(
                        f"exporting the module changes {what}; a custom autograd.Function or a gradient hook is the "
                        "usual cause, so write that step with ordinary torch operators"
                    )
            lengths = _checked_lengths(program, row_model, sample, list(rows.inputs))
            if MASK in lengths and _padding_is_idle(row_model, sample, lengths, task.labels_align):
                lengths[MASK].mask = MASK  # the inputs of one length share this message

        graph = serialise(program, {id(p): name for name, p in named.items()}, "constant", held)
        spec = pb.ModelSpec(graph=graph, inputs=input_specs(rows, lengths), parameters=scored)
        exported = Exported(spec, held, rows, weights, {a: name for a, name in aliases.items() if name in scored})
        traced_output = program.graph.output_node().args[0][output_position(program)]
        sizes = traced_output.meta["val"].shape if lengths else ()
        exported.varying = [
            axis for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        ]
        exported.outputs, exported.originals = outputs, [p for p in model.parameters() if p.requires_grad]
        add_loss(exported, task.loss or options.loss)
        add_measures(exported, options.measures or {})
    return exported
