"""CUDA and the CPU agree. The code's training is chaotic, so it is compared by quality, and the rest by value."""

import shutil

import numpy as np
import pytest
import torch

import crosscoders
from crosscoders import Workspace
from crosscoders.data.source import TensorSource
from crosscoders.data.statistics import measure_series_stats
from crosscoders.planted import plant, score_recovery
from crosscoders.presence.inference import infer_presence
from crosscoders.priors import Family
from crosscoders.strength.measure import StrengthMeter
from tests.conftest import CPU, pipeline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")


@pytest.mark.parametrize("task", ["loss:facts", "logit:facts"])
def test_ablations_and_derivatives_agree(toy, finished, task, tmp_path):
    out, found = shutil.copytree(finished.folder, tmp_path / "out"), []
    for device in "cpu", "cuda":
        with pipeline(toy, out, f"device={device}").experiment(task) as experiment:
            screened = experiment.screen()
            joint = experiment.ablate(features=range(8), components=["L1.H0"]).effect
            exact, integrated = experiment.ablate_each(screened[:20]), experiment.indirect_effects()
            found.append(np.concatenate([screened["effect"], exact["effect"], integrated.values.ravel(), [joint]]))
    np.testing.assert_allclose(*found, atol=2e-3, rtol=0.05)


@pytest.mark.parametrize("memory", [None, 1e-6])
def test_planted_fits_agree(memory):
    planted, workspace = plant(strengths="hump"), Workspace(CUDA, memory)
    cpu, cuda = (crosscoders.fit(planted.checkpoints, features=64, active=4, workspace=w) for w in (CPU, workspace))
    assert cuda.fvu_masked == pytest.approx(cpu.fvu_masked, abs=0.01)
    assert score_recovery(planted, cuda).mask_f1 >= 0.95

    source = TensorSource(planted.checkpoints)
    series_stats = dict(enumerate(measure_series_stats(source, cpu.code.folds, 10)))
    strength = StrengthMeter(source, cpu.code, workspace).measure_series(series_stats).strength
    torch.testing.assert_close(strength.value, cpu.strength.value, atol=1e-4, rtol=1e-3)
    generator = torch.Generator().manual_seed(0)
    presence = infer_presence(strength, 1 / 8, source.layout, torch.arange(10.0), Family(), generator, CUDA)
    assert (presence.probability - cpu.presence.probability).abs().mean() < 1e-3


def test_whole_runs_agree(toy, finished, tmp_path):
    run = pipeline(toy, tmp_path, "device=cuda").run()
    assert run.fvu == pytest.approx(finished.fvu, abs=0.02)
    assert float(run.mask.mean()) == pytest.approx(float(finished.mask.mean()), abs=0.05)
    assert list(run.losses["loss"]) == pytest.approx(list(finished.losses["loss"]), rel=1e-3)
