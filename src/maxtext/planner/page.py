"""Renders a plan as a page. The browser draws the cluster from the axes' strides, so the page stays small."""

from maxtext import pages
from maxtext.planner import report, storage
from maxtext.planner.report import Candidate, gib


def page(best: Candidate, ranked: list[Candidate]) -> str:
    """Returns the HTML for the best plan, with the ranking if there was a search."""
    plan, candidates, summary = best.plan, ranked or [best], report.summary(best)
    cluster, speed, capacity = plan.job.cluster, plan.analysis.throughput, plan.job.capacity_bytes
    columns, *rows = report.ranking(candidates)
    times = {name: time for name, time in speed.seconds.items() if time > speed.step_time_s / 1000}
    memory = report.memory_parts(plan)
    title = f"{plan.config.model_name} on {dict(summary)['Target']}"
    if too_much := storage.warning(plan.config, plan.storage):
        summary.append(("Warning", too_much))
    return pages.render(
        "plan.html",
        title,
        title,
        summary=[(label, value) for label, value in summary if not label.startswith(" ")],
        memory=memory,
        memory_labels=[f"{name}: {gib(size)}" for name, size in memory.items()],
        memory_scale=max(capacity, *(candidate.plan.peak_bytes for candidate in candidates)),
        capacity=capacity,
        times=times,
        time_labels=[f"{name}: {seconds:.3g} s" for name, seconds in times.items()],
        step_seconds=speed.step_time_s,
        columns=columns,
        layouts=zip(rows, [report.memory_parts(candidate.plan) for candidate in candidates], strict=True),
        command=best.command,
        pod=cluster.pod_label,
        cluster={
            "axes": [(axis, digits) for axis, digits in plan.job.placement.items() if digits],
            "devices": cluster.devices,
            "node": cluster.devices_per_node,
            "rack": cluster.nodes_per_rack or cluster.num_nodes,
            "labels": [cluster.node_label, cluster.rack_label],
        },
    )
