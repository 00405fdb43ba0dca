"""The result of one check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    detail: str
    remedy: str = ""  # What to do if it failed.

    def __str__(self) -> str:
        return f"{self.name}: {self.detail.rstrip('.')}. {'' if self.passed else self.remedy}".rstrip()
