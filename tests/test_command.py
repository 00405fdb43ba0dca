import os
import subprocess
import sys

import pytest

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
    result = subprocess.run([sys.executable, "-c", PROGRAM, "--help"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")
