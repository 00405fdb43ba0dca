import importlib.metadata
import os
import subprocess
import sys

import pytest

from maxtext.__main__ import COMMANDS
from maxtext.arguments import Parser
from maxtext.errors import InputError
from tests.utils.test_helpers import command

PROGRAM = """
import asyncio, gc, signal, sys, time
from maxtext.command import run

def collecting(*_):
    gc.callbacks.clear()
    signal.raise_signal(signal.SIGTERM)

async def reading():
    signal.raise_signal(signal.SIGTERM)

def main(argv):
    try:
        exec(argv[1])
        time.sleep(30)
    finally:
        print("tidied")

run(main, sys.argv)
"""


@pytest.mark.parametrize(
    ("moment", "output"),
    [
        ("signal.raise_signal(signal.SIGTERM)", "tidied\n"),
        ("gc.callbacks.append(collecting); gc.collect()", "tidied\n"),
        ("import forgiving", ""),
        ("asyncio.run(reading())", ""),
    ],
)
def test_sigterm_ends_a_command_wherever_it_lands(moment, output, tmp_path):
    (tmp_path / "forgiving.py").write_text("import signal\ntry: signal.raise_signal(signal.SIGTERM)\nexcept: pass\n")
    result = subprocess.run([sys.executable, "-c", PROGRAM, moment], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (143, output, "")


def test_help_ends_quietly_at_a_closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([sys.executable, "-m", "maxtext.train", "--help"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_whatever_else_is_on_the_line(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"maxtext.{name}").main((None, "--nonsense", "-h"))
    shown = capsys.readouterr().out
    assert shown.startswith(f"usage: maxtext {name}") and f"python -m maxtext.{name} " in shown


def test_the_version_is_the_installed_one():
    result = command("maxtext", "--version")
    name = "maxtext-pretrain"
    assert (result.returncode, result.stdout) == (0, f"{name} {importlib.metadata.version(name)}\n")


def test_options_and_settings_mix_in_any_order():
    parser = Parser("try", print)
    parser.add_argument("--zone")
    parser.pass_through_after("--")
    values = parser.parse((None, "--zone", "a", "job.yml", "prompt=a --b", "--zone=b", "steps=-1", "--", "--zone", 3))
    assert values.settings == ["job.yml", "prompt=a --b", "steps=-1"]
    assert (values.zone, values.passed_through) == ("b", ["--zone", "3"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan --serch", "--serch. Did you mean --search"),
        ("plan --steps=3", "Write steps=3"),
        ("plan --restart-minutes=inf", "inf must be a number above 0"),
        ("train --steps 3", "settings take no dashes"),
        ("launch --cluster c", "required for GKE: --docker-image"),
        ("sweep --over steps=1,2 --lanch", "Did you mean --launch"),
        ("export a", "required: OUT"),
        ("export a b c", "unrecognized argument c"),
        ("export a shard_size=0 b", "0 must be a size above 0"),
        ("average a b --last 0", "--last: 0 must be a whole number, 1 or more"),
        ("compare a b --tolerance nan", "nan must be a relative gap"),
        ("compare a --first-steps 0 b", "each of the 2 runs"),
    ],
)
def test_a_mistake_names_its_argument(line, message):
    name, *words = line.split()
    with pytest.raises(InputError, match=message):
        importlib.import_module(f"maxtext.{name}").main([None, *words])
