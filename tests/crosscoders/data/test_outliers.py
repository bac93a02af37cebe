from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from crosscoders import Layout, Settings
from crosscoders.data import EXCLUDED, HELD_OUT, ActivationStats, PackedActivations, assign_folds
from crosscoders.data.outliers import limit_deviations, limit_packed
from crosscoders.data.source import TensorSource
from crosscoders.data.statistics import measure_series_stats
from crosscoders.dictionary.shared_encoder import SharedEncoder
from crosscoders.fitting import learn_code
from crosscoders.strength import StrengthMeter
from crosscoders.tensors import cut_spans
from tests.conftest import CPU

TOKENS = 6144
FOLDS = assign_folds(torch.arange(TOKENS) // 64)
SETTINGS = Settings.suited_to(TOKENS, 48, features=16, active=2, steps=50, rank=16)


def checkpoint(seed=0):
    generator = torch.Generator().manual_seed(seed)
    names = [f"L{layer}.{kind}" for layer in range(3) for kind in ("H0", "MLP")]
    return {name: 3 + torch.randn(TOKENS, 8, generator=generator) for name in names}


def with_sinks(writes, rows=slice(7, None, 20), size=1e4):
    writes["L1.MLP"][rows, 0] += size
    return writes


def measure(writes, span=4096):
    source = TensorSource([writes])
    source.spans = cut_spans(TOKENS, span)
    return measure_series_stats(source, FOLDS, 1)[0]


def changed_by_limit(writes):
    source = TensorSource([writes])
    (whole,) = source.read(0, [slice(0, TOKENS)])
    return source.layout.energy(measure(writes).limit(whole.clone(), source.layout) - whole) > 1e-8


def test_the_limited_norm_follows_its_formula_and_the_direction_stays():
    direction = torch.tensor([0.6, 0.8])
    deviations = torch.tensor([0, 2, 9.9, 20, 50, 1e6])[:, None] * direction
    energy, limited = limit_deviations(deviations, Layout.of({"L0.MLP": 2}), torch.tensor([[2.0], [0.5]]))
    norms = torch.tensor([0, 2, 9.9, 2.5, 0.5, 0.5])[:, None]
    torch.testing.assert_close(deviations, norms * direction)
    torch.testing.assert_close(energy, norms.square())
    assert limited[:, 0].tolist() == [False] * 3 + [True] * 3


def test_packed_writes_are_limited_as_plain_ones_are():
    generator = torch.Generator().manual_seed(0)
    layout, usual = Layout.of({"L0.H0": 4, "L0.MLP": 8}), torch.full((2, 2), 0.7)
    packed = PackedActivations(torch.randn(4096, 12, generator=generator).bfloat16(), torch.full((12,), 0.3))
    plain = packed.restored()
    _, limited = limit_deviations(plain, layout, usual)
    rows, values = limit_packed(packed, layout, usual)
    assert 100 < len(rows) < 2000
    assert rows.equal(limited.any(1).nonzero()[:, 0])
    torch.testing.assert_close(values, plain[rows])


def test_only_the_outlying_component_of_a_token_changes():
    changed = changed_by_limit(with_sinks(checkpoint()))
    assert changed[7::20, 3].all()
    assert changed.sum() == len(changed[7::20])


def test_a_large_constant_hides_no_outlier():
    writes = with_sinks(checkpoint(), size=50)
    writes["L1.MLP"][:, 1] += 500
    assert changed_by_limit(writes)[7::20, 3].all()


@pytest.mark.parametrize("silent", [["L1.H0"], ["L1.H0", "L1.MLP"]])
def test_a_head_or_a_layer_may_be_silent_on_most_tokens(silent):
    writes = checkpoint()
    for name in silent:
        writes[name] = (writes[name] - 3) * torch.where(torch.arange(TOKENS) % 50 == 0, 3, 1e-3)[:, None]
    assert not changed_by_limit(writes).any()


def test_nothing_is_limited_where_most_writes_are_the_same():
    writes = {"L0.MLP": torch.zeros(TOKENS, 4)}
    writes["L0.MLP"][::50] = torch.randn(123, 4, generator=torch.Generator().manual_seed(0))
    assert not changed_by_limit(writes).any()


@pytest.mark.parametrize("span", [32, 1000, TOKENS])
@pytest.mark.parametrize("rows", [slice(7, None, 20), slice(0, 256)], ids=["scattered", "whole documents"])
def test_statistics_are_not_inflated_however_the_tokens_are_cut(rows, span):
    clean, stats = measure(checkpoint()), measure(with_sinks(checkpoint(), rows), span)
    torch.testing.assert_close(stats.usual_norm, clean.usual_norm, rtol=0.03, atol=0)
    torch.testing.assert_close(stats.scale, clean.scale, rtol=0.1, atol=0)
    torch.testing.assert_close(stats.mean, clean.mean, rtol=0, atol=0.25)


def test_held_out_tokens_do_not_shape_the_limit():
    stats = measure(with_sinks(checkpoint(), FOLDS == HELD_OUT))
    assert all(value.equal(vars(stats)[name]) for name, value in vars(measure(checkpoint())).items())


def learn(checkpoints, series_stats, path):
    """Return the code, and the encoder after it has been stored."""
    exposure = torch.arange(len(series_stats))
    source = TensorSource(checkpoints)
    code = learn_code(source, series_stats, FOLDS, exposure, SETTINGS, 0, CPU, lambda encoder, _: encoder.save(path))
    return code, SharedEncoder.load(path, CPU)


def test_a_token_has_the_same_code_in_any_text(tmp_path):
    checkpoints = [checkpoint(), with_sinks(checkpoint(1))]
    code, encoder = learn(checkpoints, [measure(writes) for writes in checkpoints], tmp_path / "encoder")
    rows = torch.arange(7, TOKENS, 20)  # a text of sinks alone
    text = TensorSource([{name: values[rows] for name, values in writes.items()} for writes in checkpoints])
    values, folds = encoder(text, FOLDS[rows], CPU)
    assert folds.equal(FOLDS[rows])
    np.testing.assert_allclose(values.toarray(), code.values[rows.numpy()].toarray(), atol=0.02)
    assert 0 < values.max() < 2 * code.values[8::20].max()


def test_a_code_measures_a_checkpoint_whose_outliers_it_never_saw(tmp_path):
    checkpoints = [checkpoint(), with_sinks(checkpoint())]
    series_stats = [measure(writes) for writes in checkpoints]
    code, _ = learn(checkpoints, series_stats[:1], tmp_path / "encoder")
    measured = StrengthMeter(TensorSource(checkpoints), code, CPU).measure_series(dict(enumerate(series_stats)))
    torch.testing.assert_close(measured.fvu[1], measured.fvu[0], rtol=0, atol=0.05)
    torch.testing.assert_close(measured.strength.value[1], measured.strength.value[0], rtol=0.25, atol=0.01)


def test_statistics_stored_without_a_limit_still_leave_their_sinks_out(tmp_path):
    writes, sinks = with_sinks(checkpoint()), torch.arange(TOKENS) % 20 == 7
    stored = vars(replace(measure(writes), sinks=sinks))
    save_file({name: stored[name] for name in ("mean", "scale", "sinks")}, tmp_path / "stats")
    code, encoder = learn([writes], [ActivationStats(**load_file(tmp_path / "stats"))], tmp_path / "encoder")
    values, folds = encoder(TensorSource([writes]), FOLDS, CPU)
    assert folds.equal(code.folds)
    assert sinks.equal(folds == EXCLUDED)
    assert (values != code.values).nnz == 0
