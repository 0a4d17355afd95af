"""A loopback TCP proxy that adds network latency.

It runs in a separate process, so neither the test's GIL nor a blocked event loop delays it.
"""

import socket
import sys
import time
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Thread


@contextmanager
def run_latency_proxy(port, round_trip_seconds):
    """Yield a port that forwards to `port`, adding `round_trip_seconds` to each round trip."""
    from .servers import find_free_port, run_server

    proxy_port = find_free_port()
    command = [sys.executable, __file__, str(proxy_port), str(port), str(round_trip_seconds)]
    with run_server(command, proxy_port):
        yield proxy_port


def _read_chunks(source, chunks, delay_seconds):
    with suppress(OSError):
        while data := source.recv(65536):
            chunks.put((time.monotonic() + delay_seconds, data))
    chunks.put((time.monotonic() + delay_seconds, b""))


def _write_chunks(chunks, target):
    """Runs in a thread, because event loop timers have only millisecond resolution."""
    with suppress(OSError):
        for send_at, data in iter(chunks.get, None):
            time.sleep(max(send_at - time.monotonic(), 0))
            if not data:
                break
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _serve(proxy_port, port, round_trip_seconds):
    with socket.create_server(("127.0.0.1", proxy_port), backlog=1024) as listener:
        while True:
            client, _ = listener.accept()
            try:
                server = socket.create_connection(("127.0.0.1", port))
            except OSError:
                client.close()
                continue
            for source, target in [(client, server), (server, client)]:
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                chunks, delay_seconds = SimpleQueue(), round_trip_seconds / 2
                Thread(
                    target=_read_chunks, args=(source, chunks, delay_seconds), daemon=True
                ).start()
                Thread(target=_write_chunks, args=(chunks, target), daemon=True).start()


if __name__ == "__main__":
    _, proxy_port, port, round_trip_seconds = sys.argv
    _serve(int(proxy_port), int(port), float(round_trip_seconds))
