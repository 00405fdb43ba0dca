import csv
import json
import re

import pytest

from maxtext.compare import main
from maxtext.errors import InputError, RunError
from maxtext.metrics import records
from maxtext.tools.compare import runs
from maxtext.tools.compare.chart import shapes
from tests.utils.test_helpers import GOLDENS, command

STEPS = json.loads((GOLDENS / "replay/olmoe3_hybrid_ranks/expected.json").read_text())["steps"]
OLMO = {
    "learning/ce_loss": "train/CE loss",
    "learning/z_loss_unscaled": "train/Z loss unscaled",
    "learning/raw_grad_norm": "optim/total grad norm",
    "learning/current_learning_rate": "optim/LR (group 0)",
    "learning/block_01/router_z_loss": "train/block 01/router Z loss",
    "learning/block_02/router_z_loss": "train/block 02/router Z loss",
    "learning/router_z_loss": "train/router Z loss",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Writes one run as we log it, as OLMo-core does, and as Weights & Biases exports that."""
    monkeypatch.chdir(tmp_path)
    write("ours.jsonl", STEPS)
    write("olmo.jsonl", [{"step": row["step"] + 1} | {OLMO[name]: row[name] for name in OLMO} for row in STEPS])
    with open("olmo.CSV", "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(["Step", *(f"a - run - {name}{end}" for name in OLMO.values() for end in ("", "__MIN"))])
        writer.writerows([row["step"] + 1, *(x for name in OLMO for x in (row[name], 0))] for row in STEPS)
        writer.writerows([[], [13, *[""] * 14]])


def write(name, rows):
    with open(name, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("theirs", ["olmo.jsonl", "olmo.CSV"])
def test_olmo_cores_names_and_steps_line_up_with_ours(theirs, capsys):
    main([None, theirs, "ours.jsonl", "--tolerance", "0"])
    assert "agree to 0 on all 7 shared metrics" in capsys.readouterr().out


def test_maxtexts_repeated_steps_and_separate_evals(capsys):
    write("a.jsonl", [{"step": 0, "learning/loss": 2.0, "eval/avg_loss": 3.0, "perf/step_time_seconds": 1}])
    first = {"step": 0.0, "learning/loss": 9.0, "perf/step_time_seconds": 5, "run_name": "x"}
    write("b.jsonl", [first, first | {"learning/loss": 2.0}, {"step": 0.0, "eval/avg_loss": 3.0}])
    main([None, "a.jsonl", "b.jsonl", "--tolerance=0"])
    assert "all 2 shared metrics" in capsys.readouterr().out


def test_a_late_schedule_is_pinned(capsys):
    rates = [0.0, *(row["learning/current_learning_rate"] for row in STEPS)]
    faulty = [row | {"learning/current_learning_rate": rates[row["step"]]} for row in STEPS]
    write("late.jsonl", [row | {"learning/ce_loss": 9} if row["step"] else row for row in faulty])
    main([None, "olmo.CSV", "late.jsonl"])
    assert "part at step 0, in learning/current_learning_rate" in capsys.readouterr().out


def test_one_blocks_halved_loss_is_pinned_and_fails_the_check(tmp_path):
    changed = ("learning/block_02/router_z_loss", "learning/router_z_loss", "learning/raw_grad_norm")
    write("<b>.jsonl", [row | {name: row[name] / 2 for name in changed if row["step"] >= 4} for row in STEPS])
    result = command("maxtext", "compare", "olmo.jsonl", "<b>.jsonl", "--tolerance", "1e-4", "report_file=page.html")
    assert result.returncode == 1
    assert "part at step 4, block 2, in learning/block_02/router_z_loss" in result.stdout
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<polyline"), page.count('class="parted"')) == (14, 3)
    assert "&lt;b&gt;.jsonl" in page
    assert "http" not in page


CAUSES_FIRST = [
    "data/web/tokens",
    "layers/00/activation_rms",
    "layers/01/activation_rms",
    "learning/ce_loss",
    "data/web/loss",
    "layers/01/grad_norm",
    "layers/00/grad_norm",
    "layers/00/update_norm",
    "layers/01/weight_norm",
    "learning/param_norm",
]


@pytest.mark.parametrize("first", range(len(CAUSES_FIRST)))
def test_a_layer_or_a_source_is_named_before_its_effects(first, tmp_path, capsys):
    row, cause = dict.fromkeys(CAUSES_FIRST, 1), CAUSES_FIRST[first]
    write("a.jsonl", [row | {"step": 0}, row | {"step": 1}])
    write("b.jsonl", [row | {"step": 0}, row | {"step": 1} | dict.fromkeys(CAUSES_FIRST[first:], 2)])
    main([None, "a.jsonl", "b.jsonl"])
    printed = capsys.readouterr().out
    assert re.search(f"part at step 1, (block ., )?in {cause},", printed)
    for output in (printed, (tmp_path / "compare.html").read_text()):
        assert set(re.findall(r"layers/\d+/\w+", output)) == ({cause} if cause.startswith("layers/") else set())


def test_a_check_allows_sparse_logs_but_not_a_run_that_stops_early():
    write("sparse.jsonl", STEPS[4::5])
    main([None, "sparse.jsonl", "olmo.jsonl", "--tolerance", "0"])
    write("short.jsonl", [row | {"learning/ce_loss": None} if row["step"] > 2 else row for row in STEPS])
    with pytest.raises(RunError, match="ce_loss up to step 11, and the other only to 2"):
        main([None, "short.jsonl", "olmo.jsonl", "--tolerance", "0"])


def test_maxtexts_cross_entropy_is_its_loss_less_the_z_loss(capsys):
    write("a.jsonl", [{"step": 0, "learning/lm_loss": 2.5, "learning/z_loss": 0.5}])
    write("b.jsonl", [{"step": 1, "train/CE loss": 2}])
    main([None, "a.jsonl", "b.jsonl", "--tolerance", "0"])
    assert "learning/ce_loss" in capsys.readouterr().out


def test_a_nan_never_agrees():
    write("nan.jsonl", [{"step": 0, "learning/loss": float("nan")}])
    with pytest.raises(RunError):
        main([None, "nan.jsonl", "nan.jsonl", "--tolerance", "1"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "holds no metrics"),
        ("a.jsonl", '{"learning/loss": 1}\n', "line 1, has no whole step"),
        ("a.jsonl", "Step,loss\n", "not a JSON object"),
        ("a.jsonl", '{"step": 99, "learning/loss": 1}\n', "share no metric"),
        ("a.jsonl", '{"step": 0, "learning/loss": "9"}\n', "not a number"),
        ("a.csv", "Step;train/CE loss\n1;2\n", "commas"),
        ("a.csv", 'Step,train/CE loss\n1,"2,5"\n', "line 2: train/CE loss"),
        ("a.csv", "Step,x - train/PPL,y - train/PPL\n", "several runs"),
    ],
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        main([None, name, "ours.jsonl"])


@pytest.mark.parametrize(
    ("rate", "options", "heading"),
    [
        (0.2, [], "At 3 steps, b is ahead"),
        (0.1, [], "The runs part at step 0, in learning/total_weights"),
        (0.2, ["--tolerance", "1"], "The runs agree to 1"),
    ],
)
def test_the_losses_lead_and_only_runs_that_should_agree_are_said_to_part(rate, options, heading, tmp_path, capsys):
    for name, own_rate, value in (("a", 0.1, 2), ("b", rate, 1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / records.CONFIG).write_text(f"run_name: {name}\nlearning_rate: {own_rate}\n")
        metrics = ("learning/total_weights", "learning/loss", "eval/avg_loss")
        write(f"{name}/{records.METRICS}", [{"step": step} | dict.fromkeys(metrics, value) for step in range(3)])
    main([None, "a", "b", *options])
    assert capsys.readouterr().out.splitlines()[-1].startswith(heading)
    page = (tmp_path / "compare.html").read_text()
    assert f"<h1>{heading}" in page
    assert re.findall("<figcaption><b>(.*?)</b>", page) == list(reversed(metrics))


def test_runs_are_ranked_at_the_tokens_that_all_have_reached(capsys):
    for name, size, losses in (("a", 10, [5, 4, 3, 2]), ("b", 20, [4.5, 2.5, 1]), ("c", 30, [3.4, 3])):
        rows = [
            {"step": n, "perf/total_tokens": (n + 1) * size, "learning/loss": 9, "eval/avg_loss": x}
            for n, x in enumerate(losses)
        ]
        write(f"{name}.jsonl", rows)
    main([None, "--first-steps", "0", "0", "0", "a.jsonl", "b.jsonl", "c.jsonl"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1:] for line in lines[1:4]] == [
        ["40", "2.0000", "2.0000"],
        ["60", "1.0000", "2.5000"],
        ["60", "3.0000", "3.2667"],
    ]
    assert lines[-1].startswith("At 40 tokens, a.jsonl is ahead, by 0.5 of b.jsonl")
    with pytest.raises(RunError, match=r"c\.jsonl against the first"):
        main([None, "a.jsonl", "a.jsonl", "c.jsonl", "--tolerance", "0"])


@pytest.mark.parametrize(
    ("start", "end", "labels"),
    [
        ((0, 2.13), (1_000_036, 2.97), "2.2 2.4 2.6 2.8 0 200k 400k 600k 800k 1M"),
        ((3, 0.37), (5, 11.3), "0.5 1 2 5 10 3 4 5"),
        ((120_983, 1e-9), (121_017, 1e30), "1e-9 0.01 1e5 1e12 1e19 1e26 120990 121000 121010"),
        ((7, 1.00001), (7, 1.00003), "1.00001 1.000015 1.00002 1.000025 1.00003 7"),
        ((0, -0.3), (4e18, -0.3), "-0.3 0 1e18 2e18 3e18 4e18"),
    ],
)
def test_axes_have_round_ticks(start, end, labels):
    assert re.findall(r">([^<]+)</text>", shapes([[start, end]])) == labels.split()


@pytest.mark.parametrize(("low", "high"), [(-1.234e-4, -1.234e-4), (2.999e-4, 3e-4), (34641, 34641.04)])
def test_long_labels_are_not_cut_off(low, high):
    labels = re.findall(r'<text x="(\d+)" y="\d+" text-anchor="end">([^<]+)<', shapes([[(0, low), (9, high)]]))
    assert labels and all(int(end) >= 7 * len(label) for end, label in labels)  # DejaVu Sans has digits of 7 pixels.


@pytest.mark.parametrize("chunk", [1, 50, 10**6])
def test_the_result_does_not_depend_on_the_chunks(chunk, tmp_path, monkeypatch, capsys):
    def row(step, loss):
        return {"step": step, "learning/loss": loss} | ({"perf/total_tokens": 10 * (step + 1)} if step % 7 == 3 else {})

    monkeypatch.setattr(runs, "CHUNK_VALUES", chunk)
    abandoned = [row(step, 99) for step in range(150, 230)]
    write("a.jsonl", [*(row(n, n) for n in range(150)), *abandoned, *(row(n, n) for n in range(150, 400))])
    write("b.jsonl", [row(n, {201: 402, 301: 1204}.get(n, n)) for n in reversed(range(380))])
    main([None, "a.jsonl", "b.jsonl"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == "learning/loss 380 7.5e-01 301 201"
    # The means of steps 380 to 399, and of 361 to 379.
    assert {"a.jsonl 4,000 389.5000 370.0000", "b.jsonl 3,800 370.0000 370.0000"} <= set(lines)
    assert ">1000<" in (tmp_path / "compare.html").read_text()
    assert any(line.startswith("Only a.jsonl has values at 20 step(s) from 380 to 399") for line in lines)
