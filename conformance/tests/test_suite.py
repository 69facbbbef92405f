"""The suite is itself on trial: it must fail what is broken, and say so."""

import json
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

import geru
from geru_conformance._features import FEATURES, covering, pairs_of, valid_pairs
from tests.plugins import install, python, with_plugins

SOURCE = Path(__file__).with_name("broken_backends.py")
FAULTS = runpy.run_path(str(SOURCE))["FAULTS"]
SUITE = Path(__file__).parents[1] / "src/geru_conformance/suite"


@pytest.fixture
def judge(tmp_path):
    install(tmp_path, "broken", SOURCE.read_text(), broken="Broken")

    def judge(fault, *options):
        done = python(tmp_path, "-m", "geru_conformance", "broken", "--quick", "--json=r.json", *options, FAULT=fault)
        results = tmp_path / "r.json"
        return done, json.loads(results.read_text())["clauses"] if results.exists() else None

    return judge


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_backend_fails(judge, fault):
    done, clauses = judge(fault, f"--clause={FAULTS[fault]}", "--exitfirst")
    assert done.returncode == 1
    assert clauses[FAULTS[fault]]["failed"] == 1
    assert re.search(r"^E +(AssertionError|assert )", done.stdout, re.MULTILINE), "it crashed, and was not caught"


def test_the_same_backend_passes_unbroken_and_every_clause_is_in_the_spec(judge, tmp_path):
    done, clauses = judge("none", "--strict", *with_plugins(tmp_path, "sample"))
    assert done.returncode == 0, done.stdout
    assert all(clauses[clause]["passed"] for clause in FAULTS.values())
    stated = set(re.findall(r"`\[([\w-]+)\]`", Path("docs/spec.md").read_text()))
    suite = "".join(path.read_text() for path in SUITE.glob("*.py"))
    assert set(re.findall(r'clause\("([\w-]+)"\)', suite)) == stated


def test_each_test_has_a_name_of_its_own():
    """The report and a user's list of expected failures go by name."""
    names = Counter(name for path in SUITE.glob("*.py") for name in re.findall(r"def (test_\w+)", path.read_text()))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_run_that_is_killed_leaves_its_results(judge, tmp_path):
    (tmp_path / "killer.py").write_text(
        "import os, geru_conformance._report as report\n"
        "report._SECONDS_BETWEEN_SAVES = 0\n"
        "def pytest_runtest_logfinish(): os._exit(9)\n"
    )
    done, clauses = judge("none", "--clause=update", "-p", "killer")
    assert (done.returncode, clauses["update"]["passed"]) == (9, 1)
    assert not json.loads((tmp_path / "r.json").read_text())["complete"]


def test_refusals_are_counted_but_not_in_the_required_tier(judge):
    done, clauses = judge("refuses_float16", "--clause=types")
    assert done.returncode == 0
    assert clauses["types"]["unsupported"] == 4 * 2, "four cases, each with two configs"
    assert judge("refuses_float16", "--clause=types", "--strict")[0].returncode == 1
    assert judge("refuses_everything", "--clause=update")[1]["update"]["failed"] == 6


def test_a_backend_may_refuse_a_step_that_also_has_a_repeated_slot(judge):
    done, clauses = judge("refuses_steps", "--clause=repeatability", "-k", "views and (step or geru)")
    assert done.returncode == 0, done.stdout
    assert clauses["repeatability"]["unsupported"]


def test_a_misspelt_clause_lists_the_clauses(judge):
    done, _ = judge("none", "--clause=updates")
    assert done.returncode == 4
    assert re.search(r"no clause 'updates'; the clauses are .*\bupdate\b", done.stderr)


def test_a_run_that_exercised_nothing_fails(judge):
    done, _ = judge("refuses_everything", "--clause=types")
    assert done.returncode == 1
    assert "nothing was exercised" in done.stderr
    assert judge("none", "--clause=no-such-clause")[0].returncode != 0


def test_expected_failures_are_strict(judge, tmp_path):
    listed, options = tmp_path / "known.txt", ("--clause=precision", "--expected-failures=known.txt")
    listed.write_text("test_numbers_keep_double_precision  # alpha is narrowed\n")
    done, clauses = judge("narrows_alpha", *options)
    assert (done.returncode, clauses["precision"]["expected failure"]) == (0, 2)
    assert judge("none", *options)[0].returncode == 1
    listed.write_text("test_misspelt\n")
    assert "test_misspelt" in judge("none", *options)[0].stderr


@pytest.mark.skipif(geru.backends()["cute"].available, reason="needs a machine with no GPU")
def test_an_unavailable_backend_does_not_pass(tmp_path):
    done = python(tmp_path, "-m", "geru_conformance", "cute")
    assert done.returncode == 77
    assert "no GPU" in done.stderr


@pytest.mark.parametrize("kind", FEATURES)
def test_the_covering_set_has_every_valid_pair_and_no_other(kind):
    assert set().union(*map(pairs_of, covering(kind))) == set(valid_pairs(kind))


def test_the_fuzzer_prints_a_seed_that_replays_a_failure(judge):
    done, _ = judge("forgets_beta_when_warm", "--fuzz=30", "--seed=5", "--exitfirst")
    options = re.search(r"to replay a failure: python -m geru_conformance broken (.*)", done.stdout)[1].split()
    assert [judge(fault, *options)[0].returncode for fault in ("forgets_beta_when_warm", "none")] == [1, 0]


def test_a_sequence_finds_a_warm_call_that_differs_from_a_cold_one(judge):
    done, _ = judge("keeps_its_first_size", "-k", "test_a_sequence_of_calls and geru", "--exitfirst")
    assert "a warm call gave other bits" in done.stdout


def test_a_plugin_brings_its_own_arrays_on_a_device_with_no_float64(tmp_path):
    install(tmp_path, "boxed", Path(__file__).with_name("boxed_plugin.py").read_text(), boxed="BoxedBackend")
    with (tmp_path / "boxed-1.2.dist-info/entry_points.txt").open("a") as points:
        points.write("[geru.arrays]\nboxed = boxed:BoxedAdapter\n")
        points.write("[geru.places]\nbox = boxed:BoxedPlace\nnonsense = boxed:Boxed\n")
    options = ["--clause=update", "--clause=streams", "--json=r.json"]
    done = python(tmp_path, "-m", "geru_conformance", "boxed", *options)
    assert done.returncode == 0, done.stdout
    assert "the place 'nonsense' is ignored" in done.stderr
    results = json.loads((tmp_path / "r.json").read_text())
    assert (results["places"], list(results["clauses"])) == (["box"], ["update"])
    assert results["tests"]["test_contiguous_matrices[box-geru-float32]"]["outcome"] == "passed"
    assert not [test for test in results["tests"] if "float64" in test]
    assert "backend: boxed" in python(tmp_path, "-m", "geru", "run", "8x8", "--backend=boxed").stdout
