"""tests/data holds a run folder of each released format. Never regenerate one: later versions must open it whole."""

import json
import shutil
from pathlib import Path

import pytest

from tdyn import open_run
from tdyn.report import write_report
from tdyn.summary import summarise

DATA = Path(__file__).parent / "data"


def test_format_1_opens_whole():
    run, summary = open_run(DATA / "format-1"), json.loads((DATA / "format-1" / "summary.json").read_text())
    assert (run.fvu, run.fvu_masked) == pytest.approx((summary["fvu"], summary["fvu_masked"]))
    assert float(run.mask.mean()) == pytest.approx(summary["density"])
    assert run.codes.nnz / len(run.tokens) == pytest.approx(summary["active"])
    assert run.strength.shape == (3, 3, 16)
    assert run.directions(60, "L0.H1").shape == (16, 16)
    assert len(run.contexts(int(run.codes.indices[0]), count=3)) == 3
    assert run.effects.query("method == 'exact'")["verdict"].value_counts().to_dict() == summary["verdicts"]
    assert (len(run.coverage), len(run.losses)) == (9, 3)
    assert run.forecast.sel(step=90).shape == run.forecast_strength.shape == (3, 16)
    assert list(run.scores["brier"]) == pytest.approx([row["brier"] for row in summary["scores"]])


def test_format_1_of_the_first_release_is_summarised_and_reported(tmp_path):
    run = open_run(shutil.copytree(DATA / "format-1", tmp_path / "run"))
    assert run.feature_effects.empty
    assert run.domain_effects.empty
    assert set(run.effects.query("method == 'gradient'")["verdict"]) == {"undecided"}
    assert len(run.timeline) == 16
    write_report(run, summarise(run))
    assert "Lineage was not traced" in (run.folder / "report.html").read_text(encoding="utf-8")


def test_format_1_of_the_third_release_opens_whole_and_is_reported(tmp_path):
    run = open_run(shutil.copytree(DATA / "format-1-by-0.3", tmp_path / "run"))
    then, now = json.loads((run.folder / "summary.json").read_text()), summarise(run)
    assert all(now[key] == then[key] for key in ("fvu", "active", "prior", "events", "verdicts", "seconds", "plans"))
    assert list(run.scores["brier"]) == pytest.approx([row["brier"] for row in then["scores"]])
    assert (run.directions(60, "L0.H1").any(1) == run.mask.sel(step=60, component="L0.H1")).all()
    write_report(run, now)
    assert "Backtest" in (run.folder / "report.html").read_text(encoding="utf-8")


def test_format_1_of_the_second_release_opens_whole_and_is_reported(tmp_path):
    run = open_run(shutil.copytree(DATA / "format-1-by-0.2", tmp_path / "run"))
    then, now = json.loads((run.folder / "summary.json").read_text()), summarise(run)
    assert all(now[key] == then[key] for key in ("prior", "events", "verdicts", "audit", "seconds"))
    assert list(run.scores["brier"]) == pytest.approx([row["brier"] for row in then["scores"]])
    assert run.forecast.attrs["shares_fit"]
    assert [each.probability.shape for each in run.stored_forecasts] == [(1, 3, 16)]
    assert run.novelty.isnull().all()
    assert run.case_scores.empty
    write_report(run, now)
    assert "Backtest" in (run.folder / "report.html").read_text(encoding="utf-8")


def test_format_2_opens_whole_and_is_reported(tmp_path):
    run = open_run(shutil.copytree(DATA / "format-2", tmp_path / "run"))
    then, now = json.loads((run.folder / "summary.json").read_text()), summarise(run)
    assert all(now[key] == pytest.approx(then[key]) for key in ("fvu", "active", "events", "verdicts", "seconds"))
    assert list(run.scores["brier"]) == pytest.approx([row["brier"] for row in then["scores"]])
    assert (run.directions(60, "L0.H1").any(1) == run.mask.sel(step=60, component="L0.H1")).all()
    assert run.promoted["feature"].nunique() == run.mask[-1].any("component").sum()
    assert (run.exposure["sums"][[30, 31]].tolist(), run.training["step"][0]) == ([0, 0.5], 1)
    write_report(run, now)
    assert "Backtest" in (run.folder / "report.html").read_text(encoding="utf-8")
