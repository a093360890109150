"""The module against the real command, in virtual time."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xorfabric

RELEASED = Path(__file__).parents[2] / "tests" / "fixtures" / "format-1"
SCENARIO = """
duration = "400us"
warmup = "100us"
topology = { kind = "torus", dims = [3, 3], rate = "10Gbit", delay = "1us" }
report = { links = [["r0", "r1"]], flows = [["h0", "h1"]] }
traffic = [
  { name = "probe", from = "h0", to = "h1", rate = "1Gbit" },
  { name = "NA", pattern = "uniform", load = 0.2, flows = { size = "10kB" } },
]
"""


@pytest.fixture
def scenario(tmp_path: Path) -> Path:
    path = tmp_path / "-a scenario; $x.toml"
    path.write_text(SCENARIO)
    return path


def test_the_tables_hold_what_the_command_prints(scenario: Path) -> None:
    result = xorfabric.run(scenario, sim=True, set={"seed": 3}, vary={"ecn.marking": [False, True]})
    flags = ["--sim", "--json", "--set=seed=3", "--vary=ecn.marking=false,true"]
    printed = subprocess.run(
        ["xorfabric", "run", scenario, *flags], capture_output=True, check=True
    )
    runs = json.loads(printed.stdout)["runs"]
    assert result.json["runs"] == runs
    assert list(result.traffic.columns[:3]) == ["run", "ecn.marking", "traffic"]
    assert result.traffic[["run", "ecn.marking", "traffic", "latency_ns.p99"]].values.tolist() == [
        [number, run["varied"]["ecn.marking"], name, traffic["latency_ns"]["p99"]]
        for number, run in enumerate(runs, start=1)
        for name, traffic in run["traffic"].items()
    ]
    assert "flows" not in result.traffic
    assert result.traffic["flows.started"].isna().tolist() == [True, False, True, False]
    assert result.links["bytes"].tolist() == [
        link["bytes"] for run in runs for link in run["links"]
    ]
    assert result.runs["fabric.packet_hops"].tolist() == [r["fabric"]["packet_hops"] for r in runs]


def test_the_flows_give_the_figures_of_their_own_run(scenario: Path) -> None:
    result = xorfabric.run(scenario, sim=True, vary={"seed": range(1, 4)})
    measured = result.flows[~result.flows["warmup"]].groupby(["seed", "traffic"])
    expected = result.traffic.set_index(["seed", "traffic"]).dropna(subset="flows.started")
    assert result.flows["warmup"].any()
    assert measured.size().to_dict() == expected["flows.completion_ns.samples"].to_dict()
    assert (
        measured["completion_ns"].max().to_dict() == expected["flows.completion_ns.max"].to_dict()
    )


def test_the_timeline_has_a_row_for_each_series_and_interval(scenario: Path) -> None:
    result = xorfabric.run(scenario, sim=True)
    saved, rows = result.json["runs"][0]["timeline"], result.timeline
    assert set(rows["series"]) == {"fabric", "traffic", "link", "flow"}
    link = rows[(rows["series"] == "link") & (rows["from"] == "r0") & (rows["to"] == "r1")]
    assert link["load"].tolist() == saved["links"][0]["load"]
    assert link["time_ns"].tolist() == [at * saved["interval_ns"] for at in range(len(link))]
    assert xorfabric.run(scenario, sim=True, set={"report": {"intervals": 0}}).timeline.empty


@pytest.mark.parametrize(
    ("key", "values", "column"),
    [
        ("topology.loss", [1e-7, 2e-5, 1e-4, 0.0], [1e-7, 2e-5, 1e-4, 0.0]),
        ("topology.dims", [[3, 3], (3, 4)], [(3, 3), (3, 4)]),
        ("seed", np.arange(2), [0, 1]),
        ("traffic.NA.load", "0.1..0.3:0.1", [0.1, 0.2, 0.3]),
        ("traffic.NA.flows", [{"size": "5kB"}], ['{"size": "5kB"}']),
        ("traffic.1.name", ["1", "=a, b", "ü \"'", "1..2"], ["1", "=a, b", "ü \"'", "1..2"]),
    ],
)
def test_any_varied_value_is_a_column_of_its_flows(
    scenario: Path, key: str, values: list[object], column: list[object]
) -> None:
    result = xorfabric.run(scenario, sim=True, vary={key: values})
    assert result.runs[key].tolist() == column
    with_flows = result.traffic.dropna(subset="flows.started").set_index([key, "traffic"])
    counts = result.flows.groupby([key, "traffic"]).size()
    assert counts.to_dict() == with_flows["flows.started"].to_dict()


def test_a_saved_result_loads_as_the_same_tables(scenario: Path, tmp_path: Path) -> None:
    first = xorfabric.run(scenario, sim=True, vary={"seed": [1, 2]}, out=tmp_path / "out")
    again = xorfabric.load(tmp_path / "out")
    for table in ("runs", "traffic", "flows", "links", "timeline"):
        assert len(getattr(again, table)) > 1
        pd.testing.assert_frame_equal(getattr(first, table), getattr(again, table))
    with pytest.raises(xorfabric.InputError, match="duration"):
        xorfabric.run(
            scenario, sim=True, set={"duration": "1ms"}, vary={"seed": [1, 2]}, out=tmp_path / "out"
        )


def test_a_replaced_result_never_lends_its_flows(scenario: Path, tmp_path: Path) -> None:
    first = xorfabric.run(scenario, sim=True, out=tmp_path / "out")
    loaded = xorfabric.load(tmp_path / "out")
    smaller = {"traffic.NA.flows.size": "5kB"}
    xorfabric.run(scenario, sim=True, set=smaller, out=tmp_path / "out", force=True)
    assert set(first.flows["bytes"]) == {10_000}
    with pytest.raises(xorfabric.InputError, match="load it again"):
        _ = loaded.flows


def test_a_result_of_the_first_release_loads() -> None:
    result = xorfabric.load(RELEASED)
    runs = json.loads((RELEASED / "result.json").read_text())["runs"]
    delivered = [traffic["delivered"] for run in runs for traffic in run["traffic"].values()]
    assert result.traffic["delivered"].tolist() == delivered
    assert len(result.links) == sum(len(run["links"]) for run in runs)
    assert set(result.timeline["seed"]) == {run["varied"]["seed"] for run in runs}
    with pytest.raises(xorfabric.InputError, match="keep a result's files together"):
        _ = result.flows


def test_an_error_has_the_commands_message(scenario: Path) -> None:
    scenario.write_text(SCENARIO.replace("400us", "400x"))
    with pytest.raises(xorfabric.InputError, match=r"toml:2: duration: .*\nhelp: give a time"):
        xorfabric.run(scenario, sim=True)
    with pytest.raises(xorfabric.InputError, match="invalid value '0' for '--jobs"):
        xorfabric.run("hotspot", sim=True, jobs=0)
    with pytest.raises(xorfabric.InputError, match="seed: a scenario cannot hold None"):
        xorfabric.run("hotspot", sim=True, set={"seed": None})
    with pytest.raises(xorfabric.Error, match=r"cannot run .*absent"):
        xorfabric.run("hotspot", sim=True, program=scenario.with_name("absent"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ('{"format": 1, "ru', "not JSON"),
        ("[1]", "no result of xorfabric"),
        ('{"format": 2}', "install a later"),
    ],
)
def test_what_is_no_result_is_refused(tmp_path: Path, content: str | None, cause: str) -> None:
    if content is not None:
        (tmp_path / "result.json").write_text(content)
    with pytest.raises(xorfabric.InputError, match=cause):
        xorfabric.load(tmp_path)


def test_warnings_and_unfaithful_runs_are_not_silent(scenario: Path, tmp_path: Path) -> None:
    with pytest.warns(xorfabric.RunWarning, match="has no series"):
        xorfabric.run(scenario, sim=True, set={"report.flows": [999_999]})
    path = Path(shutil.copy(RELEASED / "result.json", tmp_path))
    document = json.loads(path.read_text())
    document["runs"][1]["fidelity"] |= {"faithful": False, "reasons": ["the engine was late"]}
    path.write_text(json.dumps(document))
    with pytest.warns(xorfabric.RunWarning, match="run 2 was not faithful: the engine was late"):
        assert not xorfabric.load(path).traffic["faithful"].all()
