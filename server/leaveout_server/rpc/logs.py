"""Log lines. None holds a token, a URL's password or anything from a user's rows."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        # gRPC and other libraries put an error's text into their messages.
        own = record.name.startswith("leaveout") or not record.exc_info
        message = record.getMessage() if own else f"{record.name} failed"
        fields: dict[str, Any] = dict(getattr(record, "fields", {}))
        if record.exc_info and (error := record.exc_info[1]):  # its message is left out, as that may quote a row
            trace = [f"{at.filename}:{at.lineno} in {at.name}" for at in traceback.extract_tb(error.__traceback__)]
            fields |= {"error": type(error).__name__, "trace": trace}
        if self._as_json:
            return json.dumps({"time": time, "level": record.levelname.lower(), "message": message, **fields})
        return " ".join([time, record.levelname, message, *(f"{name}={value}" for name, value in fields.items())])


def configure(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("leaveout_server").setLevel(level.upper())
