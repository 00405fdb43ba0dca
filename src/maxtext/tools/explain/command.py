"""Checks the arguments of `explain` before it imports JAX, and prints and writes what the replay finds."""

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from maxtext.errors import InputError
from maxtext.runtime import allocator, per_gpu
from maxtext.storage.outputs import check_writable, write_report
from maxtext.storage.paths import resolve_parents, user_path


def explain(options: Namespace, words: Sequence[Any]) -> None:
    """Explains a step. `options` has the values of the command's arguments, which are `words`."""
    from maxtext.tools.explain import settings
    from maxtext.tools.explain.history import History

    allocator.use_huge_pages()
    run, files = resolve_parents(user_path(options.run)).absolute(), options.report_file or ["explain.html"]
    latest = settings.of_run(run)
    changes = settings.given(options.settings, latest)
    history = History(run, latest.updated(changes), options.step, options.rewind)
    stretches = history.stretches(options.checkpoint)
    for name in files:
        if not name.lower().endswith((".html", ".json")):
            raise InputError(f"report_file={name}: explain writes a page or JSON. End the name in .html or .json.")
        check_writable("report_file", name)
    if per_gpu.ran_in_child_processes("explain", words, history.config.hardware):
        return

    from maxtext.tools.explain import page, report
    from maxtext.tools.explain.investigation import investigate

    if not (found := investigate(history, stretches, changes)):  # On all hosts but the first.
        return
    print(report.text(found), flush=True)
    for name in files:
        as_json = name.lower().endswith(".json")
        content = json.dumps(report.as_json(found), indent=2) + "\n" if as_json else page.page(found)
        write_report(user_path(name), content)
    print(f"\nWrote {' and '.join(files)}")
