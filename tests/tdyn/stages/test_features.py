"""A fit's features on new text, in another run, and at the model's output."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tdyn import InputError, open_run
from tests.conftest import labels_of, pipeline, redone


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "out")


def test_the_probes_own_text_is_encoded_as_the_fit_encoded_it(toy, finished, out):
    texts = finished.code.table.groupby("sequence")["token"].agg("".join)[:60].tolist()
    analysis = pipeline(toy, out)
    encoded, rows = analysis.encode(texts), (finished.tokens["sequence"] < 60).to_numpy()
    assert list(encoded.tokens["token_id"]) == list(finished.tokens["token_id"][rows])
    assert list(encoded.tokens["document"]) == list(finished.tokens["sequence"][rows])
    wanted = finished.codes[rows].toarray()
    assert np.square(encoded.codes.toarray() - wanted).sum() < 0.01 * np.square(wanted).sum()
    assert redone(out, lambda: analysis.encode("7 + 5")) == set()
    assert analysis.source.table.equals(pipeline(toy, out).source.table)


def test_long_and_empty_texts_are_encoded_whole(toy, out):
    tokens = pipeline(toy, out).encode(["", "7 + 5 = 2 ; " * 6]).tokens
    assert (set(tokens["document"]), len(tokens)) == ({1}, 36 - 3)
    for bad, message in ([""], "no text"), ("7", "no text"), ([3], "a list of strings"):
        with pytest.raises(InputError, match=message):
            pipeline(toy, out).encode(bad)


def test_using_a_fit_never_replaces_it(toy, out):
    with pytest.raises(InputError, match="another config or series: its probe differs"):
        pipeline(toy, out, "seed=1").encode("7 + 5")
    with pytest.raises(InputError, match="checkpoints that encoding runs"):
        pipeline(toy, out, "series={path: ., count: 3}").encode("7 + 5")
    with pytest.raises(InputError, match="the folder to be written"):
        pipeline(toy, out).track([toy / "checkpoint-90"], out)
    assert open_run(out).has("intervene")


def test_features_are_tracked_through_another_series(toy, finished, out, tmp_path):
    other = [{"path": toy / f"checkpoint-{step}", "step": step // 30} for step in (60, 150)]
    tracked = pipeline(toy, out).track(other, tmp_path / "tracked")
    assert tracked.code.same_as(finished.code)
    np.testing.assert_allclose(tracked.strength, finished.strength.sel(step=[60, 150]), atol=1e-6)
    with pytest.raises(InputError, match="features of another run"):
        pipeline(toy, tmp_path / "x", f"pilots=[{tracked.folder}]").forecast()


def test_tracked_features_follow_their_run_and_reach_no_forecast(toy, out, tmp_path):
    early, lent = "series={path: ., steps: [0, 30, 60]}", f"features_of={out}"
    assert pipeline(toy, tmp_path / "tracked", early, lent).fit().code.same_as(pipeline(toy, out).fit().code)
    own, tracked = pipeline(toy, tmp_path / "own", early), pipeline(toy, tmp_path / "tracked", early, lent)
    np.testing.assert_array_equal(tracked.forecast().forecast, own.forecast().forecast)
    pipeline(toy, out, "dictionary.steps=100").fit()
    assert redone(tmp_path / "tracked", pipeline(toy, tmp_path / "tracked", early, lent).fit) == {
        "code",
        "fit",
        *labels_of(0, 30, 60),
    }


@pytest.mark.parametrize(
    ("override", "message"), [("seed=1", "the same probe, tokenizer and seed"), ("dictionary.features=32", "has 64")]
)
def test_features_are_not_tracked_on_other_terms(override, message, toy, finished, tmp_path):
    with pytest.raises(InputError, match=message):
        pipeline(toy, tmp_path, f"features_of={finished.folder}", override).fit()


def test_promoted_tokens_are_those_of_the_direct_path(toy, finished, out):
    model = AutoModelForCausalLM.from_pretrained(toy / "checkpoint-150").requires_grad_(False)
    writes = torch.from_numpy(sum(finished.directions(150, name) for name in finished.layout.names))
    gained = (writes - writes.mean(1, keepdim=True)) * model.gpt_neox.final_layer_norm.weight
    best = finished.promoted.drop_duplicates("feature").set_index("feature")["token_id"]
    assert list(best.index) == list(np.flatnonzero(finished.mask[-1].any("component")))
    assert best.tolist() == (gained @ model.get_output_embeddings().weight.T).argmax(1)[best.index.tolist()].tolist()
    assert pipeline(toy, out).promoted_tokens(150).equals(finished.promoted)
