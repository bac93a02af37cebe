"""Each closed form against a slow and obvious one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

from crosscoders.decoders import Regression
from crosscoders.duplicates import find_duplicates, merge_copies
from crosscoders.fitting import Code
from crosscoders.folds import FOLDS, HELD_OUT, assign_folds, is_training
from crosscoders.gauge import Gauge
from crosscoders.moments import FoldedCode
from crosscoders.readout import fit_readout
from crosscoders.source import TensorSource
from crosscoders.sparse import Pattern
from crosscoders.survey import survey_source
from tests.conftest import CPU


def problem(seed, tokens=5000, signal=1.0, rate=0.2):
    generator = torch.Generator().manual_seed(seed)
    codes = (torch.rand(tokens, 6, generator=generator) < rate) * (1 + torch.rand(tokens, 6, generator=generator))
    directions = signal * torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    writes = codes @ directions + torch.randn(tokens, 10, generator=generator) + 5
    source = TensorSource([{"L0.H0": writes[:, :4], "L0.MLP": writes[:, 4:]}])
    folds = assign_folds(torch.arange(tokens) // 10, seed)
    return codes, writes, source, survey_source(source, folds, 1)[0], folds


def strength_of(seed, **options):
    codes, _, source, found, folds = problem(seed, **options)
    return Gauge(source, Code(csr_array(codes.numpy()), folds), CPU).read({0: found}).strength


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.floats(0, 1), st.integers(0, 99))
def test_sparse_products_equal_dense_ones(height, width, density, seed):
    torch.manual_seed(seed)
    matrix = torch.randn(height, width) * (torch.rand(height, width) < density)
    rows, columns = matrix.nonzero().T.contiguous()
    pattern, values = Pattern.of(rows, columns, height), matrix[rows, columns]
    left, right = torch.randn(height, 3), torch.randn(width, 3)
    transposed, order = pattern.transposed(width)
    torch.testing.assert_close(pattern.times(values, right), matrix @ right)
    torch.testing.assert_close(transposed.times(values[order], left), matrix.T @ left)
    torch.testing.assert_close(pattern.sums(values), matrix.sum(1))
    torch.testing.assert_close(pattern.sample(left, right), (left @ right.T)[rows, columns])


def test_masked_decoders_are_least_squares_on_the_support():
    codes, writes, source, found, folds = problem(0)
    regression = Regression(FoldedCode(csr_array(codes.numpy()), folds, source, CPU.device))
    moments = regression.code.moments(0, found)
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
    spread = torch.stack([each.value for each in measured]).std(0)
    claimed = torch.stack([each.error for each in measured]).square().mean(0).sqrt()
    assert (claimed / spread).mean() == pytest.approx(1, abs=0.12)


def test_duplicates_are_merged_and_the_reconstruction_kept():
    codes, *_ = problem(0)
    directions = torch.eye(6)
    halves = torch.arange(len(codes)) % 2
    copied = torch.column_stack(
        [0.6 * codes[:, 0], codes[:, 1] * halves, codes[:, 2:], 0.4 * codes[:, 0], codes[:, 1] * (1 - halves)]
    )
    decoder = torch.cat([directions, directions[:2]])
    into = find_duplicates(copied.T.cov(), decoder)
    merged = merge_copies(csr_array(copied.numpy()), into, np.ones(len(into))).toarray()
    assert merged.any(0).sum() == 6
    np.testing.assert_allclose(merged @ decoder.numpy(), codes.numpy(), rtol=1e-5)


def test_folds_keep_documents_whole_and_hold_out_a_tenth():
    documents = torch.repeat_interleave(torch.arange(300), torch.arange(300) % 17 + 1)
    folds = assign_folds(documents)
    assert len(torch.stack([documents, folds]).unique(dim=1).T) == 300
    assert (folds == HELD_OUT).float().mean() == pytest.approx(0.1, abs=0.01)


def test_the_readout_gives_only_what_the_checkpoint_holds():
    codes, *_ = problem(0)
    decoders = torch.randn(codes.shape[1], 12, generator=torch.Generator().manual_seed(1))
    decoders[3:] = 0
    activations = (codes - codes.mean(0)) @ decoders
    activations += 0.1 * torch.randn(activations.shape, generator=torch.Generator().manual_seed(2))
    readout = fit_readout(activations, csr_array(codes.numpy()), decoders, active=2)
    read = readout(activations)
    assert (read - codes)[:, :3].abs().mean() < 0.03
    torch.testing.assert_close(readout.mean[:3], codes.mean(0)[:3], atol=0.1, rtol=0)
    assert not read[:, 3:].any()
    assert (readout.explained[:3] > 0.95).all()
    assert (readout.explained[3:] < 0.02).all()
