"""The survey, at its small sizes, on the backends that compile nothing. No time is judged."""

from dataclasses import replace

import pytest

from asv_bench.survey import contest, report
from asv_bench.survey.__main__ import contests_of, parse_options
from asv_bench.survey.features import FEATURES


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(contest, "WARM_CALLS", 0)
    monkeypatch.setattr(contest, "SAMPLE_SECONDS", 0)


def surveyed(*words):
    common = ["--scales", "small", "--arrays", "numpy", "torch-cpu", "--backends", "numpy", "torch"]
    rows = []
    for one in contests_of(parse_options([*common, *words])):
        one.prepare()
        rows += one.measure(rounds=1)
    return rows


def test_every_feature_agrees_with_its_plain_code():
    rows = surveyed("--interfaces", "direct", "autograd")
    assert [row for row in rows if "failure" in row] == []
    assert {row["feature"] for row in rows} == set(FEATURES)


def test_a_wrong_result_is_a_failure_and_is_not_timed(monkeypatch):
    monkeypatch.setitem(FEATURES, "syr", replace(FEATURES["syr"], call=lambda f, A, x: f(A, x, 0.501)))
    rows = surveyed("--only", "^syr$", "--interfaces", "plan")
    assert ["differs from the plain code's" in row["failure"] for row in rows] == [True, True]
    assert report.ranked(rows) == []


def test_rows_are_ranked_by_their_speed_over_their_target():
    row = {"scale": "large", "interface": "direct", "feature": "syr", "plain seconds": 1.0}
    seconds = {"cute": 4.0, "torch": 1.8, "auto": 1.25}
    ranked = report.ranked([row | {"backend": name, "seconds": own} for name, own in seconds.items()])
    assert [(row["backend"], row["target"]) for row in ranked] == [("auto", 0.95), ("torch", 0.5), ("cute", None)]
