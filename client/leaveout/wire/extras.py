"""Libraries that may not be installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from leaveout.wire.errors import FailedPrecondition


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise FailedPrecondition(
            f'this needs {error.name}; install leaveout with its {extra} extra, as in pip install ".[{extra}]"'
        ) from None


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing the library: one that has not been imported cannot have made the value."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
