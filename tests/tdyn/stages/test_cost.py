"""What a command says that it will cost is of the work that it then does."""

import shutil

import pytest

from crosscoders import InputError
from tdyn import Pipeline, load_config
from tests.conftest import SMALL, pipeline


def test_a_new_folder_has_every_stage_to_do_and_its_results_take_about_the_disk_stated(toy, finished, tmp_path):
    job = pipeline(toy, tmp_path).check()
    assert list(job.seconds) == ["extract", "fit", "lineage", "intervene", "forecast", "backtest"]
    sizes = {path: path.stat().st_size / 1e9 for path in finished.folder.glob("*/**/*") if path.is_file()}
    cached = sum(size for path, size in sizes.items() if path.parent.parent.name == "cache")
    results = sum(size for path, size in sizes.items() if "cache" not in path.relative_to(finished.folder).parts)
    assert job.disk_gb["cache"] == pytest.approx(cached, rel=0.05)
    assert results / 2 < job.disk_gb["results"] < 2 * results  # so small a job is half records and table headers


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ("seed=0", []),
        ("lineage.second_seed=false", ["lineage", "intervene"]),
        ("intervene.edges=3", ["intervene"]),
        ("links.count=2", ["intervene"]),
        ("forecast.steps=[200]", ["forecast"]),
        ("forecast.cutoffs=2", ["backtest"]),
        ("dictionary.steps=201", ["fit", "lineage", "intervene", "forecast", "backtest"]),
    ],
)
def test_finished_stages_are_left_out(change, stages, toy, out):
    assert list(pipeline(toy, out, change).check().seconds) == stages


def test_a_cost_is_printed_only_for_work_that_the_command_will_do(toy, out, capsys):
    speaking = Pipeline(load_config(toy / "tdyn.yaml", [*SMALL, "intervene.edges=3"]), out)
    speaking.lineage()
    assert "Estimated" not in capsys.readouterr().err
    shutil.rmtree(out / "extract" / "step-30")
    speaking.fit()
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "Estimated" in line)
    assert [stage for stage in ("extract", "fit", "lineage", "intervene") if stage in line] == ["extract"]


def test_temporary_files_must_fit_the_disk_too_but_finished_work_need_not(toy, out, monkeypatch):
    tight = pipeline(toy, out, "budget.memory=0.001", "lineage.second_seed=false")
    disk, usage = tight.check().disk_gb, shutil.disk_usage(out)
    assert disk["temporary"] > 0
    free = (disk["results"] + disk["temporary"] / 2) * 1e9
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
    with pytest.raises(InputError, match=r"and temporary files .*deleting the `cache` in it would free"):
        tight.check()
    assert pipeline(toy, out).check().cost == "Every stage is finished."
