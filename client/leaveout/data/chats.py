"""Chat messages as templated text, cut into the assistant's parts and the others."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leaveout.v1.preparation_pb2 import TextPreparation
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.extras import needs_extra
from leaveout.wire.preparation.base import Place

Chat = Sequence[Mapping[str, Any]]


def chat_parts(chats: Sequence[Chat], description: TextPreparation, place: Place) -> np.ndarray:
    """[chats, parts] of strings, in which the second, fourth... parts are the assistant's."""
    if not description.chat_template:
        raise InvalidArgument(
            "the tokenizer has no chat template; set its chat_template, or pass prompts and completions"
        )
    with needs_extra("text"):
        from transformers.utils.chat_template_utils import render_jinja_template

    # It renders in Jinja's sandbox, which matters for a template that came from a server.
    def render(messages: Chat, **options: bool) -> Any:
        variables: dict[str, Any] = {**description.special_tokens, **options}
        return render_jinja_template([list(map(dict, messages))], chat_template=description.chat_template, **variables)

    every = []
    for row, chat in enumerate(chats):
        try:
            every.append(_parts(chat, render, "endgeneration" in description.chat_template))
        except Exception as error:
            raise place.error(row, f"is not a chat that the template can use: {first_line(error)}") from None
    parts = np.full((len(every), max(map(len, every))), "", object)
    for line, own in zip(parts, every, strict=True):
        line[: len(own)] = own
    return parts


def _parts(chat: Chat, render: Any, marked: bool) -> list[str]:
    if not all(isinstance(message, Mapping) and "role" in message for message in chat):
        raise ValueError("each message needs a 'role' and a 'content'")
    turns = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    if not turns:
        raise ValueError("it has no message from the assistant, so it has no loss")
    (text,), spans = render(chat, return_assistant_tokens_mask=marked)
    if marked:
        marks = list(itertools.chain.from_iterable(spans[0]))
    else:
        starts = [render(chat[: at + done], add_generation_prompt=not done)[0][0] for at in turns for done in (0, 1)]
        if not all(map(text.startswith, starts)):
            raise ValueError("it rewrites earlier turns, so mark the assistant's with {% generation %}")
        marks = list(map(len, starts))
    return [text[start:stop] for start, stop in itertools.pairwise([0, *marks, len(text)])]
