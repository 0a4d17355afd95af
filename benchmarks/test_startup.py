"""Startup time of a new process. These measure the installed package, not the checkout."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from .harness import TTLIMIT_NAME, make_candidate_without_setup, measure_seconds
from .report import Table, format_ratio

pytest.importorskip("limits")

IMPORT_TIMER_SOURCE = "import time; t = time.perf_counter(); {}; print(time.perf_counter() - t)"


@pytest.mark.parametrize("statement", ["import ttlimit", "from ttlimit import TTLLimiter"])
def test_import(run_interleaved, report, tmp_path, statement):
    def make_candidate(statement):
        command = [sys.executable, "-c", IMPORT_TIMER_SOURCE.format(statement)]
        return make_candidate_without_setup(
            lambda: float(subprocess.check_output(command, cwd=tmp_path))
        )

    durations = run_interleaved(
        {TTLIMIT_NAME: make_candidate(statement), "limits": make_candidate("import limits")},
        round_count=15,
    )
    row = f"`{statement}`, against `import limits`"
    report.add_cell(Table.STARTUP, row, format_ratio(durations[TTLIMIT_NAME], durations["limits"]))


def test_whole_process(run_interleaved, report, tmp_path):
    environment = os.environ | {"HOME": str(tmp_path), "XDG_STATE_HOME": "", "TTLIMIT_STORE": ""}

    def make_candidate(*command):
        return make_candidate_without_setup(
            partial(measure_seconds, partial(subprocess.check_call, command, env=environment))
        )

    candidates = {
        TTLIMIT_NAME: make_candidate(
            Path(sys.executable).with_name("ttlimit"), "try", "999/s", "--name", "a"
        ),
        "limits": make_candidate(sys.executable, "-c", "import limits"),
    }
    durations = run_interleaved(candidates, round_count=15)
    row = "the `ttlimit try` process, against a process that only imports limits"
    report.add_cell(Table.STARTUP, row, format_ratio(durations[TTLIMIT_NAME], durations["limits"]))
