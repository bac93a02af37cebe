import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, brier_score_loss, log_loss

from tdyn import InputError, brier_skill, score_predictions


def predictions(seed=0, cutoffs=12, features=40, shared=0.0):
    """The default model knows each chance, but for a shift that a whole cutoff shares."""
    rng = np.random.default_rng(seed)
    rows = pd.MultiIndex.from_product(
        [range(cutoffs), range(features), range(4)], names=["cutoff", "feature", "component"]
    )
    rows = rows.to_frame(index=False).assign(horizon=1, markov=0.5)
    chance = rng.uniform(0.05, 0.95, len(rows)).round(2)
    outcome = rng.random(len(rows)) < chance + shared * rng.standard_normal(cutoffs)[rows["cutoff"]]
    return rows.assign(probability=chance, last_strength=0.25 + chance / 2, outcome=outcome, was=rows["component"] < 2)


def test_scores_agree_with_scikit_learn():
    rows = predictions()
    score = score_predictions(rows).set_index("model").loc["default"]
    on, off = rows[~rows["was"]], rows[rows["was"]]
    brier = brier_score_loss(rows["outcome"], rows["probability"])
    expected = {
        "brier": brier,
        "skill_over_markov": 1 - brier / 0.25,
        "skill_over_last_strength": 1 - brier / brier_score_loss(rows["outcome"], rows["last_strength"]),
        "log_loss": log_loss(rows["outcome"], rows["probability"]),
        "average_precision_on": average_precision_score(on["outcome"], on["probability"]),
        "average_precision_off": average_precision_score(~off["outcome"], -off["probability"]),
    }
    assert score[list(expected)].to_dict() == pytest.approx(expected)
    assert all(score[f"{name}_low"] < score[name] < score[f"{name}_high"] for name in expected)


def test_calibration_error_uses_twenty_bins_of_equal_count():
    rows = predictions()
    rows["probability"] = np.random.default_rng(0).random(len(rows)) ** 3
    bins = (rows["probability"] - rows["outcome"]).groupby(pd.qcut(rows["probability"], 20), observed=True)
    assert score_predictions(rows)["calibration_error"][0] == pytest.approx(bins.mean().abs().mean())


def test_intervals_cover_the_truth_when_a_cutoffs_edges_err_together():
    truth = brier_skill(predictions(99, cutoffs=4000, features=5, shared=0.15), "default", "markov")["skill"]
    skills = [brier_skill(predictions(seed, 20, shared=0.15), "default", "markov") for seed in range(60)]
    assert np.mean([skill["skill_low"] < truth < skill["skill_high"] for skill in skills]) >= 0.9


def test_with_no_switch_there_is_no_average_precision():
    rows = predictions()
    assert score_predictions(rows.assign(outcome=rows["was"]))["average_precision_on"].isna().all()


def test_an_unknown_model_is_refused():
    with pytest.raises(InputError, match=r"no model 'best'.*default"):
        brier_skill(predictions(), "best", "markov")
