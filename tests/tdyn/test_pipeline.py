import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from crosscoders.planted import plant
from tdyn import Config, InputError, Pipeline, open_run
from tdyn.run_folder.store import MissingResult
from tests.callers_settings import everything_changed
from tests.conftest import SMALL, cli, pipeline, redone

STEPS = [0, 30, 60, 90, 120, 150]


def test_a_moved_run_opens_with_every_result(out):
    run = open_run(out)
    assert run.presence.dims == run.strength.dims == run.forecast.dims == ("step", "component", "feature")
    assert run.presence.shape == (6, 6, 64)
    assert list(run.presence["step"]) == STEPS
    assert list(run.forecast["step"]) == [180]
    assert run.codes.shape == (len(run.tokens), 64)
    assert {"sequence", "position", "token", "domain"} <= set(run.tokens)
    assert run.tokens["position"].min() == 1
    assert {"task", "step", "component", "feature", "effect", "low", "high", "method", "verdict"} <= set(run.effects)
    assert len(run.effects) == 4 * run.mask.sum()
    assert set(run.scores["model"]) >= {"default", "copy_last", "markov", "last_strength", "prior", "shuffled_plan"}
    summary = json.loads((out / "summary.json").read_text())
    assert 0 < summary["fvu"] < summary["fvu_masked"] < 0.6
    assert summary["active"] == pytest.approx(6, rel=0.1)
    assert set(summary["seconds"]) == {"extract", "fit", "lineage", "intervene", "forecast", "backtest"}


def test_codes_and_directions_rebuild_what_the_model_writes(toy, finished):
    model, inputs = AutoModelForCausalLM.from_pretrained(toy / "checkpoint-90").requires_grad_(False), []
    output = model.gpt_neox.layers[1].attention.dense
    output.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    model(torch.tensor(finished.code.table["token_id"].to_numpy()).view(-1, 16))
    tokens, held_out = finished.tokens, finished.tokens["held_out"].to_numpy()
    write = (inputs[0][..., 16:] @ output.weight[:, 16:].T).numpy()[tokens["sequence"], tokens["position"]]
    codes = finished.codes.toarray()
    write, codes = write - write[~held_out].mean(0), codes - codes[~held_out].mean(0)
    error = write - codes @ finished.directions(90, "L1.H1")
    sums = finished.held_out.sel(step=90, component="L1.H1")
    fvu = np.square(error[held_out]).sum() / np.square(write[held_out]).sum()
    assert fvu == pytest.approx(float(sums["masked_error"] / sums["variance"]), rel=0.01)


def test_contexts_are_the_strongest_tokens_in_their_text(toy, finished):
    feature = int(finished.codes.sum(axis=0).argmax())
    contexts = finished.contexts(feature, count=5, window=99)
    np.testing.assert_array_equal(contexts["activation"], np.sort(finished.codes[:, [feature]].data)[:-6:-1])
    texts = {json.loads(line)["text"] for line in (toy / "probe.jsonl").read_text().splitlines()}
    assert {row.before + row.token + row.after for row in contexts.itertuples()} <= texts


def test_only_what_depends_on_a_change_is_redone(series, out):
    assert redone(out, pipeline(series, out).run) == set()
    ablations = {f"{result}/step-{step}" for step in STEPS for result in ("intervene", "links", "mechanism-effects")}
    fit = {"fit", "labels/features", *(f"labels/step-{step}" for step in STEPS)}
    assert redone(out, pipeline(series, out, "intervene.edges=1").run) == ablations
    assert redone(out, pipeline(series, out, "dictionary.threshold=0.1").fit) == fit
    assert redone(out, pipeline(series, out, "dictionary.active=5").fit) == {"code", *fit}
    shutil.copy(series / "checkpoint-30" / "model.safetensors", series / "checkpoint-60")
    assert redone(out, pipeline(series, out).fit) == {"extract/step-60", "code", *fit}
    strength = open_run(out).strength
    np.testing.assert_array_equal(strength.sel(step=30), strength.sel(step=60))


def test_results_of_another_fit_are_not_shown_beside_the_new_one(toy, out):
    run = pipeline(toy, out, "seed=1").fit()
    for name in "events", "effects", "forecast", "scores":
        with pytest.raises(MissingResult, match=r"made from other inputs.*`run\.earlier`"):
            getattr(run, name)
    assert "scores" not in json.loads((out / "summary.json").read_text())


def test_a_fit_made_again_from_the_same_inputs_invalidates_what_used_its_features(toy, finished, out):
    shutil.rmtree(out / "code")
    run = pipeline(toy, out, "budget.memory=0.003").fit()
    assert [run.has(stage) for stage in ("lineage", "intervene", "backtest")] == [False] * 3
    assert not run.forecast.attrs["shares_fit"]
    assert finished.forecast.attrs["shares_fit"]


def test_the_report_follows_the_results(toy, out):
    run = pipeline(toy, out, "dictionary.features=48").fit()
    assert "48 features explain" in (run.folder / "report.html").read_text(encoding="utf-8")
    pipeline(toy, out, "seed=1").extract()
    assert "48 features explain" in (out / "report.html").read_text(encoding="utf-8")


def test_a_longer_plan_redoes_only_the_forecast(series, out):
    with (series / "exposure.csv").open("a") as table:
        table.write("180,99999,0.0015,0,0,0,1\n")
    assert [name.split("-")[:2] for name in redone(out, pipeline(series, out).run)] == [["forecast/cutoff", "150"]]


def test_a_checkpoint_slipped_in_before_the_cutoff_makes_another_forecast(series, tmp_path):
    (series / "checkpoint-60").rename(series / "aside")
    pipeline(series, tmp_path / "out", "forecast.until=90").forecast()
    (series / "aside").rename(series / "checkpoint-60")
    assert len(pipeline(series, tmp_path / "out", "forecast.until=90").forecast().stored_forecasts) == 2


@pytest.mark.parametrize(
    ("allocation", "hierarchy", "dynamics"),
    [("one-parameter", False, "refresh"), ("stick-breaking", True, "dependent"), ("finite", True, "sticky")],
)
def test_each_part_of_the_prior_can_be_chosen(allocation, hierarchy, dynamics, toy, finished, out):
    run = pipeline(toy, out, f"prior={{allocation: {allocation}, hierarchy: {hierarchy}, dynamics: {dynamics}}}").fit()
    prior = json.loads((out / "summary.json").read_text())["prior"]
    assert (prior["allocation"], bool(prior["concentration"]), prior["dynamics"]) == (allocation, hierarchy, dynamics)
    assert 0.5 < prior["persistence"] < 1
    assert 0 < prior["occupied"] <= 64 < prior["occupied"] + prior["dropped"]
    assert run.events.columns.size
    assert run.code.same_as(finished.code)
    assert not run.presence.equals(finished.presence)
    assert (run.mask == finished.mask).mean() > 0.95
    assert f"prior_{dynamics}" in set(finished.scores["model"])


def test_a_config_can_be_built_in_python(toy, tmp_path):
    config = Config(series=[toy / "checkpoint-150"], probe=toy / "probe.jsonl", dictionary={"steps": 50}, tasks=[])
    assert Pipeline(config, tmp_path, progress=False).fit().presence.shape == (1, 6, 64)


def test_an_interrupted_stage_resumes_to_the_same_result(toy, finished, tmp_path, monkeypatch):
    import tdyn.stages.intervene

    whole = tdyn.stages.intervene.checkpoint_decoders

    def interrupted(source, fit, index, reserved):
        if index == 1:
            raise KeyboardInterrupt
        return whole(source, fit, index, reserved)

    with monkeypatch.context() as patch:
        patch.setattr(tdyn.stages.intervene, "checkpoint_decoders", interrupted)
        with pytest.raises(KeyboardInterrupt):
            pipeline(toy, tmp_path).intervene()
    assert not open_run(tmp_path).has("intervene")
    shutil.rmtree(tmp_path / "cache")
    left = {f"{result}/step-{step}" for result in ("intervene", "links") for step in (0, 30)}
    assert redone(tmp_path, pipeline(toy, tmp_path).intervene) == left
    assert open_run(tmp_path).effects.equals(finished.effects)


def test_a_folder_of_someone_elses_is_left_alone(toy, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"already holds report\.html"):
        pipeline(toy, tmp_path).run()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_two_runs_cannot_write_one_folder(toy, out):
    with FileLock(out / "run.lock"), pytest.raises(InputError, match="another tdyn is writing"):
        pipeline(toy, out).fit()


def test_a_listed_pair_with_channel_groups_and_streams(toy, tmp_path):
    listed = "series=[checkpoint-30, checkpoint-150]"
    run = pipeline(toy, tmp_path, listed, "exposure=", "components={layers: [1], mlp_groups: 2, residual: true}").run()
    assert list(run.presence["step"]) == [30, 150]
    assert list(run.presence["component"]) == ["L1.H0", "L1.H1", "L1.MLP0", "L1.MLP1", "L1.RESID"]
    assert run.directions(150, "L1.MLP1").shape == (64, 32)
    assert not run.has("backtest")


def test_activations_made_elsewhere_run_from_the_command_line(tmp_path):
    planted = plant(features=16, active=2, layers=2, heads=1, width=8, steps=4, tokens=8192)
    mask = torch.ones(256, 32, dtype=torch.bool)
    mask[:, -2:] = False
    for index, checkpoint in enumerate(planted.checkpoints):
        tensors = {
            name: each.view(256, 32, -1).masked_fill(~mask[..., None], torch.nan) for name, each in checkpoint.items()
        }
        save_file(tensors | {"mask": mask}, tmp_path / f"step-{5 * index}.safetensors")
    (tmp_path / "c.yaml").write_text("activations: .\ndictionary: {features: 24, active: 2, steps: 400}")
    result = cli("run", tmp_path / "c.yaml", "--out", tmp_path / "out", "--set", "wandb.mode=disabled")
    assert str(tmp_path / "out" / "report.html") in result.stdout
    run = open_run(tmp_path / "out")
    assert set(run.tokens["position"]) == set(range(1, 30))
    assert run.fvu < 0.2
    assert run.directions(15, "L0.H0").shape == (24, 8)
    refused = cli("intervene", tmp_path / "c.yaml", "--out", tmp_path / "out")
    assert (refused.exit_code, "interventions need the models" in refused.stderr) == (1, True)


def test_toy_trains_on_the_mix_that_it_records(tmp_path):
    (tmp_path / "toy.yaml").write_text("steps: 5\nsave_every: 2\nmix: {0: {sums: 1}, 3: {sums: 1, copy: 3}}")
    assert cli("toy", tmp_path / "toy.yaml", "--out", tmp_path / "s").exit_code == 0
    assert sorted(path.name for path in tmp_path.glob("s/checkpoint-*")) == [f"checkpoint-{n}" for n in (0, 2, 4, 5)]
    assert [line.split(",")[-1] for line in (tmp_path / "s/exposure.csv").read_text().split()] == [
        *("copy", "0.0", "0.0", "0.0", "0.75", "0.75")
    ]
    assert "is not empty" in cli("toy", tmp_path / "toy.yaml", "--out", tmp_path / "s", "--set", "seed=1").stderr


def test_help_does_not_import_torch():
    code = "import sys, tdyn.cli; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_a_stage_runs_from_the_command_line(toy, out):
    overrides = [part for each in SMALL for part in ("--set", each)]
    result = cli("forecast", toy / "tdyn.yaml", "--out", out, *overrides, "--set", "forecast.until=60")
    assert "From step 60 to 90" in result.stdout


def test_the_callers_settings_change_no_result(toy, finished, tmp_path):
    def queries(analysis):
        with analysis.experiment("loss:sums") as experiment:
            effects = experiment.screen()["effect"].tolist(), experiment.ablate(components=["L0.MLP"]).effect
        return (
            effects,
            analysis.encode("7 + 5 = 2 ;").codes.data.tolist(),
            analysis.promoted_tokens(90)["score"].tolist(),
        )

    with everything_changed("cpu"):
        run, answers = pipeline(toy, tmp_path).run(), queries(pipeline(toy, tmp_path))
    for name in "presence", "events", "effects", "forecast", "predictions":
        assert getattr(run, name).equals(getattr(finished, name)), name
    assert answers == queries(pipeline(toy, tmp_path))


def test_a_query_writes_no_result(toy, out):
    def results():
        files = (path for path in out.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {path: path.stat().st_mtime_ns for path in files}

    before, analysis = results(), pipeline(toy, out)
    analysis.encode("7 + 5")
    analysis.promoted_tokens(90)
    analysis.indirect_effects("loss:sums", steps=[90], method="gradient")
    assert results() == before


def test_a_notice_reaches_standard_error_with_no_logging_set_up():
    code = "from tdyn.progress import note_left_out; note_left_out(['a.png'], 'the probe', 'are pictures')"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said == "In the probe, 1 are left out that are pictures: a.png\n"
