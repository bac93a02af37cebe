"""People cite feature numbers, so no command loses or changes a finished result."""

import json
import random
import shutil
from contextlib import suppress

import pandas as pd
import pytest

from tdyn import InputError, open_run, report_run
from tdyn.run_folder.store import MissingResult
from tests.conftest import ROOT, cli, pipeline, redone

TABLES = {
    "intervene": ["effects", "feature_effects", "domain_effects", "coverage"],
    "backtest": ["predictions", "scores", "case_scores"],
    "outcomes": ["outcomes", "outcome_scores"],
}


def results_of(run):
    """Every finished result, as the set of its rows."""
    tables = {name: getattr(run, name) for stage, names in TABLES.items() if run.has(stage) for name in names}
    if run.has("fit"):
        tables["edges"] = run.presence.to_dataframe().assign(strength=run.strength.to_series()).reset_index()
        tables["code"] = pd.DataFrame({"feature": run.codes.indices, "value": run.codes.data})
    for stored in run.stored_forecasts:
        tables[stored.name] = stored.probability.to_series().reset_index()
    if run.has("lineage"):
        # Interventions add to what is known of an event, and a later step may be the first that uses its feature.
        tables["event places"] = run.events[["step", "feature"]]
        if run.has("intervene"):
            ablated = run.events["step"].isin(run.losses["step"])
            tables["events"] = run.events[ablated].drop(columns="used", errors="ignore")
    return {name: set(map(repr, table.itertuples(index=False))) for name, table in tables.items()}


def assert_still_there(results, folder, history):
    run = open_run(folder)
    homes = [results_of(home) for home in (run, *run.earlier)]
    for then in results:
        whole = any(all(rows <= home.get(name, set()) for name, rows in then.items()) for home in homes)
        lost = [name for name, rows in then.items() if not any(rows <= home.get(name, set()) for home in homes)]
        assert whole, (lost, history)


@pytest.mark.parametrize("seed", range(3))
def test_random_commands_settings_and_deletions_lose_no_result(seed, series, tmp_path):
    chance, out = random.Random(seed), tmp_path / "out"
    present, to_come = [0, 30, 60], [90, 120, 150]
    for step in to_come:
        (series / f"checkpoint-{step}").rename(tmp_path / f"checkpoint-{step}")
    commands = ["fit", "lineage", "intervene", "forecast", "backtest", "run", "run", "report", "extract", "encode"]
    settings = ["seed=1", "dictionary.threshold=0.1", "prior.dynamics=refresh", "tasks=[loss:facts]", "tasks=[]"]
    settings += ["lineage.second_seed=true", "forecast.until=60", "backtest.horizons=[2]", "series.count=2"]
    quick = ["dictionary.steps=30", "tasks=[loss]", "lineage.second_seed=false", "series={path: .}"]
    results, history = [], []
    for command in ["run", *chance.choices(commands, k=9)]:
        changed = chance.sample(settings, chance.choice([0, 0, 1]))
        history.append((list(present), command, changed))
        with suppress(InputError):
            work = getattr(pipeline(series, out, *quick, *changed), command)
            work("7 + 5") if command == "encode" else work()
        assert_still_there(results, out, history)
        results.append(results_of(open_run(out)))
        if to_come and chance.random() < 0.4:
            present.append(to_come.pop(0))
            (tmp_path / f"checkpoint-{present[-1]}").rename(series / f"checkpoint-{present[-1]}")
        if present[1:] and chance.random() < 0.3:
            shutil.rmtree(series / f"checkpoint-{present.pop(chance.choice([0, 0, 0, -1]))}")
    assert open_run(out).earlier or len(open_run(out).about["steps"]) > 3


def test_what_is_replaced_is_kept_whole_with_its_report_and_that_is_said(toy, finished, out, caplog):
    run = pipeline(toy, out, "seed=1").fit()
    (earlier,) = run.earlier
    assert "`run.earlier[-1]`" in caplog.text
    assert results_of(earlier) == results_of(finished)
    assert (earlier.folder / "report.html").read_bytes() == (finished.folder / "report.html").read_bytes()
    assert not run.code.same_as(finished.code)


def test_an_open_run_keeps_to_its_own_fit(toy, finished, out):
    run = open_run(out)
    pipeline(toy, out, "seed=1").lineage()
    assert results_of(run) == results_of(finished)


def test_a_stage_that_only_adds_hides_nothing(toy, finished, out):
    run = pipeline(toy, out, "forecast.until=90", "dictionary.threshold=0.2").forecast()
    assert results_of(finished).items() <= results_of(run).items()
    assert (run.earlier, (out / "report.html").exists()) == ([], True)


def test_the_report_never_refits_and_needs_only_the_folder(series, out, caplog):
    assert redone(out, pipeline(series, out, "seed=1").report) == set()
    assert "stored results, which had another series, probe, exposure, seed" in caplog.text
    shutil.rmtree(series)
    before = (out / "report.html").read_bytes()
    (out / "report.html").unlink()
    assert str(out / "report.html") in cli("report", out).stdout
    assert (out / "report.html").read_bytes() == before
    assert not open_run(out).earlier


def test_a_query_under_another_config_is_refused(toy, out):
    analysis = pipeline(toy, out, "dictionary.active=5")
    with pytest.raises(InputError, match="its dictionary differs"), analysis.experiment("loss"):
        pass
    assert not open_run(out).earlier


def test_another_version_of_tdyn_redoes_nothing(toy, out):
    for path in out.rglob("record.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"tdyn": "0.0.1"}))
    assert redone(out, pipeline(toy, out).run) == set()


def test_a_reader_with_other_rules_shows_the_stored_judgements(finished, out, monkeypatch):
    def other_rule(*_):
        raise AssertionError("it was judged again")

    for rule in "run.add_verdicts", "run.refine_events", "forecasts.score_predictions":
        monkeypatch.setattr(f"tdyn.results.{rule}", other_rule)
    assert results_of(report_run(out)) == results_of(finished)


def test_the_order_of_the_stages_changes_no_result(toy, finished, tmp_path):
    analysis = pipeline(toy, tmp_path)
    analysis.lineage()
    assert analysis.intervene().events.equals(finished.events)


def test_a_killed_backtest_leaves_the_scores_as_they_were(toy, finished, out, monkeypatch):
    import tdyn.stages.backtest

    whole, begun = tdyn.stages.backtest._backtest_cutoff, []

    def killed_at_the_second(*arguments):
        begun.append(arguments)
        if begun[1:]:
            raise KeyboardInterrupt
        return whole(*arguments)

    monkeypatch.setattr(tdyn.stages.backtest, "_backtest_cutoff", killed_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        pipeline(toy, out).backtest()
    assert results_of(open_run(out)) == results_of(finished)
    monkeypatch.undo()
    assert pipeline(toy, out).run().scores.equals(finished.scores)


@pytest.mark.parametrize(("tasks", "shown"), [("[loss:sums]", {"loss:sums"}), ("[]", set())])
def test_the_effects_of_old_tasks_are_not_shown_as_current(tasks, shown, toy, finished, out):
    run = pipeline(toy, out, f"tasks={tasks}").run()
    with suppress(MissingResult):
        assert set(run.effects["task"]) == shown
    assert run.has("intervene") == bool(shown)
    assert run.earlier[-1].effects.equals(finished.effects)


def test_a_folder_of_format_2_is_kept_whole_when_it_is_replaced(toy, tmp_path):
    out = shutil.copytree(ROOT / "tests" / "data" / "format-2", tmp_path / "out")
    before = results_of(open_run(out))
    assert {"edges", "events", "effects", "scores"} <= set(before)
    assert results_of(pipeline(toy, out).fit().earlier[0]) == before
