"""LSTM, GRU and plain recurrent layers, written as linear layers so that they share the fast route."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.backends.graph.execution import Execution

State = tuple[Tensor, ...]
Step = Callable[[Tensor, Tensor, State], State]
T = TypeVar("T")


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return (torch.lerp(candidate, state[0], (x[1] + h[1]).sigmoid()),)


_STEPS: dict[str, Step] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, state: ((from_input + from_hidden).relu(),),
}


class Product(NamedTuple):
    weight: Any
    bias: Any


def products(parameters: Sequence[T], has_biases: bool, passes: int) -> list[list[Product]]:
    """Sorts ATen's flat list into each pass's input, hidden and (if any) projection products."""
    each = len(parameters) // passes
    result = []
    for start in range(0, len(parameters), each):
        own = parameters[start : start + each]
        biases = own[2:4] if has_biases else (None, None)
        projection = [Product(own[-1], None)] if each % 2 else []
        result.append([Product(own[0], biases[0]), Product(own[1], biases[1]), *projection])
    return result


def check_sequence(named: Mapping[str, Any]) -> None:
    """Layers are found from the graph alone, so a recurrent node must spell its own out."""
    parameters, layers, biases, both = (named[key] for key in ("params", "num_layers", "has_biases", "bidirectional"))
    if isinstance(parameters, list) and isinstance(layers, int) and layers > 0 and {biases, both} <= {False, True}:
        each = len(parameters) / (layers * (1 + both))
        if each - 2 * biases in (2, 3):
            return
    raise InvalidArgument("a recurrent layer's weights do not match its numbers of layers and directions")


def _sequence(
    step: Step,
    run: Execution,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    directions = 1 + bidirectional
    passes = products(parameters, has_biases, layers * directions)
    starts = [initial] if isinstance(initial, Tensor) else initial
    time = int(batch_first)
    finals = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            of_input, of_hidden, *projection = passes[number]
            state = tuple(start[number] for start in starts)
            order = slice(None, None, -1 if direction else 1)
            hidden = []
            for from_input in run.linear(x, *of_input).unbind(time)[order]:
                state = step(from_input, run.linear(state[0], *of_hidden), state)
                if projection:
                    state = (run.linear(state[0], *projection[0]), *state[1:])
                run.saw(from_input.expand(4, *from_input.shape))  # the gates that backward keeps
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[order], time))
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(part) for part in zip(*finals, strict=True))


def _cell(
    step: Step,
    run: Execution,
    x: Tensor,
    previous: Tensor | Sequence[Tensor],
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Tensor | State:
    state = (previous,) if isinstance(previous, Tensor) else tuple(previous)
    from_hidden = run.linear(state[0], hidden_weight, hidden_bias)
    state = step(run.linear(x, input_weight, input_bias), from_hidden, state)
    return state if len(state) > 1 else state[0]


SEQUENCES = {f"aten.{kind}.input": partial(_sequence, step) for kind, step in _STEPS.items()}
CELLS = {f"aten.{kind}_cell.default": partial(_cell, step) for kind, step in _STEPS.items()}
