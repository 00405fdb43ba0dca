import json
import re

import numpy as np
import pytest

from maxtext import inspect_data
from maxtext.data.loader import Loader
from maxtext.errors import InputError
from maxtext.tools.inspect_data import preview
from tests.utils.sources import TEXT, lettered, loader, mixture, numbered, read
from tests.utils.test_helpers import TINY, arguments, command, run_arguments, train


def report(folder, **settings):
    inspect_data.main([None, *arguments(**TINY | TEXT | settings, report_file=folder / "report.json")])
    return json.loads((folder / "report.json").read_text())


def test_a_small_job_is_counted(tmp_path, capsys):
    """A row holds a document of each source, with 10 + 20 of its 32 positions, until the second has run out."""
    sources = {name: {"path": lettered(tmp_path, name, [size] * count), "weight": 1} for name, size, count in SMALL}
    found = report(tmp_path, **mixture(tmp_path, **sources), steps=50)
    assert (found["last_step"], found["padding"]) == (9, pytest.approx(2 / 32))
    assert [(x["token_share"], x["epochs"], x["tokens"]) for x in found["sources"].values()] == [
        (pytest.approx(1 / 3), 0.4, 1000),
        (pytest.approx(2 / 3), 1, 800),
    ]
    printed = capsys.readouterr()
    assert "~" not in printed.out and "The data lasts to step 9, when b reaches" in printed.out
    assert "will run out after about 10 of 50 steps" in printed.err
    early = report(tmp_path, **mixture(tmp_path, **sources), steps=5)
    assert (early["last_step"], early["runs_out"], early["sources"]["b"]["epochs"]) == (9, False, 0.5)


SMALL = [("a", 9, 100), ("b", 19, 40)]


@pytest.mark.parametrize("unit", ["documents", "tokens"])
def test_an_estimate_is_marked_and_close_to_what_is_read(unit, tmp_path, monkeypatch, capsys):
    random = np.random.default_rng(0)
    a, b = lettered(tmp_path, "a", random.integers(5, 60, 3000)), lettered(tmp_path, "b", random.integers(50, 400, 900))
    settings = {"grain_train_files": f"{a},2;{b},1", "mixture_unit": unit, "num_epoch": 2, "max_target_length": 128}
    settings |= {
        "mixture_phases": f"[{{tokens: 60k, weights: {{{a}: 1, {b}: 2}}}}]",
        "steps": 400,
        "skip_batches": "9-40",
    }
    counted = report(tmp_path, **settings)
    assert counted["last_step"] == len(read(loader(4, **settings))) - 32 - 1
    monkeypatch.setattr(preview, "SAMPLED_CHARACTERS", 60_000)
    monkeypatch.setattr(preview, "COUNTED_SEQUENCES", 0)
    estimated = report(tmp_path, **settings)
    assert estimated["estimated"] and re.search(r"~[\d,]+ ±\d%", capsys.readouterr().out)
    assert estimated["last_step"] == pytest.approx(counted["last_step"], rel=0.1)
    assert estimated["padding"] == pytest.approx(counted["padding"], abs=0.02)
    for ours, wanted in zip(estimated["sources"].values(), counted["sources"].values(), strict=True):
        assert ours["sampled"] and not wanted["sampled"]
        assert (ours["token_share"], ours["epochs"]) == pytest.approx(
            (wanted["token_share"], wanted["epochs"]), rel=0.1
        )


def test_token_files_are_exact_at_any_size_on_any_cluster(tmp_path):
    with (tmp_path / "ids").open("wb") as file:
        file.truncate(2 * 32 * 10**7)
    tokens = {"dataset_type": "olmo_grain", "olmo_train_files": tmp_path / "ids", "num_epoch": 3, "steps": 10**5}
    found = report(tmp_path, **tokens, compile_topology="h100-8", compile_topology_num_slices=8)
    assert (found["global_batch"], found["last_step"]) == (256, 3 * 39063 - 1)


def test_a_steps_batch_is_shown_with_its_documents_and_what_is_no_target(tmp_path):
    chat = {"messages": [{"role": "user", "content": "a\x1b"}, {"role": "assistant", "content": "b"}]}
    (tmp_path / "a").write_text("".join(json.dumps(row) + "\n" for row in [{"text": "x" * 31}, chat, {"text": "web"}]))
    settings = {"grain_train_files": tmp_path / "a", "use_sft": True, "sft_train_on_completion_only": True}
    settings |= {"chat_template": "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"}
    words = arguments(**TINY | TEXT | settings | {"per_device_batch_size": 1}, enable_data_shuffling=False)
    ended = command("maxtext.inspect_data", *words, "inspect_step=1")
    assert ended.stdout.splitlines()[-5:] == [
        "=== Sequence 0: 9 tokens of padding",
        f"--- {tmp_path}/a: {tmp_path}/a, document 2",
        "⟦user:a\\x1b</s>assistant:⟧b</s>",
        f"--- {tmp_path}/a: {tmp_path}/a, document 3",
        "⟦<s>⟧web</s>",
    ]
    with pytest.raises(InputError, match="inspect_step=2 is beyond the data, whose last step is 1"):
        inspect_data.main([None, *words, "inspect_step=2"])


def test_a_late_step_is_reached_from_what_the_run_has_kept(tmp_path, capsys, monkeypatch):
    settings = TEXT | {"grain_train_files": numbered(tmp_path / "a", range(999)), "base_num_decoder_layers": 1}
    settings |= {"log_period": 4, "checkpoint_period": 6, "steps": 12, "skip_batches": "2-3"}
    train(tmp_path, **settings)
    starts, reads = [], Loader.reads
    monkeypatch.setattr(
        Loader, "reads", lambda self, cursor, *x: starts.append(cursor["step"]) or reads(self, cursor, *x)
    )
    for step, start in ((5, 4), (7, 7), (11, 8)):
        shown = []
        for name in ("another", "run"):
            inspect_data.main([None, *run_arguments(tmp_path, **settings, run_name=name, inspect_step=step)])
            shown.append(capsys.readouterr().out)
        assert shown[0] == shown[1] and f"Step {step}." in shown[0] and starts[-1] == start
    numbered(tmp_path / "a", range(1000))
    with pytest.raises(InputError, match=r"At step 0, .* read other files"):
        inspect_data.main([None, *run_arguments(tmp_path, **settings, inspect_step=0)])
