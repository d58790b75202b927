"""The model against published runs, through the benchmark's own command."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import mean, median

import pytest

from tests import conformance

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "planner_accuracy.py"
RESULTS = ("status", "reserved_gib", "allocated_after_backward_gib", "tokens_per_s_per_gpu", "mfu_percent")


def benchmark(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Each table's rows, paired with predictions made from a copy without results."""
    published, blind = (conformance.load("parallelism/published.json") for _ in range(2))
    for table in blind["tables"]:
        table["rows"] = [{key: row[key] for key in row.keys() - RESULTS} for row in table["rows"]]
    path = tmp_path_factory.mktemp("published") / "blind.json"
    path.write_text(json.dumps(blind))
    predictions = json.loads(benchmark(path, "--json").stdout)
    return {t["name"]: list(zip(t["rows"], predictions[t["name"]], strict=True)) for t in published["tables"]}


def test_memory_of_the_nanotron_runs(tables):
    pairs = tables["nanotron-ultrascale"]
    assert mean(guess["fits"] == (row["status"] == "ok") for row, guess in pairs) >= 0.98
    assert mean(guess["fits"] for row, guess in pairs if row["status"] == "oom") <= 0.02
    errors = [abs(guess["peak_gib"] / row["reserved_gib"] - 1) for row, guess in pairs if row["reserved_gib"]]
    assert median(errors) <= 0.05


def test_the_predicted_fastest_is_nearly_the_fastest(tables):
    groups = {}
    for row, guess in tables["nanotron-ultrascale"]:
        if row["status"] == "ok":
            speeds = guess["tokens_per_s_per_gpu"], row["tokens_per_s_per_gpu"]
            groups.setdefault((row["model"], row["gpus"]), []).append(speeds)
    assert mean(max(group)[1] / max(real for _, real in group) for group in groups.values()) >= 0.95


def test_the_mpt_runs_fit(tables):
    assert mean(guess["fits"] for _, guess in tables["llm-foundry-mpt"]) >= 0.9


@pytest.mark.slow
def test_the_shipped_constants_are_the_fitted_ones():
    report = benchmark(conformance.path("parallelism/published.json")).stdout
    rows = [line.split() for line in report.partition("fitted here\n")[2].splitlines()]
    assert rows
    assert [float(row[1]) for row in rows] == pytest.approx([float(row[2]) for row in rows], rel=0.02)


def test_one_model_with_results_among_several_is_scored(tmp_path):
    table = conformance.load("parallelism/published.json")["tables"][0]
    scored, *others = {row["model"]: row for row in table["rows"] if row["status"] == "ok"}.values()
    table["rows"] = [scored, *({key: row[key] for key in row.keys() - RESULTS} for row in others)]
    (tmp_path / "few.json").write_text(json.dumps({"tables": [table]}))
    result = benchmark(tmp_path / "few.json")
    assert (result.returncode, result.stderr) == (0, "")
    assert "% of 1 " in result.stdout


def test_another_kind_of_file_gets_one_line(tmp_path):
    (tmp_path / "other.json").write_text('{"tables": [{"name": "x", "rows": [{}]}]}')
    result = benchmark(tmp_path / "other.json")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
