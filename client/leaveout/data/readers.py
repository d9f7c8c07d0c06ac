"""Chooses the reader for a model's kind of input."""

from typing import Any

from leaveout.data.images import ImageReader
from leaveout.data.reader import Reader
from leaveout.data.tables import TableReader
from leaveout.data.text import TextReader
from leaveout.v1.preparation_pb2 import Preparation

_READERS: dict[Any, type[Reader]] = {None: Reader, "table": TableReader, "text": TextReader, "image": ImageReader}


def reader_for(preparation: Preparation, **settings: Any) -> Reader:
    return _READERS[preparation.WhichOneof("kind")](preparation, **settings)
