"""Scores of forecasts against what happened."""

import numpy as np
import pandas as pd

MODEL_COLUMNS = {"default": "probability", "markov": "markov", "last_strength": "last_strength"}
_CALIBRATION_BINS = 20


def score_predictions(predictions: pd.DataFrame) -> pd.DataFrame:
    """A row per model and horizon. Skill is 1 − Brier / the baseline's Brier."""
    rows = []
    for horizon, group in predictions.groupby("horizon"):
        outcome = group["outcome"].to_numpy(float)
        guesses = {model: group[column].to_numpy(float) for model, column in MODEL_COLUMNS.items()}
        brier = {model: np.mean((guess - outcome) ** 2) for model, guess in guesses.items()}
        for model, guess in guesses.items():
            bins = np.array_split((guess - outcome)[np.argsort(guess, kind="stable")], _CALIBRATION_BINS)
            rows.append(
                {
                    "model": model,
                    "horizon": horizon,
                    "brier": brier[model],
                    "skill_over_markov": 1 - brier[model] / brier["markov"],
                    "skill_over_last_strength": 1 - brier[model] / brier["last_strength"],
                    "log_loss": -np.log(np.where(outcome, guess, 1 - guess)).mean(),
                    "calibration_error": sum(abs(each.sum()) for each in bins) / len(guess),
                    "cutoffs": group["cutoff"].nunique(),
                    "edges": len(guess),
                }
            )
    return pd.DataFrame(rows)
