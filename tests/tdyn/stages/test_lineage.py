import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.conftest import pipeline


def test_nothing_happens_where_nothing_is_learned(series, tmp_path):
    weights, generator = load_file(series / "checkpoint-150" / "model.safetensors"), torch.Generator().manual_seed(0)
    for folder in sorted(series.glob("checkpoint-*")):
        noisy = {name: w + 0.02 * w.std() * torch.randn(w.shape, generator=generator) for name, w in weights.items()}
        save_file(noisy, folder / "model.safetensors")
    run = pipeline(series, tmp_path / "out", "lineage.second_seed=false").lineage()
    assert set(run.events["kind"]) == {"innate"}
    assert run.events["recurs_seed"].isna().all()


def test_a_run_has_its_events(finished):
    events, mask = finished.events, finished.mask
    assert not events.duplicated(["step", "feature"]).any()
    assert set(events.query("kind == 'innate'")["step"]) == {0}
    spreads = events.query("kind == 'spread'").explode("gained")
    held = [mask.loc[row.step, row.gained, row.feature] for row in spreads.itertuples()]
    assert len(held) > 10
    assert np.mean(held) > 0.85
    assert 0.3 < finished.features["recurs_seed"].mean() <= 1
    assert 0 < events["recurs_double"].mean() < 1
    assert events["effect_after"].max() > 0.002
    assert finished.readable.shape == (6, 64)
