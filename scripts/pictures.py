"""Renews the README's pictures in docs/pictures from real commands. It takes a few minutes, and needs Chromium."""

import os
import shutil
import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path

from maxtext.tools.compare import chart
from maxtext.tools.compare.ranking import TOKENS, curve
from maxtext.tools.compare.runs import read_run

ROOT = Path(__file__).absolute().parents[1]
OUT = ROOT / "docs/pictures"
JOB = "runs/quickstart.yml grain_train_files=train.jsonl grain_eval_files=held_out.jsonl"
PLAN = "model_name=llama3.1-70b compile_topology=h100-256 max_target_length=8192 global_batch_size=1024 total_tokens=2T"
RATES = ("0.001", "0.003", "0.01", "0.1")
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
COLUMNS = 118


def maxtext(words: str) -> list[str]:
    command = [sys.executable, "-m", "maxtext", *words.split()]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    return result.stdout.replace(f"{Path.cwd()}/", "").splitlines()


def svg(name: str, width: int, height: int, background: str, shapes: str) -> None:
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif">'
    (OUT / name).write_text(f'{start}<rect width="100%" height="100%" rx="6" fill="{background}"/>\n{shapes}</svg>\n')


def draw_run() -> None:
    lines = maxtext(f"train {JOB} run_name=first")
    first = next(number for number, line in enumerate(lines) if line.startswith("completed step"))
    shown = ["$ maxtext train runs/quickstart.yml run_name=first ...", *lines[: first + 3], "...", *lines[-3:]]
    shown += [
        "$ maxtext generate runs/quickstart.yml run_name=first ...",
        *maxtext(f"generate {JOB} run_name=first")[-1:],
    ]
    texts = (
        f'<text x="14" y="{24 + 18 * number}" fill="{"#7ee787" if line.startswith("$") else "#e6edf3"}">'
        f"{escape(line if len(line) <= COLUMNS else line[: COLUMNS - 3] + '...')}</text>\n"
        for number, line in enumerate(shown)
    )
    svg(
        "run.svg",
        890,
        20 + 18 * len(shown),
        "#0d1117",
        f'<g font-family="monospace" font-size="12">{"".join(texts)}</g>',
    )


def draw_sweep() -> None:
    short = "steps=200 eval_interval=20 eval_start_step=19"
    maxtext(f"sweep {JOB} {short} run_name=rates --over learning_rate={','.join(RATES)}")
    runs = [read_run(Path(f"maxtext_output/rates/learning_rate-{rate}")) for rate in RATES]
    shapes = chart.shapes([curve(run, "eval/avg_loss", TOKENS) for run in runs])
    for number, rate in enumerate(RATES):
        shapes += f'<path d="M244 {14 + 14 * number}h22" stroke-width="2" {chart.pen(number)}/>'
        shapes += f'<text x="270" y="{18 + 14 * number}" font-size="11">learning_rate={rate}</text>'
    title = '<text x="62" y="18" font-size="12">Held-out loss against tokens</text>'
    svg("sweep.svg", chart.WIDTH + 16, chart.HEIGHT + 30, "#fff", f'{title}<g transform="translate(0 26)">{shapes}</g>')


def draw_plan() -> None:
    maxtext(f"plan {PLAN} checkpoint_period=100 max_num_checkpoints_to_keep=5 report_file=plan.html --search")
    words = [shutil.which("chromium") or sys.exit("Chromium is not on the PATH."), "--headless", *QUIET.split()]
    words += ["--disable-sync", "--hide-scrollbars", "--user-data-dir=profile"]
    if os.geteuid() == 0:
        words.append("--no-sandbox")
    words += ["--window-size=1100,1045", f"--screenshot={OUT}/plan.png", Path("plan.html").absolute().as_uri()]
    subprocess.run(words, check=True, capture_output=True)


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run([sys.executable, ROOT / "scripts/sample_text.py", "."], check=True)
        for picture in (draw_plan, draw_run, draw_sweep):
            picture()
