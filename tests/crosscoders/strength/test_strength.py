"""Each closed form against a slow and obvious one."""

import pytest
import torch
from scipy.sparse import csr_array

from crosscoders.data.folds import FOLDS, is_training
from crosscoders.dictionary.latents import Latents
from crosscoders.strength.decoders import DecoderRegression
from crosscoders.strength.measure import StrengthMeter
from crosscoders.strength.moments import LatentMoments
from tests.conftest import CPU
from tests.crosscoders.sparse_signal import problem


def strength_of(seed, **options):
    codes, _, source, stats, folds = problem(seed, **options)
    return StrengthMeter(source, Latents(csr_array(codes.numpy()), folds), CPU).measure_series({0: stats}).strength


def test_masked_decoders_are_least_squares_on_the_support():
    codes, writes, source, stats, folds = problem(0)
    regression = DecoderRegression(LatentMoments(csr_array(codes.numpy()), folds, source, CPU.device))
    moments = regression.code.moments(0, stats)
    mask = torch.tensor([[1, 0, 1, 1, 0, 0], [0] * 6], dtype=torch.bool)
    decoders = regression.solve_masked(moments.cross[:FOLDS].sum(0), mask) * moments.scale[0]
    inputs, outputs = codes[is_training(folds)][:, mask[0]], writes[is_training(folds), :4]
    expected = torch.linalg.lstsq(inputs - inputs.mean(0), outputs - outputs.mean(0)).solution
    torch.testing.assert_close(decoders[mask[0], :4], expected, atol=1e-3, rtol=3e-3)
    assert not decoders[~mask[0]].any()
    assert not decoders[:, 4:].any()


def test_strength_is_the_share_of_energy_where_the_feature_fires():
    codes, writes, *_ = problem(0, tokens=40_000)
    directions = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))[:, 4:]
    energy = (writes - writes.mean(0))[:, 4:].square().sum(1) @ (codes > 0).float()
    expected = codes.square().sum(0) * directions.square().sum(1) / energy
    torch.testing.assert_close(strength_of(0, tokens=40_000).value[0, 1], expected, rtol=0.04, atol=0)


def test_strength_has_no_noise_floor():
    values = torch.stack([strength_of(seed, tokens=1000, signal=0, rate=0.05).value for seed in range(30)])
    floor = 1 / (900 * 0.05)  # what the plain ‖v‖² would give
    assert abs(values.mean()) < floor / 5
    assert (values < 0).any()


def test_standard_errors_match_the_spread_between_probes():
    measured = [strength_of(seed, tokens=2000) for seed in range(60)]
    spread = torch.stack([strength.value for strength in measured]).std(0)
    claimed = torch.stack([strength.error for strength in measured]).square().mean(0).sqrt()
    assert (claimed / spread).mean() == pytest.approx(1, abs=0.12)
