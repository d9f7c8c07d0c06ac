"""Strings to token ids, and to labels that say which tokens' loss counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leaveout.v1.preparation_pb2 import TextPreparation
from leaveout.wire.columns import Column
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.extras import needs_extra
from leaveout.wire.preparation.base import Place, Raw, require
from leaveout.wire.rows import CHAT, COMPLETION, IDS, IGNORED, LABELS, MASK, TEXT, TYPES, padded
from leaveout.wire.tasks import token_task

_FIELDS = {IDS: "ids", MASK: "attention_mask", TYPES: "type_ids"}
_WIDEST = 2**20


def _load(definition: bytes) -> Any:
    with needs_extra("server"):
        from tokenizers import Tokenizer

    try:
        return Tokenizer.from_buffer(definition)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in its Rust is no Exception
        raise InvalidArgument(f"the tokenizer cannot be read: {first_line(error)}") from None


def _strings(raw: Raw, name: str, axes: Sequence[int]) -> np.ndarray:
    values = raw[name]
    if values.ndim not in axes or not values.size or not isinstance(values.flat[0], str):
        raise InvalidArgument(f"{name!r} must hold strings, with one entry for each row")
    return values


class TextPreparer:
    """`names` are the model's inputs; a lone one takes the ids. `widths` says how far to pad each at least."""

    def __init__(
        self,
        description: TextPreparation,
        definition: bytes,
        names: Sequence[str],
        loss: str,
        widths: Mapping[str, int] | None = None,
    ) -> None:
        self._description, self._task, self._widths = description, token_task(loss), widths or {}
        self._fields = {name: _FIELDS.get(name, "ids") for name in names if name != LABELS}
        if list(self._fields.values()).count("ids") != 1:
            raise InvalidArgument(f"a model with a tokenizer can take only the inputs {', '.join(_FIELDS)}")
        if description.max_length < 0 or not 0 <= description.width <= _WIDEST:
            raise InvalidArgument("a text's max_length and width must be 0 or more, and its width at most 2**20")
        self.fillers = {name: description.pad_id * (field == "ids") for name, field in self._fields.items()}
        self.tokenizer = _load(definition)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        if description.truncate:
            if description.max_length <= self.tokenizer.num_special_tokens_to_add(True):
                raise InvalidArgument(f"max_length={description.max_length} leaves no room for any text; raise it")
            side = "left" if description.keep_end else "right"
            self.tokenizer.enable_truncation(description.max_length, direction=side)

    def _encode(self, texts: Sequence[Any], place: Place, special_tokens: bool = True) -> list[Any]:
        encodings, most = (
            self.tokenizer.encode_batch(texts, add_special_tokens=special_tokens),
            self._description.max_length,
        )
        for row, encoding in enumerate(encodings):
            if not len(encoding):
                raise place.error(row, "has no text; drop it")
            if most and len(encoding) > most:
                raise place.error(
                    row, f"has {len(encoding)} tokens, but the model takes {most}; register with max_length to cut rows"
                )
        return encodings

    def apply(self, raw: Raw, place: Place) -> tuple[dict[str, Column], np.ndarray | None]:
        names = [CHAT] if CHAT in raw else [TEXT, COMPLETION] if COMPLETION in raw else [TEXT]
        require(raw, names)
        labels = None
        if names != [TEXT] and self._task.labels_align:
            parts = _strings(raw, CHAT, [2]) if CHAT in raw else np.stack([_strings(raw, x, [1]) for x in names], 1)
            encodings = self._encode(["".join(own) for own in parts], place, special_tokens=CHAT not in raw)
            labels = [_counted(encoding, own) for encoding, own in zip(encodings, parts, strict=True)]
        elif self._task.labels_are_input:
            if names != [TEXT, COMPLETION]:
                raise InvalidArgument("an encoder-decoder takes (prompts, completions)")
            encodings = self._encode(_strings(raw, TEXT, [1]).tolist(), place)
            labels = self._labels(_strings(raw, COMPLETION, [1]).tolist(), place)
        elif names == [TEXT]:
            texts = _strings(raw, TEXT, [1, 2] if raw[TEXT].shape[1:] == (2,) else [1]).tolist()
            encodings = self._encode([own if isinstance(own, str) else tuple(own) for own in texts], place)
            if self._task.labels_align and MASK not in self._fields:  # nothing else would mark the padding
                labels = [np.array([IGNORED, *own.ids[1:]]) for own in encodings]
        else:
            raise InvalidArgument("completions and chats are for a language model, with loss='causal_lm'")
        width, left = self._width(list(map(len, encodings)), place), self._description.pad_left
        inputs: dict[str, Column] = {
            name: padded([getattr(own, field) for own in encodings], self.fillers[name], width, left)
            for name, field in self._fields.items()
        }
        if labels is not None and self._task.labels_are_input:
            return inputs, padded(labels, IGNORED, self._widths.get(LABELS, 0))
        return inputs, None if labels is None else padded(labels, IGNORED, width, left)

    def _labels(self, texts: Sequence[str], place: Place) -> list[np.ndarray]:
        """An encoder-decoder's labels, with the special tokens of the target language."""
        description = self._description
        if not description.HasField("label_tokens"):
            return [np.array(own.ids) for own in self._encode(texts, place)]
        before, after = description.label_tokens.before, description.label_tokens.after
        room = max(1, description.max_length - len(before) - len(after)) if description.truncate else None
        kept = slice(-room, None) if room and description.keep_end else slice(room)
        return [np.array([*before, *own.ids[kept], *after]) for own in self._encode(texts, place, special_tokens=False)]

    def _width(self, lengths: Sequence[int], place: Place) -> int:
        own, longest = self._description.width, max(lengths)
        if 0 < own < longest > min(lengths):
            raise place.error(
                lengths.index(longest),
                f"has {longest} tokens, so the rows beside it would be padded beyond the usual {own}, which changes "
                f"this model's outputs; pass it on its own, or register with max_length={own}",
            )
        return max(own, longest, *(self._widths.get(name, 0) for name in self._fields))

    def probe(self, text: str) -> dict[str, list[int]]:
        """The inputs for the first few tokens of a text."""
        encoding = self.tokenizer.encode(text)
        row = {name: getattr(encoding, field)[:6] for name, field in self._fields.items()}
        return row | ({LABELS: encoding.ids[:6]} if self._task.labels_are_input else {})

    def decode(self, inputs: Mapping[str, np.ndarray]) -> list[str]:
        ids = next(inputs[name] for name, field in self._fields.items() if field == "ids")
        real = inputs[MASK] != 0 if MASK in inputs else ids != self._description.pad_id
        return self.tokenizer.decode_batch([row[own].tolist() for row, own in zip(ids, real, strict=True)])


def _counted(encoding: Any, parts: Sequence[str]) -> np.ndarray:
    """Labels for the tokens that end in every second part. The parts are tokenised as one text, as in training."""
    ends = np.cumsum([len(part) for part in parts])
    last = np.array([end for _, end in encoding.offsets])
    # A token that the tokenizer adds, such as a closing one, has no offsets, and follows the one before it.
    owners = np.searchsorted(ends, np.maximum.accumulate(last) - 1, "right")
    return np.where(owners % 2 == 1, encoding.ids, IGNORED)
