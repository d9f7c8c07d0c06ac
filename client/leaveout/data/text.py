"""Reads texts, pairs of texts, and prompts with completions, for a model that has a tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leaveout.data.chats import chat_parts
from leaveout.data.chunks import is_chat
from leaveout.data.reader import Columns, Reader, has_items, one_of
from leaveout.wire.columns import objects
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.preparation.base import Place
from leaveout.wire.rows import CHAT, COMPLETION, IDS, ONLY_INPUT, TEXT


class TextReader(Reader):
    """The same model may be asked about texts and about chats, so it hands chats on as they come."""

    rows_at_once, reads_items = 1024, True

    def is_example(self, given: Any, target: Any) -> bool:
        return not isinstance(target, str) or self.task.generative or target in self.class_names

    def pick(self, named: dict[str, Any], targets: Any, from_dataset: bool) -> tuple[Any, Any]:
        if IDS in named or ONLY_INPUT in named:
            return super().pick(named, targets, from_dataset)
        prompts = self.task.generative and COMPLETION in named
        targets = named.pop(COMPLETION) if prompts else targets
        texts = one_of(named, ("prompt", TEXT) if prompts else ("messages", TEXT))
        if (second := named.get("text_pair")) is not None:
            texts = [(texts, second)] if isinstance(texts, str) else list(zip(texts, second, strict=True))
        return texts, targets

    def is_raw(self, inputs: Any) -> bool:
        if not has_items(inputs):
            return False
        first = next(iter(inputs))
        if isinstance(first, Sequence | np.ndarray) and not isinstance(first, str) and len(first):
            first = first[0]
        return isinstance(first, str | Mapping) or first is None or (hasattr(inputs, "iloc") and inputs.ndim == 1)

    def raw(self, inputs: Any, targets: Any, place: Place) -> tuple[Columns, Any]:
        if is_chat(next(iter(inputs))):
            if targets is not None:
                raise InvalidArgument("chats take no targets; make the answer the assistant's last message")
            return {CHAT: chat_parts(list(inputs), self.preparation.text, place)}, None
        texts = _strings(inputs, place, "text")
        if self.task.generative and targets is not None:
            return {TEXT: texts, COMPLETION: _strings(targets, place, "completion")}, None
        return {TEXT: texts}, targets

    def readable(self, raw: Columns) -> Columns:
        return {CHAT: objects(map("".join, raw[CHAT]))} if CHAT in raw else raw


def _strings(given: Any, place: Place, what: str) -> np.ndarray:
    """An array with one string for each row, or with a pair of them."""
    items = list(given)
    pairs = isinstance(items[0], tuple | list | np.ndarray)
    for row, item in enumerate(items):
        own = item if pairs and isinstance(item, tuple | list | np.ndarray) else [item]
        if len(own) != 1 + pairs or not all(isinstance(text, str) for text in own):
            raise place.error(row, f"has {item!r:.60} for its {what}, which is no string; fill it in or drop the row")
        try:
            "".join(own).encode()
        except UnicodeEncodeError:
            raise place.error(row, f"has half of a surrogate pair in its {what}; mend or drop the row") from None
    return np.array(items, object) if pairs else objects(map(str, items))
