"""Turns a fuzzer's bytes into choices, so that most inputs get past the first check."""

import math

from leaveout.v1 import data_pb2

SMALL = [1, 2, 0, 1, 2, 3, -1, 4]
EXTREME = [-2, -7, 65, 2**16, 2**24, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**31), -(2**63)]
FLOATS = [1.0, 0.5, 0.0, 2.0, -1.0, 1e-30, 1e30, 1e300, math.inf, -math.inf, math.nan]
WORDS = ["a", "b", "", "1", "é\0"]


class Choices:
    """Once the bytes run out, each choice is its first option."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        return sum(next(self._bytes, 0) << shift for shift in range(0, (count - 1).bit_length(), 8)) % count

    def pick(self, options):
        return options[self.below(len(options))]

    def rarely(self, one_in=8):
        return self.below(one_in) == one_in - 1

    def several(self, make, most=3):
        return [make() for _ in range(self.below(most + 1))]

    def integer(self):
        return self.pick(EXTREME if self.rarely(5) else SMALL)

    def number(self):
        return self.pick(FLOATS)

    def rest(self):
        return bytes(self._bytes)

    def tensor(self, shape=None):
        """A Tensor message, which mostly has `shape` and fills it."""
        shape = self.several(self.integer) if shape is None or self.rarely() else shape
        count = math.prod(shape) if 0 <= math.prod(shape) <= 16 and not self.rarely() else self.below(5)
        tensor = data_pb2.Tensor(shape=[] if self.rarely() else shape, dtype=self.below(16))
        makers = {"values": self.number, "integers": self.integer, "strings": lambda: self.pick(WORDS), "files": bytes}
        for _ in range(1 + self.rarely(16)):
            field = self.pick(["values", "integers", "strings", *makers, "packed"])
            if field == "packed":
                tensor.packed = bytes(self.below(256) for _ in range(count * self.pick([8, 4, 2, 1])))
            else:
                getattr(tensor, field).extend(makers[field]() for _ in range(count))
        if self.rarely():
            tensor.positions.flat[:] = [self.integer() if self.rarely() else at for at in range(count)]
        return tensor
