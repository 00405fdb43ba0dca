"""Opens each kind of page in Chromium, at a phone's width and a laptop's."""

import json
import os
import re
import shutil
import subprocess
from html import escape, unescape

import pytest

from maxtext import compare, pages, plan
from maxtext.tools.compare import chart

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
# A window cannot be as narrow as a phone, but a frame can.
FRAME = """<iframe style="width:{width}px;height:800px;border:0" srcdoc="{page}"></iframe><script>
onload = () => {{
  const page = frames[0].document, visible = () => [...page.querySelectorAll("figure svg")]
    .filter(svg => svg.getBoundingClientRect().width).map(svg => svg.getAttribute("class"));
  const found = {{overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth, first: visible()}};
  page.querySelector("label[for=FLOPs]")?.click();
  const map = page.querySelector("canvas")?.height;
  document.body.textContent = JSON.stringify({{...found, clicked: visible(), map}});
}}</script>"""
pytestmark = [pytest.mark.skipif(not BROWSER, reason="needs Chromium"), pytest.mark.parametrize("width", [360, 1280])]


def opened(page, width):
    (frame := page.with_name("frame.html")).write_text(FRAME.format(width=width, page=escape(page.read_text())))
    words = [BROWSER, "--headless", *QUIET.split(), "--disable-sync", f"--user-data-dir={page.parent}/profile"]
    if os.geteuid() == 0:
        words.append("--no-sandbox")
    words += ["--dump-dom", frame.as_uri()]
    dom = subprocess.run(words, capture_output=True, text=True, timeout=120).stdout
    return json.loads(unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_a_plan_stays_within_the_screen(tmp_path, width):
    job = "model_name=llama3.1-70b compile_topology=v5p-256 max_target_length=8192 per_device_batch_size=4 --search"
    plan.main([None, *job.split(), f"report_file={tmp_path}/plan.html"])
    found = opened(tmp_path / "plan.html", width)
    assert found["overflow"] == 0 and found["map"] > 0


def test_a_comparison_stays_within_the_screen_and_changes_its_axis(tmp_path, width):
    files = [tmp_path / f"{'a_long_name_' * 6}{number}.jsonl" for number in range(5)]
    for size, file in enumerate(files, 1):
        counters = ({"step": n, "perf/total_tokens": size * n + 9, "perf/total_petaflops": size * n} for n in range(50))
        file.write_text("".join(json.dumps(row | {"learning/loss": 9 / (1 + row["step"])}) + "\n" for row in counters))
    compare.main([None, *files, f"report_file={tmp_path}/compare.html"])
    assert opened(tmp_path / "compare.html", width) == {"overflow": 0, "first": ["step"], "clicked": ["FLOPs"]}


def test_tables_of_long_texts_stay_within_the_screen(tmp_path, width):
    text = "a_long_name_" * 30
    ranking = {"columns": [text] * 4, "rows": [[text] * 4], "conclusions": [text], "warnings": [text]}
    summary = pages.summary_page("check", text, [("Kernels", text), ("  weights", text)])
    for page in (summary, pages.render("sweep.html", "sweep", text, **ranking)):
        (tmp_path / "page.html").write_text(page)
        assert opened(tmp_path / "page.html", width)["overflow"] == 0


def test_an_explanation_shows_its_charts_and_runs_no_documents_script(tmp_path, width):
    text = "a_long_name_" * 30
    document = f"</pre><script>document.querySelector('svg[role=img]').remove()</script>{text}"
    charts = {"curves": {"loss": chart.shapes([[(0, 1), (9, 2)]])}, "maps": {"grad_norm": chart.heat_map({(9, 0): 1})}}
    texts = {"summary": [("Cause", text)], "way_on": (text, text), "layers": [[text] * 5] * 2}
    sizes = {"width": chart.WIDTH, "height": chart.HEIGHT, "pens": {"logged": chart.pen(0)}}
    page = pages.render("explain.html", "explain", text, documents=[(text, text, document)], **charts | texts | sizes)
    (tmp_path / "page.html").write_text(page)
    found = opened(tmp_path / "page.html", width)
    assert found["overflow"] == 0 and len(found["first"]) == 2
