"""Whether, and how, a model's targets are tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenTask:
    loss: str = ""  # the built-in loss that it implies
    generative: bool = False  # the targets are text, so a row needs no other
    labels_align: bool = False  # a row has one label for each of its own tokens
    labels_are_input: bool = False  # the model is given the labels, as a decoder's input


NO_TOKENS = TokenTask()
NEXT_TOKEN = TokenTask("causal_lm", generative=True, labels_align=True)
SEQUENCE_TO_SEQUENCE = TokenTask("seq2seq_lm", generative=True, labels_are_input=True)


def token_task(loss: object, encoder_decoder: bool = False) -> TokenTask:
    task = next((task for task in (NEXT_TOKEN, SEQUENCE_TO_SEQUENCE) if task.loss == loss), NO_TOKENS)
    return SEQUENCE_TO_SEQUENCE if task.generative and encoder_decoder else task
