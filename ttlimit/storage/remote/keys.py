"""Storage keys: `ttlimit:KIND:NAME`, followed by `:KEY` unless the key is None."""

from typing import NamedTuple

from ...core.validation import Key

NAMESPACE = b"ttlimit:"
KINDS = ("concurrency", "counter", "paced", "rolling", "ttl")


class RecordId(NamedTuple):
    """A decoded storage key."""

    kind: str
    name: str
    key: Key

    @property
    def storage_key(self) -> bytes:
        return encode_key(encode_prefix(self.kind, self.name), self.key)


def encode_prefix(kind: str, name: str) -> bytes:
    return b"%b%b:%b" % (NAMESPACE, kind.encode(), _escape(name).replace(b":", b"%3A"))


def encode_key(prefix: bytes, key: Key) -> bytes:
    return prefix if key is None else prefix + b":" + _escape(key)


def decode_key(storage_key: bytes) -> RecordId | None:
    """Return None if no limiter can have produced `storage_key`."""
    try:
        _, kind, name, *key = storage_key.decode("utf-8", "surrogatepass").split(":", 3)
    except ValueError:
        return None
    name = _unescape(name.replace("%3A", ":"))
    record_id = RecordId(kind, name, _unescape(*key) if key else None)
    return record_id if kind in KINDS and name and record_id.storage_key == storage_key else None


def _unescape(text: str) -> str:
    return text.replace("%7B", "{").replace("%25", "%")


def _escape(text: str) -> bytes:
    # A brace starts a Redis Cluster hash tag, which would put all of a limiter's keys in one slot.
    return text.replace("%", "%25").replace("{", "%7B").encode("utf-8", "surrogatepass")
