"""Writes reports and compiled steps at a path that the user names, replacing only a file of the same kind."""

import os
import re
from pathlib import Path

from maxtext.errors import InputError
from maxtext.storage import access, buckets
from maxtext.storage.paths import user_path

# How our own files start, in every release so far.
REPORT = re.compile(
    rb'\{\s+"target": "[^\n]*\s+"mesh": '  # train_compile
    rb'|\{\s+"fits": \w+,\s+"peak_bytes_per_device": '  # plan
    rb'|\{\s+"passed": \w+,\s+"timed_steps": '  # check
    rb'|\{\s+"padding": [^\n]*\s+"last_step": '  # inspect_data
    rb'|\{\s+"weights": [^\n]*\s+"eval/'  # eval
    rb'|\{\s+"metric": [^\n]*\s+"runs": '  # sweep
    rb'|\{\s+"status": "\w+",\s+"message": [^\n]*\s+"step": '  # control
    rb'|\{\s+"reproduced": \w+,\s+"cause": '  # explain
    rb'|<!doctype html>\s[^{]*<meta name="generator" content="maxtext-pretrain">'  # Any page.
    rb'|<!doctype html><html lang="en">(<meta [^>]*>)+<title>(train_compile|check|(Two r|R)uns compared)</title><style>'
    rb"|<!doctype html>\s.*\n#ranked td, #summary td:first-child ",  # plan
    re.DOTALL,
)
COMPILED_STEP = re.compile(rb"PK\x03\x04.{26}made_for\.json", re.DOTALL)
START_BYTES = 2**13


def check_writable(key: str, name: str) -> None:
    """Refuses an output path that cannot be written, before minutes of work are spent."""
    if not name:
        return
    path = user_path(name)
    if not access.is_remote(path):
        access.with_retries(f"{key}={name}", lambda: path.parent.mkdir(parents=True, exist_ok=True))
        if access.is_folder(path) or not os.access(path.parent, os.W_OK):
            raise InputError(f"{key}={name} cannot be written. Give the path of a file in a folder of yours.")
    elif not access.exists(user_path("/".join(name.split("/")[:3]))):
        raise InputError(f"{key}={name} is in a bucket that does not exist. Check its name.")
    check_replaceable(key, path)


def check_json_report(command: str, name: str) -> None:
    if name and not name.lower().endswith(".json"):
        raise InputError(f"report_file={name}: {command} writes JSON. Give a name that ends in .json.")
    check_writable("report_file", name)


def check_replaceable(key: str, path: Path) -> None:
    kind, ours = ("compiled step", COMPILED_STEP) if key == "compiled_trainstep_file" else ("report", REPORT)
    if access.is_file(path) and buckets.stamp(path)[0] and not ours.match(buckets.head(path, START_BYTES)):
        raise InputError(f"{key}={path} exists, and is not a {kind} that this program wrote. Give another path.")


def write_report(path: Path, text: str) -> None:
    check_replaceable("report_file", path)  # Again, as minutes can have passed.
    access.with_retries(f"report_file={path}", lambda: path.write_bytes(text.encode(errors="replace")))
