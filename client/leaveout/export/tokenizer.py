"""A Hugging Face tokenizer as a stored description."""

import copy
from collections.abc import Sequence
from typing import Any

from leaveout.arguments import whole_number
from leaveout.v1.preparation_pb2 import SpecialTokens, TextPreparation
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.extras import is_instance

_NO_LIMIT = 2**31
PROBES = ("Hello, world! It's 12.50 at the Café.", " two  spaces\nand a line")


def text_config(config: Any) -> Any:
    """The language model's config, which a model of text and pictures keeps apart."""
    return getattr(config, "text_config", None) or config


def stated_positions(config: Any) -> int:
    """The most tokens that a model's config allows, or 0 for any number."""
    return max(0, getattr(text_config(config), "max_position_embeddings", None) or 0)


def describe_tokenizer(
    tokenizer: Any, config: Any, max_length: int | None, makes_labels: bool
) -> tuple[TextPreparation, bytes]:
    """The description, which lacks its blob's digest, and that blob. `config` is the model's, if it has one."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not is_instance(backend, "tokenizers", "Tokenizer"):
        raise InvalidArgument(
            f"the tokenizer must be a fast Hugging Face one, not {type(tokenizer).__name__}; or pass token ids"
        )
    bare = backend is tokenizer
    # A wrapper's padding and truncation are only what its last call left behind.
    padding: dict[str, Any] = (bare and backend.padding) or {}
    truncation: dict[str, Any] = (bare and backend.truncation) or {}
    if padding.get("pad_to_multiple_of") or truncation.get("strategy", "longest_first") != "longest_first":
        raise InvalidArgument("pad_to_multiple_of, and cutting one text of a pair, are not supported; pass token ids")
    own = type(backend).from_str(backend.to_str())
    own.no_padding()
    own.no_truncation()
    tokenizer = tokenizer if bare else copy.deepcopy(tokenizer)  # calls change it
    if not bare and any(own.encode(text).ids != tokenizer(text)["input_ids"] for text in PROBES):
        raise InvalidArgument(f"{type(tokenizer).__name__} changes its tokens in Python; pass its token ids instead")

    positions = stated_positions(config) or _NO_LIMIT
    limit = min(positions, getattr(tokenizer, "model_max_length", None) or _NO_LIMIT)
    max_length = truncation.get("max_length") if max_length is None else max_length
    if max_length is not None and not 0 < whole_number(max_length, "max_length") <= positions:
        raise InvalidArgument(f"max_length must be from 1 to {positions}, not {max_length}")
    pads: Sequence[Any] = [
        getattr(text_config(config), "pad_token_id", None),
        getattr(tokenizer, "pad_token_id", None),
        (backend.padding or {}).get("pad_id"),
        getattr(tokenizer, "eos_token_id", None),
    ]
    template = getattr(tokenizer, "chat_template", None)
    description = TextPreparation(
        pad_id=next((pad for pad in pads if isinstance(pad, int) and pad >= 0), 0),
        pad_left=getattr(tokenizer, "padding_side", padding.get("direction")) == "left",
        width=padding.get("length") or 0,
        max_length=max_length or limit % _NO_LIMIT,
        truncate=max_length is not None,
        keep_end=getattr(tokenizer, "truncation_side", truncation.get("direction")) == "left",
        chat_template=(template.get("default") if isinstance(template, dict) else template) or "",
        special_tokens={k: v for k, v in getattr(tokenizer, "special_tokens_map", {}).items() if isinstance(v, str)},
        label_tokens=_label_tokens(tokenizer, own) if makes_labels and not bare else None,
    )
    return description, own.to_str().encode()


def _label_tokens(tokenizer: Any, own: Any) -> SpecialTokens | None:
    """What `text_target=` puts around a text, if that is not what a source text gets."""
    try:
        found = [tokenizer(text_target=text)["input_ids"] for text in PROBES]
    except Exception as error:
        raise InvalidArgument(f"the tokenizer fails on `text_target`: {first_line(error)}; set its tgt_lang") from None
    if found == [own.encode(text).ids for text in PROBES]:
        return None
    texts = [own.encode(text, add_special_tokens=False).ids for text in PROBES]
    for start in range(len(found[0]) - len(texts[0]) + 1):
        before, after = found[0][:start], found[0][start + len(texts[0]) :]
        if found == [before + text + after for text in texts]:
            return SpecialTokens(before=before, after=after)
    raise InvalidArgument(
        f"{type(tokenizer).__name__} has other tokens for targets than for sources; pass token ids, "
        "with labels from `text_target=`"
    )
