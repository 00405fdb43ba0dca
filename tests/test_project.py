"""Checks the project's own machinery: the version, and how CI selects tests."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.markers import GROUPS

ROOT = Path(__file__).parents[1]
SAMPLE = """
import pytest

@pytest.mark.on_request("too long", except_for=["2"])
@pytest.mark.parametrize("size", [1, 2])
def test_sampled(size): pass

@pytest.mark.optimized
def test_of_another_group(): pass

@pytest.mark.needs_variable("MAXTEXT_PYTHON")
def test_expected_skip(): pass

@pytest.mark.needs_program("no-such-program")
def test_unexpected_skip(): pass
"""


def test_the_version_is_the_changelogs_first_heading():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    headings = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert headings[0] == version


def test_ci_runs_every_group():
    assert sorted(subprocess.check_output([ROOT / ".ci/run", "--list"], text=True).split()) == sorted(["lint", *GROUPS])


def run_group(folder, source, *options, group="end_to_end"):
    """Runs a test file as CI runs a group, and returns pytest's output."""
    (folder / "test_sample.py").write_text(source)
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tests.markers",
        *([f"--group={group}"] if group else []),
        "-v",
        *options,
    ]
    result = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    return result.stdout + result.stderr


def outcomes(output):
    return dict(re.findall(r"^test_sample.py::(\S+) (\w+)", output, re.MULTILINE))


def test_a_group_runs_its_own_tests_and_fails_on_an_unexpected_skip(tmp_path):
    expected = {"test_sampled[2]": "PASSED", "test_expected_skip": "SKIPPED", "test_unexpected_skip": "ERROR"}
    assert outcomes(run_group(tmp_path, SAMPLE)) == expected
    assert outcomes(run_group(tmp_path, SAMPLE, "--on-request")) == {"test_sampled[1]": "PASSED"}


def test_neither_a_skipped_file_nor_a_misspelt_case_goes_unnoticed(tmp_path):
    assert "Unexpected skip" in run_group(tmp_path, "import pytest\npytest.importorskip('no_such_module')")
    assert "no case has such an id" in run_group(tmp_path, SAMPLE.replace('["2"]', '["two"]'))


def test_the_readmes_test_command_leaves_out_what_is_on_request(tmp_path):
    output = run_group(tmp_path, SAMPLE, "-m", "not slow", "-k", "sampled", group=None)
    assert "test_sampled[2] PASSED" in output and "test_sampled[1]" not in output
