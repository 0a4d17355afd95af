"""Parses a PostgreSQL URL into libpq connection options, and validates them."""

import os
import re
from ipaddress import ip_address

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ...remote.backend import DEFAULT_TIMEOUT_SECONDS

LibpqOptions = dict[str, str]

_TIMEOUT_PATTERN = r"[1-9][0-9]{0,3}"
_TCP_OPTIONS = (
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
)
"""libpq validates these only after it has created a TCP socket."""


def parse_postgres_url(url: str) -> LibpqOptions:
    _, _, location = url.partition("://")
    try:
        parsed_options = conninfo_to_dict(f"postgresql://{location}")
    except (psycopg.ProgrammingError, ValueError) as error:  # its text may contain the password
        unknown_option = re.match(r'invalid URI query parameter: ("\w+")', str(error))
        if unknown_option and "@" not in location.partition("?")[2]:
            raise _make_url_error(f"'s option {unknown_option[1]}") from None
        raise _make_url_error() from None
    options = {name: str(value) for name, value in parsed_options.items()}
    if "\0" in url or any("@" in options.get(name, "") for name in ("host", "port", "dbname")):
        raise _make_url_error()
    _validate_addresses(options)
    if not re.fullmatch(_TIMEOUT_PATTERN, options.get("connect_timeout", "1")):
        raise _make_url_error("'s connect_timeout, which must be an integer from 1 to 9999")
    for name in _TCP_OPTIONS:
        if not re.fullmatch(r"[0-9]{1,9}", options.get(name, "0")):
            raise _make_url_error(f"'s {name}, which must be a non-negative integer")
    _validate_with_libpq(options)
    return options


def get_timeout_seconds(options: LibpqOptions) -> float:
    """A store always has a timeout, so `PGCONNECT_TIMEOUT=0` selects the default."""
    text = options.get("connect_timeout") or os.environ.get("PGCONNECT_TIMEOUT", "").strip()
    return float(text) if re.fullmatch(_TIMEOUT_PATTERN, text) else DEFAULT_TIMEOUT_SECONDS


def _make_url_error(detail: str = "") -> ValueError:
    """No value is quoted, because a misparsed password can end up in any option."""
    return ValueError(
        f"cannot parse the PostgreSQL URL{detail}: write "
        "postgresql://[user:password@]host[:port]/database, and percent-encode any / ? @ in the "
        "password"
    )


def _validate_addresses(options: LibpqOptions) -> None:
    hosts, ip_addresses, ports = (
        options[name].split(",") if options.get(name) else []
        for name in ("host", "hostaddr", "port")
    )
    are_ports_valid = all(
        re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 2**16 for port in ports if port
    )
    if not are_ports_valid or len(ports) not in (0, 1, max(len(hosts), len(ip_addresses))):
        raise _make_url_error("'s port")
    try:
        for address in filter(None, ip_addresses):
            ip_address(address)
    except ValueError:
        raise _make_url_error("'s hostaddr, which must be an IP address") from None


def _validate_with_libpq(options: LibpqOptions) -> None:
    """libpq validates options when it starts to connect, so use a path that cannot be a socket."""
    probe_options = options | {"host": os.devnull, "hostaddr": "", "port": "1"}
    if options.get("gssencmode", os.environ.get("PGGSSENCMODE")) == "require":
        probe_options["gssencmode"] = "disable"  # libpq rejects "require" on a Unix socket
    pgconn = pq.PGconn.connect_start(make_conninfo("", **probe_options).encode())
    message = pgconn.error_message.decode(errors="replace").strip()
    pgconn.finish()
    if message and os.devnull not in message:  # it failed before it tried the path
        raise ValueError(f"cannot use the PostgreSQL URL: {message}")
