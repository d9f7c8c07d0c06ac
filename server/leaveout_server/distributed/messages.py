"""What ranks tell each other: a protobuf outline of plain values, and safetensors for the tensors among them."""

import dataclasses
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from leaveout.v1.graph_pb2 import Argument, ArgumentList
from leaveout_server.model import gradients as terms

_CLASSES = {kind.__name__: kind for kind in (terms.Gradients, terms.Whole, terms.Outer, terms.Lookup, terms.Tied)}
_SCALARS = {bool: "flag", int: "integer", float: "number", str: "text"}


def encode(value: Any) -> bytes:
    """Takes None, scalars, tensors, gradients, and lists and dicts of them."""
    tensors: dict[str, Tensor] = {}

    def tagged(tag: str, items: Any) -> Argument:
        return Argument(list=ArgumentList(items=[Argument(symbol=tag), *map(outline, items)]))

    def outline(item: Any) -> Argument:
        if item is None:
            return Argument()
        if type(item) in _SCALARS:
            fields: dict[str, Any] = {_SCALARS[type(item)]: item}
            return Argument(**fields)
        if isinstance(item, Tensor):
            # Row numbers stay on the host, even beside a GPU.
            name = f"{'host' if item.is_cpu else 'device'}/{len(tensors)}"
            tensors[name] = item.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return Argument(weight=name)
        if type(item) in _CLASSES.values():
            return tagged(type(item).__name__, (getattr(item, field.name) for field in dataclasses.fields(item)))
        return tagged("dict", item.items()) if isinstance(item, dict) else tagged("list", item)

    head = outline(value).SerializeToString()
    return len(head).to_bytes(8, "little") + head + (safetensors.torch.save(tensors) if tensors else b"")


def decode(data: bytes, device: torch.device) -> Any:
    end = 8 + int.from_bytes(data[:8], "little")
    tensors = safetensors.torch.load(data[end:]) if len(data) > end else {}

    def value(outline: Argument) -> Any:
        kind = outline.WhichOneof("kind")
        if kind == "weight":
            return tensors[outline.weight].to(device if outline.weight.startswith("device") else "cpu")
        if kind != "list":
            return getattr(outline, kind) if kind else None
        tag, *items = map(value, outline.list.items)
        return items if tag == "list" else dict(items) if tag == "dict" else _CLASSES[tag](*items)

    return value(Argument.FromString(data[8:end]))
