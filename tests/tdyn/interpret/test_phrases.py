import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array

from tdyn.interpret.learned_phrases import date_phrases
from tdyn.interpret.phrases import find_phrases, phrase_surprisal
from tdyn.interpret.views import Views
from tdyn.run_folder.token_latents import TokenLatents
from tests.tdyn.interpret.test_labels import table_of
from tests.tdyn.model.test_hooked import IDS, build

PHRASE = [16, 17, 18, 19]


def test_a_feature_that_fires_inside_one_phrase_gives_all_of_it():
    rng = np.random.default_rng(0)
    ids = rng.integers(16, size=(80, 16))
    for sequence, start in enumerate(rng.integers(12, size=20)):
        ids[sequence, start : start + 4] = PHRASE
    table = table_of(ids)
    code = csr_array(np.stack([ids.ravel() == token for token in (3, 17, 19)], 1).astype(np.float32))
    found = find_phrases(TokenLatents(table, code), Views(table))
    assert found[["text", "ids", "features"]].to_numpy().tolist() == [["'qrst'", PHRASE, [1, 2]]]
    assert {table["token"][row] for row in found["rows"][0]} == {"q"}


def test_surprisal_is_the_models_own_after_the_first_token(tmp_path):
    model, hooked = build("gpt_neox", {"intermediate_size": 48}, tmp_path)
    phrases = pd.DataFrame({"ids": [IDS[1, 4:8].tolist(), IDS[2, :2].tolist()], "rows": [[14], [20]]})
    by_token = -model(IDS).logits.log_softmax(2).gather(2, IDS.roll(-1, 1)[..., None])[..., 0]
    wanted = torch.stack([by_token[1, 4:7].sum(), by_token[2, 0]])
    np.testing.assert_allclose(phrase_surprisal(hooked, IDS, phrases), wanted, rtol=1e-4)


def dated(first, others):
    phrases = pd.DataFrame(
        {"text": list("abcde"), "ids": [[n, n] for n in range(5)], "features": [[n] for n in range(5)]}
    )
    return date_phrases(phrases, pd.DataFrame([first, *[others] * 4], columns=[0, 10, 20, 30], dtype=float))


def test_a_phrase_is_dated_by_the_checkpoints_either_side_of_its_fall():
    learned = dated([50, 51, 1, 0.5], [9, 8, 7, 6]).query("learned")
    assert learned[["text", "before", "after", "features"]].to_numpy().tolist() == [["a", 10, 20, (0,)]]


@pytest.mark.parametrize(
    ("first", "others"),
    [([6, 6, 1, 1], [5] * 4), ([80, 80, 60, 60], [5] * 4), ([30, 30, 2, 2], [28, 28, 3, 3]), ([1, 1, 50, 50], [5] * 4)],
    ids=["a small fall", "still unknown", "all fall", "forgotten"],
)
def test_an_ordinary_fall_is_not_the_learning_of_a_phrase(first, others):
    assert not dated(first, others)["learned"].any()
