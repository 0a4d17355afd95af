"""The syntax of rate strings."""

import re
from typing import NamedTuple

from .period import NUMBER_PATTERN, UNIT_PATTERN, parse_number
from .validation import MAX_LIMIT

_CLAUSE = rf"""(?xi)
    (?P<count> {NUMBER_PATTERN} ) \s?
    (?: (?P<prefix> [kmgt]i? )? (?P<data> bytes? | bits? | b ) | (?P<scale> k | m(?=.) ) )? \s?
    (?: (?P<concurrent> concurrent ) (?: \s (?: requests? | calls? ) )?
      | (?: r | reqs? | requests? | calls? | tokens? | times? | [tq](?=p) )? \s?
        (?: / | per | every | an?\s | in\s | (?P<acronym> (?<=[rtqb])p ) ) \s?
        (?P<period> (?: {NUMBER_PATTERN} \s? )? {UNIT_PATTERN} )
        (?P<qualifiers> \s (?: in | from ) \s .+ )?
    )?"""


class Clause(NamedTuple):
    """The parts of one rate. A bare number has no `period`, and is not concurrent."""

    limit: float
    is_concurrent: bool
    period: str | None
    timezone: str | None
    anchor: str | None


def split_clauses(text: str) -> list[str]:
    """Split at ';', and at a ',' that follows a unit, a zone or an anchor."""
    text = re.sub(r"(?i)( (?:from |in [a-z+-])[^,;]*),", r"\1;", " ".join(text.split()))
    clauses = re.split(r";|(?<=[a-zA-Z]) ?,", text)
    return [clause.strip() for clause in clauses if clause.strip()]


def parse_clause(clause: str) -> Clause:
    match = re.fullmatch(_CLAUSE, clause)
    if not match:
        raise ValueError(
            "write a count from 0 up and a period, as in '10/s', '5 per 2 min', "
            "'2500/day in UTC' or '3 concurrent'"
        )
    exponent = {"k": "e3", "m": "e6"}.get((match["scale"] or "").lower(), "")
    count = parse_number(match["count"], exponent)
    if match["data"]:
        count = _parse_byte_count(count, (match["prefix"] or "").lower(), clause)
    period = match["period"].lower() if match["acronym"] else match["period"]  # 'RPM' is minutes
    _, *parts = re.split(r"(?i) (in|from) ", match["qualifiers"] or "")
    qualifiers = dict(zip(map(str.lower, parts[::2]), parts[1::2]))
    if 2 * len(qualifiers) < len(parts):
        raise ValueError("write 'in ZONE' and 'from DATE' at most once each")
    is_concurrent = bool(match["concurrent"])
    return Clause(count, is_concurrent, period, qualifiers.get("in"), qualifiers.get("from"))


def has_byte_unit(text: str) -> bool:
    matches = [re.fullmatch(_CLAUSE, clause) for clause in split_clauses(text)]
    byte_flags = {bool(match["data"]) for match in matches if match}
    if len(byte_flags) > 1:
        raise ValueError(f"rate={text!r} mixes bytes with other counts: give each a byte unit")
    return True in byte_flags


def _parse_byte_count(count: float, prefix: str, clause: str) -> int:
    if re.search(r"(?i:bit)|bps|[KMGT]i?b", clause):
        raise ValueError("that may mean bits: write bytes, as in '1MB/s' or '125kB/s'")
    base: int = 1024 if prefix.endswith("i") else 1000
    byte_count: float = round(count * base ** (" kmgt".index(prefix[:1] or " ")), 6)
    if 0 < byte_count < 1 or byte_count > MAX_LIMIT:
        raise ValueError("write from 1 byte to 1 TB")
    return int(byte_count)
