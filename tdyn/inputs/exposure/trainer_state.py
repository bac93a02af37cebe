"""Exposure from the `trainer_state.json` that a Hugging Face Trainer saves with each checkpoint."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from crosscoders import InputError
from tdyn.inputs.exposure.logged_rates import HELD, fill_in_rates
from tdyn.inputs.exposure.table import Exposure
from tdyn.inputs.tables import opened_text

_MOST_ROWS = 4000
"""A Trainer's schedule is tabulated at this many steps, which trades the table's size against its detail."""


def read_trainer_state(path: Path, step: int | None = None) -> Exposure | None:
    """Return None if the state says nothing of use, or counts other steps than the series does."""
    with opened_text(path, "a Trainer's state") as file:
        text = file.read()
    try:
        state = json.loads(text)
        now = int(state["global_step"])
        end = int(state.get("max_steps") or 0)
        logs = {
            int(row["step"]): float(row["learning_rate"])
            for row in state["log_history"]
            if row.get("learning_rate") is not None
        }
        tokens = float(state.get("num_input_tokens_seen") or 0)
        between_saves = min(int(state.get("save_steps") or 0) or now, now)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path} as a Trainer's state: {error!r}") from error
    logged = pd.Series(logs, dtype=float).sort_index()
    if not (np.isfinite(logged) & (logged >= 0)).all():
        raise InputError(f"{path} logs a learning rate that is negative or not finite")
    if now <= 0 or step not in (None, now) or not (logged.any() or tokens):
        return None
    steps = np.union1d(np.linspace(1, max(end, now), _MOST_ROWS).round(), [now])
    table = pd.DataFrame({"step": steps})
    if tokens:
        table["tokens"] = steps * tokens / now
    if not logged.any():
        return Exposure(table, path.name)
    rates, continuation = fill_in_rates(logged, steps, steps, end, between_saves)
    known_until = now if continuation.startswith(HELD) else None
    return Exposure(table.assign(learning_rate=rates), f"{path.name}, with {continuation}", known_until)
