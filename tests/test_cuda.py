"""CUDA and the CPU agree.

The code's training is chaotic, so whole fits are compared by quality. Given one code, all else is compared by value.
"""

import inspect
import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import crosscoders
from crosscoders import Settings, Workspace
from crosscoders.data.folds import assign_folds
from crosscoders.data.source import TensorSource
from crosscoders.data.statistics import measure_series_stats
from crosscoders.planted import plant, score_recovery
from crosscoders.priors import DYNAMICS, Family, MaskModel, Setting, learn_prior
from crosscoders.sparse import CsrPattern
from tdyn import Pipeline
from tdyn.config.schema import ComponentsConfig
from tdyn.look_ahead.held_weights import HeldWeights
from tdyn.look_ahead.optimizer_state import AdamState
from tdyn.look_ahead.training import SavedOptimizer, train_ahead
from tdyn.model.hooked import HookedCheckpoint
from tdyn.model.precision import choose_precision
from tdyn.run_folder.manifest import Manifest
from tests.callers_settings import everything_changed
from tests.conftest import CPU, pipeline
from tests.crosscoders.test_fitting import SIZES, small

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")
DEVICES = "cpu", "cuda"


def test_every_stage_and_query_has_a_test_here():
    methods = [name for name, _ in inspect.getmembers(Pipeline, inspect.isfunction) if not name.startswith("_")]
    assert "fit" in methods
    assert [name for name in methods if not hasattr(TestPipeline, f"test_{name}")] == []


@needs_gpu
def test_a_look_ahead_with_held_weights_and_a_saved_optimiser_agrees(toy):
    ids, trained = torch.randint(2, 40, (4, 2, 16), generator=torch.Generator().manual_seed(0)), []
    for device in DEVICES:
        model = AutoModelForCausalLM.from_pretrained(toy / "checkpoint-90").eval().requires_grad_(False)
        states = {
            name: AdamState(1e-3 * weights, torch.full_like(weights, 1e-4), (0.9, 0.99), 1e-8, 0.1)
            for name, weights in model.named_parameters()
        }
        held = HeldWeights(HookedCheckpoint(model.to(device), ComponentsConfig()), ["L0.H0"], ["L1.MLP"])
        train_ahead(model, ids, 1e-3, held, SavedOptimizer(states, 1e-3, 2.0))
        trained.append([weights.cpu() for weights in model.parameters()])
    torch.testing.assert_close(*trained, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def on_cuda(toy, finished, tmp_path_factory):
    """A folder that holds the CPU's code and nothing else."""
    out = tmp_path_factory.mktemp("cuda")
    shutil.copytree(finished.folder / "code", out / "code")
    Manifest().write(out)
    return pipeline(toy, out, "device=cuda", "backtest.start=120")


@pytest.fixture
def on_each(toy, finished, tmp_path):
    """A pipeline for each device, on the CPU's finished run."""
    out = shutil.copytree(finished.folder, tmp_path / "out")
    return [pipeline(toy, out, f"device={device}") for device in DEVICES]


@needs_gpu
class TestPipeline:
    def test_check(self, on_cuda):
        assert on_cuda.check().about.endswith("on cuda.")

    def test_extract(self, on_cuda):
        assert on_cuda.extract().has("extract")

    def test_fit(self, on_cuda, finished):
        run = on_cuda.fit()
        assert run.code.same_as(finished.code)
        np.testing.assert_allclose(run.strength, finished.strength, atol=2e-3, rtol=1e-2)
        np.testing.assert_allclose(run.roles, finished.roles, atol=0.01)
        assert (run.labels["view"] == finished.labels["view"]).mean() > 0.9
        assert float(abs(run.presence - finished.presence).mean()) < 0.005

    def test_lineage(self, on_cuda, finished):
        run = on_cuda.lineage()
        np.testing.assert_allclose(run.readable, finished.readable, atol=0.02)
        ours, theirs = (set(each.events[["step", "feature"]].itertuples(False)) for each in (run, finished))
        assert len(ours & theirs) > 0.95 * len(ours | theirs)

    def test_intervene(self, on_cuda, finished):
        run = on_cuda.intervene()
        np.testing.assert_allclose(run.losses["loss"], finished.losses["loss"], rtol=1e-3)
        both = run.coverage.merge(finished.coverage, on=["task", "step", "component"])
        links = run.links.merge(finished.links, on=["task", "step", "source", "target", "via"]).dropna()
        assert len(links) > 0.8 * finished.links["effect"].count()
        np.testing.assert_allclose(links["effect_x"], links["effect_y"], atol=1e-3, rtol=1e-2)
        assert len(both) > 0.8 * len(finished.coverage)
        np.testing.assert_allclose(both["whole_x"], both["whole_y"], atol=1e-3, rtol=1e-2)

    def test_forecast(self, on_cuda, finished):
        on_cuda.fit()
        assert float(abs(on_cuda.forecast().forecast - finished.forecast).mean()) < 0.01

    def test_backtest(self, on_cuda, finished):
        ours, theirs = (
            run.scores.query("model == 'default' and horizon == 1")["brier"].item()
            for run in (on_cuda.backtest(), finished)
        )
        assert ours == pytest.approx(theirs, abs=0.02)

    def test_report(self, on_cuda):
        assert "64 features explain" in (on_cuda.report().folder / "report.html").read_text(encoding="utf-8")

    def test_run(self, toy, finished, tmp_path):
        with everything_changed("cuda"):
            run = pipeline(toy, tmp_path, "device=cuda", "tasks=[loss:sums]", "prior.dynamics=sticky").run()
        assert run.fvu == pytest.approx(finished.fvu, abs=0.02)
        assert float(run.mask.mean()) == pytest.approx(float(finished.mask.mean()), abs=0.05)
        np.testing.assert_allclose(run.losses["loss"], finished.losses.query("task == 'loss:sums'")["loss"], rtol=1e-3)

    def test_encode(self, on_each):
        cpu, cuda = (each.encode(["7 + 5 = 2 ;", "the cats near the dog run ."]).codes.toarray() for each in on_each)
        assert np.square(cuda - cpu).sum() < 0.05 * np.square(cpu).sum()

    def test_track(self, on_each, toy, finished, tmp_path):
        tracked = on_each[1].track([toy / "checkpoint-60", toy / "checkpoint-150"], tmp_path / "tracked")
        np.testing.assert_allclose(tracked.strength, finished.strength.sel(step=[60, 150]), atol=2e-3, rtol=1e-2)

    def test_promoted_tokens(self, on_each):
        np.testing.assert_allclose(*(each.promoted_tokens(90)["score"] for each in on_each), atol=1e-3)

    @pytest.mark.parametrize("task", ["loss:facts", "logit:facts", "pairs", "function"])
    def test_experiment(self, on_each, task, tmp_path):
        sums = [
            {"clean": f"{a} + {b} =", "answer": f" {(a + b) % 10}", "wrong_answer": " ;"}
            for a in range(10)
            for b in range(10)
        ]
        (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, sums)))
        task = {"pairs": tmp_path / "pairs.jsonl", "function": lambda logits, ids: logits.std((1, 2))}.get(task, task)
        effects = []
        for each in on_each:
            with each.experiment(task) as experiment:
                screened = experiment.screen()
                joint = experiment.ablate(features=range(8), components=["L1.H0"]).effect
                effects.append(np.r_[screened["effect"], experiment.ablate_each(screened[:10])["effect"], joint])
        np.testing.assert_allclose(*effects, atol=5e-3, rtol=0.05)

    def test_circuits_and_readings(self, on_each):
        figures = []
        for each in on_each:
            with each.experiment("loss:sums") as experiment:
                changes = experiment.downstream(components="L0.MLP").nlargest(3, "size")["change"]
                logits = experiment.logits(components="L0.H0")[0, -1, :5]
                figures.append(np.r_[experiment.circuit().curve["faithfulness"][-4:], changes, logits])
        np.testing.assert_allclose(*figures, atol=0.05)

    def test_steer(self, on_each):
        logits = []
        for each in on_each:
            with each.steer(scale=dict.fromkeys(range(16), 0)) as model:
                ids = torch.arange(5, 10, device=model.device)[None]
                generated = model.generate(ids, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
                logits.append(torch.stack(generated.logits).cpu())
        torch.testing.assert_close(*logits, atol=0.05, rtol=0)

    def test_export_sae(self, on_each, tmp_path):
        cpu, cuda = (each.export_sae("L0.MLP", tmp_path / each.config.device)["fvu"] for each in on_each)
        assert cuda == pytest.approx(cpu, abs=0.01)

    def test_export_delphi(self, on_each, tmp_path):
        on_each[1].export_delphi(tmp_path / "delphi")
        assert (tmp_path / "delphi" / "latents" / "tdyn" / "0_63.safetensors").is_file()

    def test_learning_coefficients(self, toy, out):
        pytest.importorskip("devinterp")
        asked = "learning_coefficients={heads: [L1.H1], steps: [150], chains: 2, draws: 5, burn_in: 5}"
        # Each device draws its own noise, so the values cannot be compared.
        assert pipeline(toy, out, asked, "device=cuda").intervene().learning_coefficients["coefficient"].notna().all()

    def test_indirect_effects(self, on_each):
        np.testing.assert_allclose(
            *(each.indirect_effects("loss:facts", [150]) for each in on_each), atol=2e-3, rtol=0.05
        )


@needs_gpu
def test_a_faster_type_is_used_only_where_it_agrees(toy):
    model = AutoModelForCausalLM.from_pretrained(toy / "checkpoint-0").requires_grad_(False).to(CUDA)
    ids = torch.randint(50, (4096, 16), generator=torch.Generator().manual_seed(0))

    def chosen():
        return choose_precision(HookedCheckpoint(model, ComponentsConfig()), ids, ids >= 0, Workspace(CUDA))

    assert chosen() != "fp32" or Workspace(CUDA).fast_type == torch.float32
    # One head's keys share a large offset, as in Pythia. It cancels in the softmax, but only in fp32.
    model.gpt_neox.layers[1].attention.query_key_value.bias[26:32] = 10_000
    assert chosen() == "fp32"


@needs_gpu
class TestCrosscoders:
    @pytest.mark.parametrize("memory", [None, 1e-6])
    def test_planted_features_are_recovered_as_on_the_cpu(self, memory):
        planted = plant(strengths="hump")
        cpu, cuda = (
            crosscoders.fit(planted.checkpoints, features=64, active=4, steps=600, workspace=workspace)
            for workspace in (CPU, Workspace(CUDA, memory))
        )
        assert cuda.fvu_masked == pytest.approx(cpu.fvu_masked, abs=0.01)
        assert score_recovery(planted, cuda).mask_f1 >= 0.95

    def test_every_place_is_in_its_own_row_whatever_the_number_of_features(self):
        rows = torch.arange(4096).repeat_interleave(2)
        for width in *range(1, 200), 1700, 11_000, 2**17 - 1:
            columns = torch.tensor([0, width - 1]).repeat(4096)
            pattern = CsrPattern.at((rows * width + columns).to(CUDA), torch.Size([4096, width]))
            assert (pattern.rows.cpu().equal(rows), pattern.columns.cpu().equal(columns)) == (True, True), width

    def test_98_features_are_fitted(self):
        fit = crosscoders.fit(small().checkpoints, workspace=Workspace(CUDA), **SIZES | {"features": 98})
        assert 0 < fit.fvu < 0.3

    @pytest.mark.parametrize("device", DEVICES)
    def test_every_tensor_may_be_given_on_the_gpu_under_any_settings(self, device):
        workspace = Workspace(torch.device(device))
        checkpoints = [{name: each.to(CUDA) for name, each in step.items()} for step in small().checkpoints]
        places, exposure = torch.arange(6000, device=CUDA), torch.tensor([0.0, 1, 3], device=CUDA)
        documents, tokens = places // 50, places % 7

        def analyse():
            fit = crosscoders.fit(checkpoints, documents=documents, exposure=exposure, workspace=workspace, **SIZES)
            assert 0 < fit.fvu < 0.3
            lineage = crosscoders.trace(checkpoints, fit, tokens=tokens, workspace=workspace)
            return fit.masked_decoders, lineage.traces.readable

        with everything_changed("cuda"):
            changed = analyse()
        torch.testing.assert_close(changed, analyse(), atol=0, rtol=0)

    def test_a_source_and_its_folds_may_be_on_the_gpu(self):
        source = TensorSource([{name: each.to(CUDA) for name, each in step.items()} for step in small().checkpoints])
        folds, workspace = assign_folds(torch.arange(6000) // 50).to(CUDA), Workspace(CUDA)
        series_stats = measure_series_stats(source, folds, 3)
        fit = crosscoders.fit_source(
            source,
            series_stats,
            folds,
            torch.arange(3.0, device=CUDA),
            Settings.suited_to(6000, source.layout.width, **SIZES),
            prior=Family(dynamics="sticky"),
            feature_exposure=lambda code: torch.zeros(2, 16, device=CUDA),
            workspace=workspace,
        )
        lineage = crosscoders.trace_source(source, series_stats, fit.code, 0.25, folds, workspace)
        assert 0 < fit.fvu < 0.3
        assert "innate" in {event.kind for event in lineage.events()}

    @pytest.mark.parametrize("dynamics", DYNAMICS)
    def test_inference_under_each_prior_agrees(self, dynamics):
        generator, layout = torch.Generator().manual_seed(0), TensorSource(small().checkpoints).layout
        evidence, exposure = 3 * torch.randn(4, 4, 12, generator=generator), torch.randn(3, 12, generator=generator)
        prior, answers = Family(dynamics=dynamics).guess(layout, 12), []
        for device in DEVICES:
            given, setting = evidence.to(device), Setting(layout, [1, 2, 1], exposure.to(device))
            model = MaskModel(prior, setting)
            paths = model.sample(given, 20, torch.Generator().manual_seed(0))
            found = (
                model.filter(given).probability,
                model.smooth(given, exact=False).probability,
                model.predict(given, 1),
            )
            answers.append(
                [learn_prior(prior, setting, given)[1], float(paths.float().mean()), *(each.cpu() for each in found)]
            )
        torch.testing.assert_close(*answers, atol=0.02, rtol=0)
