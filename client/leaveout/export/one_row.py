"""A private copy of a module, as a function of one row."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leaveout.export.tokenizer import text_config
from leaveout.export.tracing import differ
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.rows import IDS, MASK


def private_copy(module: nn.Module, scored: Sequence[str]) -> nn.Module:
    """On the CPU and in evaluation mode. Frozen weights, which may be most of memory, are shared."""
    memo: dict[int, Any] = {}
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
            raise InvalidArgument(f"the parameter {name!r} holds no values; load or train the model first")
        if name in scored and not parameter.is_floating_point():
            raise InvalidArgument(f"the parameter {name!r} is {parameter.dtype}; only floats can be scored")
        memo[id(parameter)] = nn.Parameter(parameter.detach().to("cpu", copy=name in scored), name in scored)
    for part in module.modules():
        for value in [*vars(part).values(), *part.buffers(recurse=False)]:
            if isinstance(value, Tensor):
                memo.setdefault(id(value), value.detach().to("cpu", copy=True))
    try:
        private = copy.deepcopy(module, memo).eval()
    except Exception as error:
        raise InvalidArgument(f"the module cannot be copied: {first_line(error)}; remove that attribute") from error
    for part in private.modules():
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False  # type: ignore[union-attr]
        if getattr(getattr(part, "config", None), "_experts_implementation", None) and hasattr(part, "num_experts"):
            part.config._experts_implementation = "batched_mm"  # type: ignore[union-attr]
    return private


class OneRow(nn.Module):
    """Takes inputs by position, and returns a tensor whose first axis counts the rows.

    An encoder-decoder is given its labels, from which it makes its decoder's inputs as in training.
    """

    def __init__(self, model: nn.Module, keywords: Sequence[str] | None) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords
        self.squeezed = self.doubled = False

    def plain(self, *inputs: Tensor) -> Tensor:
        named = dict(zip(self.keywords, inputs, strict=True)) if self.keywords else {}
        pad = getattr(text_config(getattr(self.model, "config", None)), "pad_token_id", None)
        if pad and {IDS, MASK} <= named.keys() and named[IDS].shape == named[MASK].shape:
            # Token lists are padded with 0, and a decoder that classifies finds its last token by its own pad.
            named[IDS] = named[IDS].masked_fill((named[MASK] == 0) & (named[IDS] == 0), pad)
        result = self.model(**named) if named else self.model(*inputs)
        output = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
        if not isinstance(output, Tensor):
            raise InvalidArgument(
                f"the module returns {type(result).__name__}; wrap it so that it returns a tensor, or has .logits"
            )
        return output

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.doubled:
            return self.plain(*(torch.cat([x, x]) for x in inputs))[:1]
        return self.plain(*inputs)[None] if self.squeezed else self.plain(*inputs)

    def settle(self, sample: Sequence[Tensor]) -> Tensor:
        """Works out how to run one row, and returns the first row's outputs."""
        try:
            with torch.no_grad():
                together = self.plain(*sample)
        except InvalidArgument:
            raise
        except Exception as error:
            shapes = ", ".join(f"{x.dtype} {list(x.shape[1:])}" for x in sample)
            raise InvalidArgument(
                f"the module fails on rows of {shapes}: {first_line(error)}. Pass them as its forward takes them"
            ) from error
        if together.shape[:1] != sample[0].shape[:1]:
            raise InvalidArgument(
                f"the module gives outputs {list(together.shape)} for {len(sample[0])} rows; "
                "its first axis must count the rows"
            )
        with torch.no_grad():
            try:
                shape = self.plain(*row_of(sample, 0)).shape
            except Exception:  # such as a squeeze() that takes the rows' axis with it
                shape = None
            self.squeezed = shape == together.shape[1:]
            self.doubled = not self.squeezed and shape != together[:1].shape
            alone = torch.cat([self(*row_of(sample, row)) for row in range(len(together))])
            if differ(alone, together, floor=1e-3):
                if differ(self.plain(*sample), together):
                    raise InvalidArgument("the module is random in evaluation mode; make that follow `self.training`")
                raise InvalidArgument(
                    "a row's outputs depend on the other rows of its batch, so it has no loss of its own; "
                    "check for BatchNorm without running statistics, or a sequence layer without batch_first=True"
                )
        return alone[:1]


def row_of(sample: Sequence[Tensor], number: int) -> list[Tensor]:
    return [x[number : number + 1].clone() for x in sample]
