"""Processes and certificates for the backend tests."""

import multiprocessing
import os
import subprocess
from contextlib import contextmanager

from . import internals

FORK = multiprocessing.get_context("fork")


@contextmanager
def stop_inside_transaction(function):
    """Run `function` in a child process, and yield the process once it holds the key's lock."""

    def run_child():
        internals.stop_process_inside_next_transaction()
        function()

    process = FORK.Process(target=run_child)
    process.start()
    try:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        yield process
    finally:
        process.kill()
        process.join()


def create_certificate(directory, subject_alt_name):
    """Return the paths of a new self-signed certificate and its key."""
    certificate_path, key_path = directory / "certificate.pem", directory / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", f"subjectAltName={subject_alt_name}"]
    command += ["-keyout", key_path, "-out", certificate_path]
    subprocess.run(command, check=True, capture_output=True)
    return certificate_path, key_path
