"""A plan as one page, with nothing to fetch. The cluster is drawn from the axes' digits, so its size costs nothing."""

import json
from html import escape
from pathlib import Path
from string import Template

from maxtext.planner import report
from maxtext.planner.report import Row, gib

COLOURS = ("#1565c0", "#d45d00", "#2e7d32", "#6a1b9a", "#00838f", "#ad1457", "#827717", "#5d4037", "#455a64")


def page(best: Row, ranked: list[Row]) -> str:
    plan = best.plan
    cluster, speed, capacity = plan.job.cluster, plan.analysis.throughput, plan.job.capacity_bytes
    heading, *rows = report.ranking(ranked or [best])
    scale = max(capacity, *(row.plan.peak_bytes for row in ranked or [best]))
    bars = (_bar(report.memory_parts(row.plan), scale, capacity) for row in ranked or [best])
    drawn = {
        "axes": {axis: digits for axis, digits in plan.job.placement.items() if digits},
        "devices": cluster.devices,
        "node": cluster.devices_per_node,
        "rack": cluster.nodes_per_rack or cluster.num_nodes,
        "labels": [cluster.node_label, cluster.rack_label],
    }
    times = {name: time for name, time in speed.seconds.items() if time > speed.step_time_s / 1000}
    memory = report.memory_parts(plan)
    return Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).substitute(
        title=escape(f"{plan.config.model_name} on {dict(report.summary(best))['Target']}"),
        summary="".join(_cells(line) for line in report.summary(best) if not line[0].startswith(" ")),
        memory=_bar(memory, scale, capacity) + _legend({name: gib(size) for name, size in memory.items()}),
        step=_bar(times, speed.step_time_s) + _legend({name: f"{s:.3g} s" for name, s in times.items()}),
        ranked=_cells([*heading, ""], "th")
        + "".join(f"{_cells(row)}<td class=wide>{bar}" for row, bar in zip(rows, bars, strict=True)),
        command=escape(best.command),
        pod=escape(cluster.pod_label),
        cluster=json.dumps(drawn).replace("<", "\\u003c"),
    )


def _cells(cells: list[str] | tuple[str, ...], tag: str = "td") -> str:
    return "\n<tr>" + "".join(f"<{tag}>{escape(cell)}" for cell in cells)


def _bar(parts: dict[str, float], whole: float, limit: float | None = None) -> str:
    spans = (
        f'<span title="{name}" style="width:{size / whole:.2%};background:{COLOURS[n % len(COLOURS)]}"></span>'
        for n, (name, size) in enumerate(parts.items())
    )
    mark = f'<b title="capacity" style="left:{limit / whole:.2%}"></b>' if limit else ""
    return f'<div class="bar">{"".join(spans)}{mark}</div>'


def _legend(parts: dict[str, str]) -> str:
    items = (
        f'<li><i style="background:{COLOURS[n % len(COLOURS)]}"></i>{name}: {parts[name]}'
        for n, name in enumerate(parts)
    )
    return f"<ul>{''.join(items)}</ul>"
