"""One line an event, on standard error: JSON for collectors, or text on a terminal."""

import json
import logging
import sys
import time
from typing import Any

from ap2serve.text import printable

logger = logging.getLogger("ap2serve")


def log(level: int, message: str, **fields: object) -> None:
    if logger.isEnabledFor(level):
        # Making the record here spares every request logging's search of the stack for its caller.
        logger.handle(
            logger.makeRecord(logger.name, level, "", 0, message, (), None, extra={"fields": fields})
        )


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        stamp = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03d}Z"
        level, message = record.levelname.lower(), record.getMessage()
        fields: dict[str, Any] = getattr(record, "fields", {})
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            return json.dumps({"time": stamp, "level": level, "message": message, **fields, **trace})
        pairs = "".join(f" {name}={value}" for name, value in fields.items())
        return "\n".join([printable(f"{stamp} {level:7} {message}{pairs}"), *trace.values()])


def configure_logging(level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        Formatter(log_format == "json" or (log_format == "auto" and not sys.stderr.isatty()))
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger.setLevel(level.upper())
    for parser in ("python_multipart", "PIL"):  # what they find in bad input is in the reply already
        logging.getLogger(parser).setLevel(logging.CRITICAL)
