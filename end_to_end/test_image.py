"""Checks the Dockerfile without Docker. It follows the cpu target's COPY and RUN lines in a new environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.utils.test_helpers import records, run_arguments

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("user_home")


@pytest.mark.on_request("installs every reader, which takes minutes. CI installs and tries the wheel alone")
def test_the_cpu_targets_steps_give_a_trainer(tmp_path):
    text = (ROOT / "Dockerfile").read_text().replace("/opt/", f"{tmp_path}/")
    stages = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM|\Z)", text, re.MULTILINE | re.DOTALL))
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL"))}
    variables["PATH"] = f"{tmp_path}/venv/bin:{Path(sys.executable).resolve().parent}:/usr/bin:/bin"
    for stage in ("wheel", "cpu"):
        (work := tmp_path / f"{stage}-stage").mkdir()
        for verb, rest in re.findall(r"^(COPY|RUN) (.*)", stages["base"] + stages[stage], re.MULTILINE):
            if verb == "RUN":
                subprocess.run(rest.partition(" && useradd")[0], shell=True, check=True, cwd=work, env=variables)
            elif not rest.startswith("--from"):
                *sources, target = rest.split()
                (work / target).mkdir(exist_ok=True)
                for source in (ROOT / name for name in sources):
                    if source.is_dir():
                        shutil.copytree(source, work / target, dirs_exist_ok=True)
                    else:
                        shutil.copy(source, work / target)
        shutil.rmtree(work)
    assert re.search(r"^USER [1-9]", stages["cpu"], re.MULTILINE)
    subprocess.run(["pip", "check"], check=True, env=variables)
    command = ["python3", "-m", "maxtext.train", "base.yml", *run_arguments(tmp_path)[1:]]
    subprocess.run(command, check=True, cwd=tmp_path, env=variables)
    assert len(records(tmp_path)) == 6


@pytest.mark.needs_program("uv")  # It can resolve for another processor.
def test_the_gpu_targets_dependencies_have_wheels_for_arm(tmp_path):
    extras = re.search(r'python - (.*) "\$@"', (ROOT / "scripts/dependencies.sh").read_text())[1].split()
    version = re.search(r"^version=(.*)", (ROOT / "scripts/build_te.sh").read_text(), re.MULTILINE)[1]
    (tmp_path / "more.txt").write_text(f"transformer-engine-cu13=={version}\nnvidia-cudnn-frontend\nnvidia-nvtx\n")
    words = ["uv", "pip", "compile", "pyproject.toml", tmp_path / "more.txt", "--constraint=constraints.txt"]
    words += ["--python-version=3.12", "--python-platform=aarch64-manylinux_2_36", "--only-binary=:all:"]
    words += [f"--extra={extra}" for extra in (*extras, "cuda")]
    assert "jax-cuda13-plugin==" in subprocess.check_output(words, cwd=ROOT, text=True)
