"""Runs each page's commands in order, in a copy of the checkout. A block after <!-- needs X --> runs if X is here."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.utils.test_helpers import column, command, records, run_arguments

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:<!-- needs (.*?) -->\n)?```(bash|python)\n((?s:.*?))```")
PAGES = {page.name: BLOCK.findall(page.read_text()) for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROGRAMS = {
    ("", "bash"): "bash",
    ("", "python"): sys.executable,
    ("libtpu", "bash"): find_spec("libtpu") and "bash",
    ("transformers", "python"): os.environ.get("TORCH_PYTHON"),
}
MARKERS = {"libtpu": pytest.mark.needs_libtpu, "transformers": pytest.mark.needs_torch}


def runnable_pages():
    """Yields each page that has a block to run. If every such block needs something, the page has that marker."""
    for page, blocks in PAGES.items():
        needs = {block[0] for block in blocks if block[:2] in PROGRAMS}
        if needs:
            yield pytest.param(page, marks=[] if "" in needs else [MARKERS[name] for name in sorted(needs)])


@pytest.mark.optimized
@pytest.mark.parametrize("page", list(runnable_pages()))
def test_a_pages_commands_work(page, tmp_path):
    for folder in ("configs", "examples", "scripts", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    for needs, language, code in PAGES[page]:
        if program := PROGRAMS.get((needs, language)):
            words = [program, "-e", "-c", code] if language == "bash" else [program, "-c", code]
            result = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
            print(code, result.stdout[-2000:], result.stderr[-600:])
            assert result.returncode == 0


def test_an_optimizer_is_one_file(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "src/maxtext/optimizers/lion.py").write_text(
        next(code for *_, code in PAGES["optimizers.md"] if "def build(" in code)
    )
    words = run_arguments(tmp_path, opt_type="lion", lion_b2=0.9)
    result = command("maxtext.train", *words, env=os.environ | {"PYTHONPATH": str(tmp_path / "src")})
    assert result.returncode == 0, result.stderr
    losses = column(records(tmp_path), "learning/loss")
    assert losses[-1] < losses[0] - 0.3
