"""The pytest plug-in that defines this project's markers, sorts tests into the groups of CI, and checks skips.

Plain pytest runs every test that it is given, and skips those that need something that is missing. With --group=NAME,
as .ci/run calls it, pytest runs only that group, and a skip fails unless EXPECTED_SKIPS lists its reason.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import pytest

from tests.utils import offline


class Requirement(NamedTuple):
    """Something that a test needs. The marker's arguments are passed to `is_met`."""

    reason: str
    is_met: Callable[..., object]


@cache
def _hub_serves(model: str) -> bool:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(model, "config.json")
    except Exception:  # The client passes on the errors of whichever HTTP library it uses.
        return False
    return True


def _backend_is(platform: str) -> bool:
    import jax

    return jax.default_backend() == platform


REQUIREMENTS = {
    "cpu_only": Requirement("needs a CPU", lambda: _backend_is("cpu")),
    "gpu_only": Requirement("needs a GPU", lambda: _backend_is("gpu")),
    "tpu_only": Requirement("needs a TPU", lambda: _backend_is("tpu")),
    "needs_libtpu": Requirement("needs the tpu extra", lambda: find_spec("libtpu")),
    "needs_cuda": Requirement("needs the cuda extra", lambda: find_spec("jax_plugins") and find_spec("tokamax")),
    "needs_transformer_engine": Requirement("needs the te extra", lambda: find_spec("transformer_engine")),
    "needs_lm_eval": Requirement("needs the lm-eval extra", lambda: find_spec("lm_eval")),
    "needs_torch": Requirement("needs TORCH_PYTHON", lambda: "TORCH_PYTHON" in os.environ),
    "needs_variable": Requirement("needs {}", lambda name: name in os.environ),
    "needs_program": Requirement("needs {}", shutil.which),
    "needs_hub": Requirement("needs the Hugging Face hub", _hub_serves),
    "needs_loopback": Requirement("needs a network namespace, which .ci/run makes", offline.inside),
}
OTHER_MARKERS = {
    "optimized": "needs XLA's usual optimizations, for speed or for its rounding",
    "exclusive": "depends on timing, so nothing else may run beside it",
    "on_request(reason, except_for=[])": "left out of CI, apart from the cases whose ids are in except_for",
}

# The only skips that CI accepts, each with the reason why a machine may be unable to run the test.
EXPECTED_SKIPS = {
    "needs a GPU": "CI has no accelerator.",
    "needs a TPU": "CI has no accelerator.",
    "needs the tpu extra": "libtpu exists only for Linux on x86-64, and not every package index offers it.",
    "needs the Hugging Face hub": "CI may have no network beyond its package index.",
    "needs MAXTEXT_PYTHON": "CI does not install MaxText. The quick tests use checkpoints that it wrote.",
    "needs TOKENIZERS": "Other projects' tokenizer files are not in this repository.",
    "needs TOKENS": "No corpus of real text is in this repository.",
}

# The first of these markers that a test has decides its group.
GROUP_OF_MARKER = {
    "needs_transformer_engine": "transformer_engine",
    "needs_cuda": "cuda",
    "exclusive": "exclusive",
    "needs_loopback": "loopback",
    "needs_torch": "torch",
    "optimized": "optimized",
    "slow": "slow",
}
GROUPS = [*GROUP_OF_MARKER.values(), "quick", "end_to_end"]
# These groups run in an environment without the dev extra, which cannot import every test file.
MARKER_OF_GPU_GROUP = {"transformer_engine": "needs_transformer_engine", "cuda": "needs_cuda"}


def group_of(item: pytest.Item) -> str:
    """Returns the one group of CI that a test belongs to. A test with no marker is grouped by its folder."""
    for marker, group in GROUP_OF_MARKER.items():
        if item.get_closest_marker(marker):
            return group
    return "quick" if item.path.is_relative_to(item.config.rootpath / "tests") else "end_to_end"


def _case_id(item: pytest.Item) -> str | None:
    return item.callspec.id if hasattr(item, "callspec") else None


def _is_on_request(item: pytest.Item) -> bool:
    return any(_case_id(item) not in marker.kwargs.get("except_for", ()) for marker in item.iter_markers("on_request"))


def _check_on_request_markers(items: list[pytest.Item]) -> None:
    """Refuses a marker with no reason, or with an id that no case has, which would silently take a case out of CI."""
    cases, wanted = defaultdict(set), defaultdict(set)
    for item in items:
        test = item.nodeid.partition("[")[0]
        cases[test].add(_case_id(item))
        for marker in item.iter_markers("on_request"):
            if not marker.args:
                raise pytest.UsageError(f"{test}: give on_request the reason why CI leaves the test out.")
            wanted[test].update(marker.kwargs.get("except_for", ()))
    for test, ids in wanted.items():
        if unknown := ids - cases[test]:
            raise pytest.UsageError(f"{test}: except_for names {sorted(unknown)}, but no case has such an id.")


def _fail_if_skipped_unexpectedly(report: pytest.TestReport | pytest.CollectReport, config: pytest.Config) -> None:
    if config.option.group is None or not report.skipped or hasattr(report, "wasxfail"):
        return
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if reason not in EXPECTED_SKIPS:
        report.outcome = "failed"
        report.longrepr = (
            f"Unexpected skip: {reason}. Have .ci/run install what is missing, "
            "or add the reason to EXPECTED_SKIPS in tests/markers.py."
        )


def pytest_addoption(parser):
    parser.addoption("--group", choices=GROUPS, help="run one group of CI, and fail on a skip that is not expected")
    parser.addoption("--on-request", action="store_true", help="with --group: run the tests that CI leaves out instead")


def pytest_configure(config):
    if config.option.on_request and config.option.group is None:
        raise pytest.UsageError("--on-request needs --group. Without --group, pytest leaves out no test.")
    descriptions = {name: requirement.reason.format("what it names") for name, requirement in REQUIREMENTS.items()}
    for name, description in (descriptions | OTHER_MARKERS).items():
        config.addinivalue_line("markers", f"{name}: {description}")


def pytest_ignore_collect(collection_path, config):
    marker = MARKER_OF_GPU_GROUP.get(config.option.group)
    if marker and collection_path.match("test_*.py") and marker not in collection_path.read_text(encoding="utf-8"):
        return True
    return None


@pytest.hookimpl(tryfirst=True)  # So it sees every case, before -k or -m removes some.
def pytest_collection_modifyitems(config, items):
    if config.option.group is None:
        for item in filter(_is_on_request, items):  # What is too long for CI is too long for scripts/test.sh.
            item.add_marker("slow")
        return
    _check_on_request_markers(items)
    selected, deselected = [], []
    for item in items:
        wanted = group_of(item) == config.option.group and _is_on_request(item) == config.option.on_request
        (selected if wanted else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


@pytest.hookimpl(tryfirst=True)  # Before any fixture is set up.
def pytest_runtest_setup(item):
    for name, requirement in REQUIREMENTS.items():
        for marker in item.iter_markers(name):
            if not requirement.is_met(*marker.args):
                pytest.skip(requirement.reason.format(*marker.args))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    _fail_if_skipped_unexpectedly(report, item.config)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    _fail_if_skipped_unexpectedly(report, collector.config)
    return report
