"""The server's log on standard error: one line a record, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum

from tensord_server.cli.output import printable


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {printable(record.message)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def start_logging(level: LogLevel, form: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form is LogFormat.json else _Text())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("tensord_server").setLevel(level.upper())
