"""Columns as text for people."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_MOST_LINES = 24


def printable(text: str) -> str:
    """Keeps users' text from moving the cursor or breaking a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float | np.floating) else printable(str(value))


def format_table(title: str, columns: Mapping[str, Any], most_lines: int = _MOST_LINES) -> str:
    count = len(next(iter(columns.values())))
    half = most_lines // 2
    shown = list(range(count)) if count <= most_lines else [*range(half), None, *range(count - half, count)]
    cells = [[name, *("…" if at is None else cell(column[at]) for at in shown)] for name, column in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    lines = ("  ".join(map(str.rjust, line, widths)) for line in zip(*cells, strict=True))
    return "\n".join([*filter(None, [printable(title)]), *lines])
