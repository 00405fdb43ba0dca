"""Runs each page's commands in order, in a copy of the checkout. A block after <!-- needs ... --> cannot run here."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.utils.test_helpers import column, command, records, run_arguments

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:<!-- needs (.*?) -->\n)?```(bash|python)\n((?s:.*?))```")
PAGES = {page.name: BLOCK.findall(page.read_text()) for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PYTHONS = {"": sys.executable, "transformers": os.environ.get("TORCH_PYTHON")}


@pytest.mark.parametrize("page", [page for page in PAGES if any(not needs for needs, _, _ in PAGES[page])])
def test_a_pages_commands_work(page, tmp_path):
    for folder in ("configs", "scripts", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    for needs, language, code in PAGES[page]:
        program = PYTHONS.get(needs) if language == "python" else not needs and "bash"
        if program:
            words = [program, *["-e"] * (language == "bash"), "-c", code]
            result = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
            print(code, result.stdout[-2000:], result.stderr[-600:])
            assert result.returncode == 0


def test_an_optimizer_is_one_file(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "src/maxtext/optimizers/lion.py").write_text(PAGES["optimizers.md"][-1][2])
    words = run_arguments(tmp_path, opt_type="lion", lion_b2=0.9)
    result = command("maxtext.train", *words, env=os.environ | {"PYTHONPATH": str(tmp_path / "src")})
    assert result.returncode == 0, result.stderr
    losses = column(records(tmp_path), "learning/loss")
    assert losses[-1] < losses[0] - 0.3
