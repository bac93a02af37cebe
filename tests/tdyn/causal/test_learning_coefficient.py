import random

import numpy as np
import pytest
import torch
from torch.nn import Dropout, Linear, Sequential

from tdyn import InputError, open_run
from tdyn.causal.learning_coefficient import learning_coefficient
from tdyn.config.schema import LearningCoefficientsConfig
from tdyn.findings import findings
from tests.conftest import pipeline, redone

SAMPLER = LearningCoefficientsConfig(step_size=3e-4, n_beta=300, localization=1, draws=300, burn_in=60, batch=128)


def regression(rank):
    """Least squares whose 20 inputs span this many dimensions has a coefficient of half that for each output."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.linalg.qr(torch.randn(128, 20, generator=generator)).Q * 128**0.5 * (torch.arange(20) < rank)
    model = Sequential(Dropout(0.5), Linear(20, 4, bias=False)).requires_grad_(False)
    targets = model[1](inputs)
    return model, lambda sampled, rows: (sampled(inputs[rows]) - targets[rows]).square().sum(1) / 2


@pytest.mark.parametrize(("rank", "outputs"), [(20, 4), (5, 4), (20, 2)])
def test_the_coefficient_is_half_the_number_of_weights_that_matter(rank, outputs):
    model, losses = regression(rank)
    masks = {"1.weight": (torch.arange(4) < outputs)[:, None].expand(4, 20)}
    before = model[1].weight.clone(), torch.get_rng_state(), random.getstate()
    found = learning_coefficient(model, masks, losses, 128, SAMPLER, seed=0)
    assert found.effect == pytest.approx(rank * outputs / 2, rel=0.12)
    assert (model[1].weight.equal(before[0]), torch.get_rng_state().equal(before[1])) == (True, True)
    assert random.getstate() == before[2]


def test_a_chain_that_diverges_gives_no_figure():
    model, losses = regression(20)
    sampler = SAMPLER.model_copy(update={"step_size": 1.0, "chains": 2})
    assert np.isnan(learning_coefficient(model, {"1.weight": torch.ones(4, 20) > 0}, losses, 128, sampler, 0).effect)


def test_coefficients_are_set_beside_ablations_and_more_steps_only_add(toy, finished, out):
    asked = "learning_coefficients={heads: [L1.H1], domains: [sums], chains: 2, draws: 20, burn_in: 10}"
    assert not finished.has("learning-coefficients")
    pipeline(toy, out, asked, "learning_coefficients.steps=[150]").intervene()
    both = pipeline(toy, out, asked, "learning_coefficients.steps=[0, 150]")
    assert redone(out, both.intervene) == {"learning-coefficients/step-0"}
    run = open_run(out)
    table = run.learning_coefficients.set_index("step")
    with both.experiment("loss:sums") as experiment:
        wanted = experiment.ablate(components="L1.H1").effect
    assert table["effect"][150] == pytest.approx(wanted, abs=1e-5)
    # An untrained model is far from a minimum, so sampling lowers its loss.
    assert table["coefficient"][0] < min(0, table["coefficient"][150])
    assert table["disagreement"].isna()[0]
    assert any(text.startswith("On loss:sums, the learning coefficient of L1.H1 is") for text in findings(run))
    assert not run.earlier


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("{heads: [L0.MLP]}", "which is no head"),
        ("{heads: [L9.H0]}", "no component 'L9.H0'"),
        ("{heads: [L0.H0], steps: [7]}", "no such step"),
        ("{heads: [L0.H0], domains: [verse]}", "needs the domain 'verse'"),
    ],
)
def test_a_faulty_request_is_refused_before_any_work(toy, tmp_path, asked, message):
    with pytest.raises(InputError, match=message):
        pipeline(toy, tmp_path, f"learning_coefficients={asked}").run()
    assert not (tmp_path / "extract").exists()
