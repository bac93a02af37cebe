"""CUDA and the CPU agree. The code's training is chaotic, so it is compared by quality, and the rest by value."""

import pytest
import torch

import crosscoders
from crosscoders import Workspace
from crosscoders.fitting import measure_strengths
from crosscoders.planted import plant, score_recovery
from crosscoders.presence import infer_presence
from crosscoders.source import TensorSource
from crosscoders.survey import survey_source
from tdyn.config import ComponentsConfig
from tdyn.series import Checkpoint
from tdyn.subject import Subject
from tests.conftest import CPU, pipeline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")


def test_writes_losses_and_gradients_agree(toy):
    checkpoint, ids = Checkpoint(150, str(toy / "checkpoint-150")), torch.randint(100, (8, 16))
    cpu, cuda = (Subject(checkpoint, ComponentsConfig(mlp_groups=4), device) for device in (CPU.device, CUDA))
    for method in Subject.read, Subject.losses, Subject.gradients:
        torch.testing.assert_close(method(cuda, ids).cpu(), method(cpu, ids), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("memory", [None, 1e-6])
def test_planted_fits_agree(memory):
    planted, workspace = plant(strengths="hump"), Workspace(CUDA, memory)
    cpu, cuda = (crosscoders.fit(planted.checkpoints, features=64, active=4, workspace=w) for w in (CPU, workspace))
    assert cuda.fvu_masked == pytest.approx(cpu.fvu_masked, abs=0.01)
    assert score_recovery(planted, cuda).mask_f1 >= 0.95

    source = TensorSource(planted.checkpoints)
    surveys = dict(enumerate(survey_source(source, cpu.code.folds, 10)))
    strength = measure_strengths(source, surveys, cpu.code, workspace)
    torch.testing.assert_close(strength.value, cpu.strength.value, atol=1e-4, rtol=1e-3)
    generator = torch.Generator().manual_seed(0)
    presence = infer_presence(strength, 1 / 8, source.layout, torch.arange(10.0), True, generator, CUDA)
    assert (presence.probability - cpu.presence.probability).abs().mean() < 1e-3


def test_whole_runs_agree(toy, finished, tmp_path):
    run = pipeline(toy, tmp_path, "device=cuda").run()
    assert run.fvu == pytest.approx(finished.fvu, abs=0.02)
    assert float(run.mask.mean()) == pytest.approx(float(finished.mask.mean()), abs=0.05)
    assert list(run.losses["loss"]) == pytest.approx(list(finished.losses["loss"]), rel=1e-3)
