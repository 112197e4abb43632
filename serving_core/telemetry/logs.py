"""Log lines, plain or JSON, that carry the id of the request that they are about."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime

REQUEST_ID = ContextVar("request_id", default="")
REQUESTS = logging.getLogger("requests_served")  # one line for each request, if enabled

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class PlainFormatter(logging.Formatter):
    """One line of text for each record, with control characters replaced by spaces."""

    def __init__(self, process: str) -> None:
        super().__init__(datefmt="%H:%M:%S")
        self._process = process

    def formatMessage(self, record: logging.LogRecord) -> str:
        request = [f"[{REQUEST_ID.get()}]"] if REQUEST_ID.get() else []
        fields = [f"{name}={value}" for name, value in getattr(record, "fields", {}).items()]
        words = [self.formatTime(record, self.datefmt), self._process, record.levelname, *request, record.message]
        return _CONTROL_CHARACTERS.sub(" ", " ".join([*words, *fields]))


class JsonFormatter(logging.Formatter):
    """One JSON object for each record."""

    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "process": self._process,
            "request_id": REQUEST_ID.get() or None,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
