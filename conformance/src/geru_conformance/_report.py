"""The verdict of a run, clause by clause."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pytest

from geru_conformance._rig import NOT_APPLICABLE

OUTCOMES = ("passed", "unsupported", "skipped", "expected failure", "failed")


class Report:
    """A pytest plugin. It lives in the controlling process, and sees the results of all workers."""

    def __init__(self, backend: str, places: list[str]) -> None:
        self._header = {"backend": backend, "places": places}
        self._tests: dict[str, dict[str, str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = {name: str(value) for name, value in report.user_properties}
        if report.passed and report.when != "call":
            return
        outcome, reason = str(report.outcome), ""
        if hasattr(report, "wasxfail"):
            outcome = "expected failure"
        elif report.skipped:
            reason = str(report.longrepr[2]).removeprefix("Skipped: ")  # type: ignore[index]
        elif report.passed and "refused" in facts:
            outcome, reason = "unsupported", facts["refused"]
        if not reason.startswith(NOT_APPLICABLE):
            test = facts.get("test", report.nodeid)
            self._tests[test] = {"clause": facts.get("clause", "crashed"), "outcome": outcome, "reason": reason}

    def failures(self) -> list[str]:
        return [name for name, test in self._tests.items() if test["outcome"] == "failed"]

    def counts(self) -> dict[str, Counter[str]]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for test in self._tests.values():
            counts[test["clause"]][test["outcome"]] += 1
        return dict(sorted(counts.items()))

    @property
    def total(self) -> Counter[str]:
        return sum(self.counts().values(), Counter())

    def table(self) -> str:
        def row(name: str, cells: Any) -> str:
            return f"{name:<16}" + "".join(
                f"{cell:>{len(title) + 2}}" for cell, title in zip(cells, OUTCOMES, strict=True)
            )

        rows = [row(name, (n[o] for o in OUTCOMES)) for name, n in (self.counts() | {"total": self.total}).items()]
        title = f"{self._header['backend']} on {', '.join(self._header['places'])}"
        return "\n".join([title, row("clause", OUTCOMES), *rows])

    def write(self, path: Path) -> None:
        clauses = {name: {outcome: n[outcome] for outcome in OUTCOMES} for name, n in self.counts().items()}
        path.write_text(json.dumps({**self._header, "clauses": clauses, "tests": self._tests}, indent=1) + "\n")
