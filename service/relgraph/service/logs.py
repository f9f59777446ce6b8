"""Structured logging as JSON lines. JSON escapes newlines, so a caller's text cannot forge a log line."""

import json
import logging
from datetime import UTC, datetime

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        extra_fields = {name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES}
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **extra_fields,
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def configure_json_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("relgraph").setLevel(level.upper())
