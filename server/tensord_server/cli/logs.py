"""The server's log on standard error: one line a record, as text or as JSON."""

import json
import logging
from datetime import datetime, timezone
from enum import Enum

from tensord_server.cli.output import printable


class LogLevel(str, Enum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


class LogFormat(str, Enum):
    text = "text"
    json = "json"


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {printable(record.message)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, timezone.utc)
        fields = {
            "time": moment.isoformat(timespec="milliseconds"),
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
