"""Formats the result of `check` as lines of text, as JSON and as a page."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from maxtext import pages
from maxtext.storage.outputs import write_report
from maxtext.tools.check.speed import Speed
from maxtext.trainers.pre_train.outcome import Outcome

Row = tuple[str, str]


@dataclass
class CheckReport:
    """The devices, the outcomes so far and the measured speed of one `check`."""

    device_kind: str
    devices: int
    processes: int
    jax_version: str
    kernels: str
    checks: list[Outcome] = field(default_factory=list)
    speed: Speed = field(default_factory=Speed)

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.checks if not outcome.passed]

    def heading(self) -> list[Row]:
        """Returns the lines that come before the outcomes."""
        devices = f"{self.devices} x {self.device_kind}, in {self.processes} process(es), with jax {self.jax_version}"
        return [("Devices", devices)]

    def ending(self) -> list[Row]:
        """Returns the lines that follow the outcomes: the speed and the verdict."""
        speed, verdict = self.speed, ("Result", "FAILED" if self.failures else "passed")
        if speed.tokens_per_second_per_chip is None:
            return [("Speed", "not measured"), verdict]
        measured = _speed(speed.tokens_per_second_per_chip, speed.mfu)
        unknown = "" if speed.mfu else ". No MFU: peak_device_tflops gives the peak for this device and dtype"
        planned = f"no plan: the planner does not know the device {self.device_kind}"
        if speed.planned_tokens_per_second_per_chip:
            planned = _speed(speed.planned_tokens_per_second_per_chip, speed.planned_mfu)
        return [("Speed", measured + unknown), ("Planned", planned), verdict]

    def write(self, path: Path) -> None:
        """Writes a page if the path ends in .html, and otherwise JSON."""
        write_report(path, self._page() if path.suffix.lower() == ".html" else self._json())

    def _json(self) -> str:
        facts = asdict(self)
        return json.dumps({"passed": not self.failures} | facts.pop("speed") | facts, indent=2) + "\n"

    def _page(self) -> str:
        rows = [*self.heading(), ("Kernels", self.kernels), *map(row_of, self.checks), *self.ending()]
        return pages.summary_page("check", f"The check {'failed' if self.failures else 'passed'}", rows)


def row_of(outcome: Outcome) -> Row:
    return "ok" if outcome.passed else "FAILED", str(outcome)


def _speed(tokens: float, mfu: float | None) -> str:
    return f"{tokens:,.0f} tokens/s a chip" + (f", {mfu:.1%} MFU" if mfu else "")
