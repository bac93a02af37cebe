"""A series is one run, in order, that changes."""

import json
import shutil

import pytest
import torch

from tdyn import InputError
from tdyn.findings import findings
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.weights.continuity import doubts, refuse_strangers
from tdyn.model.weights.signature import Signature, are_strangers, same_run, sample_matrix, thinned
from tdyn.run_folder.pieces.extraction import StoredExtraction
from tdyn.run_folder.store import Store
from tests.conftest import pipeline
from tests.tdyn.model.test_loading import adapter, rewrite, series_of

NAMES = ["model.embed_tokens.weight", *(f"model.layers.{layer}.mlp.weight" for layer in range(11))]


def draw(seed):
    return torch.randn(len(NAMES), 64, 96, generator=torch.Generator().manual_seed(seed))


def signature(step, weights):
    samples = {key: own for pair in zip(NAMES, weights, strict=True) for key, own in sample_matrix(*pair).items()}
    return Signature(step, str(step), thinned(samples), {})


def judged(weights_by_step):
    known = {Checkpoint(step, f"/run/{step}"): signature(step, weights) for step, weights in weights_by_step.items()}
    refuse_strangers(list(known), known)
    return " ".join(doubts(known, known))


def test_other_seeds_are_unrelated_even_with_the_same_outliers_and_offset():
    scales = (3 * draw(0)).exp()
    signatures = [signature(1, 5 + scales * draw(seed)) for seed in range(1, 30)]
    assert {same_run(signatures[0], other) for other in signatures[1:]} == {False}


def test_a_faint_trace_of_the_start_is_enough():
    assert same_run(signature(0, draw(0)), signature(100, 0.1 * draw(0) + draw(1)))


def test_a_start_that_decay_may_have_wiped_out_is_not_refused():
    assert same_run(signature(0, draw(0)), signature(143_000, draw(1))) is None
    assert "wiped out" in judged({0: draw(0), 143_000: draw(1)})
    padded = draw(1)
    padded[0, -1] = 1e-4 * draw(0)[0, -1]
    assert judged({0: draw(0), 143_000: padded}) == ""
    with pytest.raises(InputError, match="another run"):
        judged({100_000: draw(0), 143_000: draw(1)})


@pytest.mark.parametrize("stray", [0, 1, 3])
def test_the_stray_checkpoint_is_named(stray):
    with pytest.raises(InputError, match=f"Checkpoint {stray} is from another run"):
        judged({step: draw(9) if step == stray else draw(0) + 0.1 * draw(step + 1) for step in range(4)})


def test_order_is_doubted_only_where_it_is_wrong():
    walk = draw(0) + 0.05 * torch.stack([draw(seed) for seed in range(1, 7)]).cumsum(0)
    assert judged(dict(enumerate(walk))) == ""
    assert judged({step: draw(0) + 0.05 * draw(step + 1) for step in range(6)}) == ""
    assert judged({0: walk[0], 1: walk[0].bfloat16().float(), 2: walk[0], 3: 9 * walk[1], 4: walk[2]}) == ""
    for order in [0, 1, 3, 2, 4, 5], [5, 0, 1, 2, 3, 4]:
        assert "out of order" in judged(dict(enumerate(walk[order])))


def test_a_signature_survives_json():
    before = signature(3, draw(0))
    assert Signature.from_json(json.loads(json.dumps(before.to_json()))).to_json() == before.to_json()


def test_adapters_continue_their_base_but_not_an_adapter_of_another_seed(tmp_path):
    adapter(tmp_path, r=8)
    other = shutil.copytree(tmp_path / "tuned", tmp_path / "other")
    rewrite(other, lambda saved: {name: torch.randn_like(each) for name, each in saved.items()})
    base, tuned, stranger = map(series_of(tmp_path / "base", tmp_path / "tuned", other).signature, range(3))
    assert (same_run(base, tuned), same_run(tuned, stranger)) == (True, False)
    assert len({base.digest, tuned.digest, stranger.digest}) == 3


def test_another_runs_checkpoint_is_refused_as_the_series_grows_and_known_once_deleted(series, tmp_path, caplog):
    store = Store(tmp_path / "out")
    pipeline(series, store.folder).extract()
    assert not caplog.text
    torch.manual_seed(0)
    stray = shutil.copytree(series / "checkpoint-150", series / "checkpoint-180")
    rewrite(stray, lambda saved: {name: 0.1 * torch.randn_like(each) for name, each in saved.items()})
    (store.folder / "extract/step-150/signature.json").rename(tmp_path / "aside")
    for stage in "check", "extract":
        with pytest.raises(InputError, match=r"Checkpoint 180 is from another run.*`one_run: false`"):
            getattr(pipeline(series, store.folder, "exposure="), stage)()
    pipeline(series, store.folder, "exposure=", "one_run=false").extract()
    shutil.rmtree(series)
    start, middle, lost, end = (StoredExtraction(store, step).signature for step in (0, 120, 150, 180))
    assert [are_strangers(middle, other) for other in (start, lost, end)] == [False, False, True]


def test_a_series_that_never_changes_is_said_to_once(series, tmp_path, caplog):
    shutil.copy(series / "checkpoint-0" / "model.safetensors", series / "checkpoint-30")
    rewrite(series / "checkpoint-30", lambda saved: {"_orig_mod." + name: each for name, each in saved.items()})
    for _ in range(2):
        pipeline(series, tmp_path / "out", "series={path: ., steps: [0, 30]}").extract()
    pipeline(series, tmp_path / "out", "series={path: ., steps: [0, 30, 60]}").extract()
    assert caplog.text.count("are identical") == 1
    run = pipeline(series, tmp_path / "out", "series={path: ., steps: [0, 30]}").fit()
    assert any("shows nothing forming or changing" in sentence for sentence in findings(run))
