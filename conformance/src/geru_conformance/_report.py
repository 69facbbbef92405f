"""The verdict of a run, clause by clause."""

import json
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pytest

from geru_conformance._rig import NOT_APPLICABLE

OUTCOMES = ("passed", "unsupported", "skipped", "expected failure", "failed")
_SECONDS_BETWEEN_SAVES = 5


class Report:
    """A pytest plugin. It lives in the controlling process, and sees the results of all workers."""

    def __init__(self, backend: str, places: list[str], path: Path | None) -> None:
        """The results go to `path` as they come, so a run that is stopped leaves what it has found."""
        self._path, self._saved_at = path, time.monotonic()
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
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save(is_complete=False)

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

    def save(self, is_complete: bool) -> None:
        if self._path is None:
            return
        clauses = {name: {outcome: n[outcome] for outcome in OUTCOMES} for name, n in self.counts().items()}
        results = {**self._header, "complete": is_complete, "clauses": clauses, "tests": self._tests}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(results, indent=1) + "\n")
        self._saved_at = time.monotonic()
