import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csc_array, csr_array

from tdyn import InputError
from tdyn.inputs.probe.tokenization import token_table
from tdyn.interpret import labels
from tdyn.interpret.labels import held_out_r2, label_features
from tdyn.interpret.views import Views

WORDS = np.array(list("abcdefghijklmnopqrst"))


def table_of(ids):
    documents = np.arange(len(ids))
    table = token_table(documents, documents % 8, np.ones(ids.shape, bool))
    return table.assign(token_id=ids.ravel(), token=WORDS[ids.ravel()])


@pytest.fixture(scope="module")
def ids():
    return np.random.default_rng(0).integers(len(WORDS), size=(400, 16))


def test_the_score_is_that_of_means_from_the_other_folds():
    rng = np.random.default_rng(0)
    keys, folds = rng.integers(30, size=300), rng.integers(8, size=300)
    code = rng.random((300, 4)) * (rng.random((300, 4)) < 0.2) + (keys[:, None] == np.arange(4))
    elsewhere = (keys[:, None] == keys) & (folds[:, None] != folds)
    errors = [
        np.square(code - (elsewhere @ code + weight * code.mean(0)) / (elsewhere.sum(1)[:, None] + weight)).mean(0)
        for weight in labels._SHRINKAGES
    ]
    np.testing.assert_allclose(held_out_r2(csc_array(code), keys, folds), 1 - np.min(errors, 0) / code.var(0))


def test_a_label_names_the_simplest_view_and_its_keys(ids):
    before = np.pad(ids, [(0, 0), (1, 0)], constant_values=-1)[:, :-1]
    features = {
        "the token is 'c'": ids == 2,
        "the previous token is 'd'": before == 3,
        "the position is 5": np.broadcast_to(np.arange(16) == 5, ids.shape),
        "no view describes it": np.random.default_rng(1).random(ids.shape) < 0.05,
        "it never fires": ids < 0,
    }
    table = table_of(ids)
    code = csr_array(np.stack([fires.ravel() for fires in features.values()], 1).astype(np.float32))
    found = label_features(code, table, Views(table).shared)
    assert found["label"].tolist() == list(features)
    assert (found["score"][:3] > 0.95).all()
    assert found["score"][3] < 0.02
    assert np.isnan(found["score"][4])
    assert found["token_score"][0] > 0.95
    assert found["token_score"][1] < 0.02


def test_a_feature_of_two_tokens_takes_a_pair_of_views(ids):
    table = table_of(ids)
    fires = (table["token"] == "b") & (table["token"].shift() == "a") & (table["position"] > 0)
    found = label_features(csr_array(fires.to_numpy(np.float32)[:, None]), table, Views(table).shared).iloc[0]
    assert set(found["label"].split(", and ")) == {"the token is 'b'", "the previous token is 'a'"}
    assert found["score"] > 0.9


def test_labels_of_shuffled_codes_score_about_zero(finished):
    table = finished.code.table
    usable = np.flatnonzero(table["fold"] >= 0)
    order = np.arange(len(table))
    order[usable] = np.random.default_rng(0).permutation(usable)
    shuffled = label_features(finished.code.values[order], table, Views(table).shared)
    assert shuffled["score"].max() < 0.05
    assert (finished.labels["score"].dropna() > 0.3).mean() > 0.8


def test_the_induction_token_follows_the_last_occurrence_in_the_same_sequence():
    views = Views(table_of(np.array([[0, 1, 2, 0, 3, 0], [0, 4, 4, 5, 4, 1]])))
    assert views.sources["induction"].tolist() == [-1, -1, -1, 1, -1, 4, -1, -1, 8, -1, 9, -1]
    assert views.sources["previous"].tolist() == [-1, 0, 1, 2, 3, 4, -1, 6, 7, 8, 9, 10]


@pytest.mark.parametrize(
    ("keys", "message"),
    [([1, 2], "one key for each of the 4 rows"), ([1] * 4, "the same key"), ([[1], [2], [3], [4]], "must be strings")],
)
def test_a_view_that_cannot_describe_the_tokens_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Views(table_of(np.array([[0, 1, 2, 3]])), {"mine": keys})


def test_a_heads_contexts_show_the_token_attended_to(finished):
    feature, head = finished.labels.dropna(subset="head").iloc[0][["feature", "head"]]
    contexts = finished.contexts(feature, window=99)
    assert set(contexts["head"]) == {head}
    assert all(row.attended in row.before + row.token for row in contexts.itertuples())
    assert pd.api.types.is_integer_dtype(contexts["distance"])
