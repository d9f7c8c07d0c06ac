"""A Hugging Face tokenizer as a stored description."""

from collections.abc import Sequence
from typing import Any

from leaveout.errors import InvalidArgument
from leaveout.extras import is_instance
from leaveout.requests import whole_number
from leaveout.v1.preparation_pb2 import TextPreparation

_NO_LIMIT = 2**31
_PROBES = ("Hello, world! It's 12.50 at the Café.", " two  spaces\nand a line")


def describe_tokenizer(tokenizer: Any, config: Any, max_length: int | None) -> tuple[TextPreparation, bytes]:
    """The description, which lacks its blob's digest, and that blob. `config` is the model's, if it has one."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not is_instance(backend, "tokenizers", "Tokenizer"):
        raise InvalidArgument(
            f"the tokenizer must be a fast Hugging Face one, not {type(tokenizer).__name__}; or pass token ids"
        )
    # Each call leaves its own padding and truncation behind in the original.
    own = type(backend).from_str(backend.to_str())
    own.no_padding()
    own.no_truncation()
    if backend is not tokenizer and any(own.encode(text).ids != tokenizer(text)["input_ids"] for text in _PROBES):
        raise InvalidArgument(f"{type(tokenizer).__name__} changes its tokens in Python; pass its token ids instead")

    limits = [getattr(tokenizer, "model_max_length", None), getattr(config, "max_position_embeddings", None)]
    limit = min((size for size in limits if size and size < _NO_LIMIT), default=0)
    if max_length is not None and not 0 < whole_number(max_length, "max_length") <= (limits[1] or _NO_LIMIT):
        raise InvalidArgument(f"max_length must be from 1 to {limits[1] or _NO_LIMIT}, not {max_length}")
    pads: Sequence[Any] = [
        getattr(config, "pad_token_id", None),
        getattr(tokenizer, "pad_token_id", None),
        (backend.padding or {}).get("pad_id"),
        getattr(tokenizer, "eos_token_id", None),
    ]
    template = getattr(tokenizer, "chat_template", None)
    description = TextPreparation(
        pad_id=next((pad for pad in pads if isinstance(pad, int) and pad >= 0), 0),
        max_length=max_length or limit,
        truncate=max_length is not None,
        keep_end=getattr(tokenizer, "truncation_side", "") == "left",
        chat_template=(template.get("default") if isinstance(template, dict) else template) or "",
        special_tokens={k: v for k, v in getattr(tokenizer, "special_tokens_map", {}).items() if isinstance(v, str)},
    )
    return description, own.to_str().encode()
