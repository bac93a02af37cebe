"""tests/data holds a run folder of each released format. Never regenerate one: later versions must open it whole."""

import json
import shutil

import pytest

from tdyn import InputError, open_run
from tdyn.findings import linked_findings
from tdyn.report.summary import summarise
from tdyn.report.write_up import report_run
from tests.conftest import ROOT, pipeline

DATA = ROOT / "tests" / "data"


def test_format_2_opens_whole_and_is_reported(tmp_path):
    run = open_run(shutil.copytree(DATA / "format-2", tmp_path / "run"))
    then, now = json.loads((run.folder / "summary.json").read_text()), summarise(run, linked_findings(run))
    assert all(now[key] == pytest.approx(then[key]) for key in ("fvu", "active", "events", "verdicts", "seconds"))
    assert list(run.scores["brier"]) == pytest.approx([row["brier"] for row in then["scores"]])
    assert (run.directions(60, "L0.H1").any(1) == run.mask.sel(step=60, component="L0.H1")).all()
    assert run.promoted["feature"].nunique() == run.mask[-1].any("component").sum()
    assert (run.exposure["sums"][[30, 31]].tolist(), run.training["step"][0]) == ([0, 0.5], 1)
    report_run(run.folder)
    assert "Backtest" in (run.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("number", "message"), [(1, "format 1, .* into a new folder"), (99, "format 99, .* upgrade tdyn")]
)
def test_a_folder_of_another_format_is_refused_and_left_alone(number, message, toy, tmp_path):
    manifest = json.dumps({"tdyn_format": number, "inputs": {}})
    (tmp_path / "run.json").write_text(manifest)
    for use in lambda: open_run(tmp_path), pipeline(toy, tmp_path).fit:
        with pytest.raises(InputError, match=message):
            use()
    assert [path.read_text() for path in tmp_path.iterdir()] == [manifest]
