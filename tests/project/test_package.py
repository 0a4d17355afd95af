"""The built package, installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

SMOKE_TEST_SCRIPT = """
import importlib.metadata, importlib.resources, sys
import ttlimit

assert ttlimit.TTLLimiter(100).try_acquire() and "site-packages" in ttlimit.__file__
files = importlib.resources.files("ttlimit")
assert (files / "py.typed").is_file() and any(files.rglob("record.lua"))
print(*sorted({d.name for d in importlib.metadata.distributions()} - {"pip", "setuptools"}))
"""


def run_command(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_package_installs_with_only_cachetools(tmp_path, source):
    source_copy, bin_directory = tmp_path / "copy", tmp_path / "venv" / "bin"
    shutil.copytree(ROOT / "ttlimit", source_copy / "ttlimit")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source_copy)
    if source == "wheel":
        run_command(
            sys.executable, "-m", "build", cwd=source_copy
        )  # builds the wheel from the sdist
        (requirement,) = source_copy.glob("dist/*.whl")
    else:
        for arguments in ("init -q", "add .", "-c user.name=test -c user.email= commit -qm test"):
            run_command("git", *arguments.split(), cwd=source_copy)
        requirement = f"git+{source_copy.as_uri()}"
    run_command(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run_command(bin_directory / "pip", "install", "-q", requirement, cwd=tmp_path)
    distributions = run_command(bin_directory / "python", "-c", SMOKE_TEST_SCRIPT, cwd=tmp_path)
    assert distributions == "cachetools ttlimit\n"
    arguments = ["status", "5/s", "--name", "a", "--store", "sqlite:///a.db"]
    status = run_command(bin_directory / "ttlimit", *arguments, cwd=tmp_path)
    assert status.startswith("5 of 5 left")


def test_memory_call_imports_no_slow_module():
    code = "import sys, ttlimit; ttlimit.TTLLimiter('1/s').acquire(); print(*sys.modules)"
    loaded = set(run_command(sys.executable, "-c", code, cwd=ROOT).split())
    assert "cachetools" in loaded
    assert not loaded & {"argparse", "asyncio", "inspect", "logging", "redis", "sqlite3"}
