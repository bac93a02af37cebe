import pytest
import torch

import crosscoders
from crosscoders import InputError, Workspace
from crosscoders.data.folds import HELD_OUT, is_training
from crosscoders.planted import plant, score_recovery
from tests.conftest import CPU

SIZES = {"features": 16, "active": 2, "steps": 200, "rank": 32}


def small():
    return plant(features=16, active=2, layers=2, heads=1, width=8, steps=3, tokens=6000, strengths="hump")


@pytest.mark.parametrize("strengths", ["gap", "hump"])
def test_features_and_mask_are_recovered(strengths):
    planted = plant(strengths=strengths)
    assert planted.mask.shape == (10, 16, 64)
    recovery = score_recovery(planted, crosscoders.fit(planted.checkpoints, features=64, active=4, workspace=CPU))
    assert recovery.features >= 0.95
    assert recovery.mask_f1 >= 0.95


@pytest.mark.parametrize("seed", range(3))
def test_no_feature_is_lost_from_data_of_low_rank(seed):
    writes = torch.eye(32)[torch.randint(15, (8192,), generator=torch.Generator().manual_seed(seed))]
    assert crosscoders.fit([{"L0.MLP": writes}], features=24, active=1, steps=400, seed=seed, workspace=CPU).fvu < 0.01


def test_planted_hump_has_no_gap_at_the_threshold():
    octaves = (plant(strengths="hump", tokens=4096).strength * 8).log2()
    counts = torch.histc(octaves, bins=8, min=-4, max=4)
    peak = int(counts.argmax())
    assert (counts[: peak + 1].diff() > 0).all()
    assert (counts[peak:].diff() < 0).all()


def test_fvu_equals_a_direct_reconstruction():
    planted = small()
    fit = crosscoders.fit(planted.checkpoints, workspace=CPU, **SIZES)
    writes = torch.stack([torch.cat([each[name] for name in fit.layout.names], 1) for each in planted.checkpoints])
    training, held_out = is_training(fit.code.folds), fit.code.folds == HELD_OUT
    scaled = (writes - fit.mean[:, None]) / fit.layout.spread(fit.scale)[:, None]
    torch.testing.assert_close(scaled[:, training].mean(1), torch.zeros_like(fit.mean), atol=1e-4, rtol=0)
    assert scaled[:, training].square().mean().item() == pytest.approx(1, abs=1e-4)
    code = torch.from_numpy(fit.code.values.toarray()) - fit.code_mean
    # The held-out sums wait for the mask in bfloat16.
    for decoders, reported, rounding in (fit.decoders, fit.fvu, 1e-4), (fit.masked_decoders, fit.fvu_masked, 2**-8):
        error = scaled - code @ decoders / fit.layout.spread(fit.scale)[:, None]
        direct = error[:, held_out].square().sum() / scaled[:, held_out].square().sum()
        assert reported == pytest.approx(direct.item(), rel=rounding)
    assert not fit.masked_decoders[~fit.layout.spread(fit.mask.mT)].any()


def test_held_out_tokens_do_not_shape_the_fit():
    planted = small()
    before = crosscoders.fit(planted.checkpoints, workspace=CPU, **SIZES)
    held_out = (before.code.folds == HELD_OUT).nonzero()[:, 0]
    for checkpoint in planted.checkpoints:
        for writes in checkpoint.values():
            writes[held_out] = writes[held_out[torch.randperm(len(held_out))]]
    after = crosscoders.fit(planted.checkpoints, workspace=CPU, **SIZES)
    assert after.fvu > 2 * before.fvu
    assert torch.equal(after.presence.probability, before.presence.probability)


def test_rescaling_a_checkpoint_changes_nothing():
    planted = small()
    before = crosscoders.fit(planted.checkpoints, workspace=CPU, **SIZES)
    planted.checkpoints[1] = {name: 1024 * writes for name, writes in planted.checkpoints[1].items()}
    after = crosscoders.fit(planted.checkpoints, workspace=CPU, **SIZES)
    torch.testing.assert_close(after.presence.probability, before.presence.probability)
    torch.testing.assert_close(after.decoders[1], 1024 * before.decoders[1])


def test_a_small_memory_budget_gives_the_same_fit(tmp_path):
    planted, tight = small(), Workspace(torch.device("cpu"), memory=1e-6, scratch=tmp_path)
    roomy, spilled = (crosscoders.fit(planted.checkpoints, workspace=each, **SIZES) for each in (CPU, tight))
    assert torch.equal(roomy.presence.probability, spilled.presence.probability)
    assert torch.equal(roomy.masked_decoders, spilled.masked_decoders)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("constant", [0.0, 0.1])
def test_a_constant_component_holds_nothing(constant):
    planted = small()
    planted.checkpoints[0]["L1.H0"][:] = constant
    fit = crosscoders.fit(planted.checkpoints, workspace=CPU, **SIZES)
    assert not fit.presence.probability[0, fit.layout.names.index("L1.H0")].any()
    assert fit.masked_decoders.isfinite().all()
    assert 0 < fit.fvu < 0.3


def test_massive_writes_keep_their_tokens_and_neither_flatter_fvu_nor_inflate_the_scale():
    planted = small()
    clean = crosscoders.fit(planted.checkpoints, workspace=CPU, **SIZES)
    planted.checkpoints[1]["L0.MLP"][::20, 0] = 3e4
    fit = crosscoders.fit(planted.checkpoints, workspace=CPU, **SIZES)
    assert fit.code.folds.equal(clean.code.folds)
    assert fit.limited_tokens.tolist() == [0, 300, 0]
    assert fit.limited[1, fit.layout.names.index("L0.MLP")] == fit.limited.sum() == 300
    torch.testing.assert_close(fit.scale, clean.scale, rtol=0.1, atol=0)
    assert fit.fvu == pytest.approx(clean.fvu, abs=0.04)
    assert (fit.error / fit.variance >= 0.8 * clean.error / clean.variance)[1].all()


def test_one_checkpoint_can_be_fitted():
    fit = crosscoders.fit(small().checkpoints[:1], workspace=CPU, **SIZES)
    assert 0.1 < fit.mask.float().mean() < 0.9


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda c: c[1]["L0.H0"].fill_(float("nan")), {}, "checkpoint 1 hold NaN"),
        (lambda c: c[2].pop("L0.H0"), {}, "checkpoint 2 has shapes"),
        (lambda c: [each.update(head=each["L0.H0"]) for each in c], {}, "'head' is not a component name"),
        (lambda c: [w.zero_() for each in c for w in each.values()], {}, "nothing to fit"),
        (len, {"features": 4096}, "need at least 65,536 tokens"),
        (len, {"active": 16}, "must be less than features"),
        (len, {"documents": torch.zeros(6000)}, "1 document"),
        (len, {"exposure": [0, 2, 1]}, "exposure must give 3 values"),
    ],
)
def test_bad_tensors_are_refused(damage, options, message):
    checkpoints = small().checkpoints
    damage(checkpoints)
    with pytest.raises(InputError, match=message):
        crosscoders.fit(checkpoints, workspace=CPU, **SIZES | options)
