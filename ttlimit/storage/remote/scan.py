"""The filter and the result pages of a scan over a shared store's records."""

from typing import NamedTuple

from ...core.validation import Key
from .keys import KINDS, NAMESPACE, RecordId, decode_key, encode_prefix

PAGE_SIZE = 256
"""Keeps a page of the largest sliding logs to a few megabytes."""


class ScanFilter(NamedTuple):
    """A field that is None matches every record."""

    kind: str | None = None
    name: str | None = None
    keys: tuple[Key, ...] | None = None

    @property
    def kinds(self) -> tuple[str, ...]:
        return KINDS if self.kind is None else (self.kind,)

    def list_storage_keys(self) -> list[bytes] | None:
        """Return every matching storage key, or None if finding them needs a scan."""
        if self.name is None or self.keys is None:
            return None
        return [
            RecordId(kind, self.name, key).storage_key for kind in self.kinds for key in self.keys
        ]

    def list_prefixes(self) -> list[bytes]:
        """Return prefixes that cover every matching storage key."""
        if self == MATCH_ALL:
            return [NAMESPACE]
        return [encode_prefix(kind, self.name or "") for kind in self.kinds]

    def matches(self, storage_key: bytes) -> bool:
        if self == MATCH_ALL:
            return True
        record_id = decode_key(storage_key)
        return (
            record_id is not None
            and self.kind in (None, record_id.kind)
            and self.name in (None, record_id.name)
            and (self.keys is None or record_id.key in self.keys)
        )


MATCH_ALL = ScanFilter()


class ScanPage(NamedTuple):
    now_us: int
    """The time by the store's clock."""
    records: dict[bytes, bytes]
    """Encoded records by storage key."""

    def apply_filter(self, scan_filter: ScanFilter) -> "ScanPage":
        records = {key: record for key, record in self.records.items() if scan_filter.matches(key)}
        return ScanPage(self.now_us, records)
