"""Store errors, and helpers for error and log messages."""

import re
import sys


class StoreUnavailable(Exception):
    """A shared store cannot be used, or did not respond within its timeout."""

    key_text = ""
    """The part of the message that names a key, if any."""

    def format_for_log(self) -> str:
        """Return the message without the key, which may identify a person."""
        return str(self).replace(self.key_text, "one key") if self.key_text else str(self)


class TransientStoreError(StoreUnavailable):
    """A failure such as a timeout or a restart, after which a waiter retries."""


def format_value(value: object) -> str:
    """Return the `repr` of an argument for a message, without credentials, and truncated."""
    if isinstance(value, int) and value.bit_length() > 200:  # `repr` raises on very large ints
        return f"a number of {value.bit_length():,} bits"
    text = repr(value)
    if "://" in text or "password" in text:
        text = redact_credentials(text[:1000])
    return text if len(text) <= 80 else f"{text[:50]}... (a long {type(value).__name__})"


def redact_credentials(text: str) -> str:
    """Remove the user information and `password=` values of any URLs in `text`."""
    return re.sub(r"(?<![^\s'])([\w+]+://)?[^\s']*@|(password\s*=\s*)\S+", r"\1\2...", text)


def log_warning(message: str, *args: object) -> None:
    import logging

    values = [
        each.format_for_log() if isinstance(each, StoreUnavailable) else each for each in args
    ]
    logging.getLogger("ttlimit").warning(message, *values)


def log_error(message: str, *args: object) -> None:
    """Log an error, with the traceback of the exception being handled, if any."""
    import logging

    logging.getLogger("ttlimit").error(message, *args, exc_info=sys.exception())
