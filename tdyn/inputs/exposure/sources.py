"""Where a series' exposure comes from: a table, a Trainer's state, a published schedule, or else steps alone."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from crosscoders import InputError
from tdyn.digest import digest_files
from tdyn.inputs.exposure.csv_file import read_exposure
from tdyn.inputs.exposure.table import Exposure
from tdyn.inputs.series.checkpoints import Checkpoint

RECORDED_NAME = "tdyn-exposure.csv"
"""`ExposureCallback` writes this file beside the checkpoints."""
_PYTHIA = re.compile(r"EleutherAI/pythia-([\d.]+[mb])(?:-deduped|(?:-data|-weight)?-seed\d+)?", re.IGNORECASE)
_PYTHIA_PEAK_RATES = {
    "14m": 1e-3,
    "31m": 1e-3,
    "70m": 1e-3,
    "160m": 6e-4,
    "410m": 3e-4,
    "1b": 3e-4,
    "1.4b": 2e-4,
    "2.8b": 1.6e-4,
    "6.9b": 1.2e-4,
    "12b": 1.2e-4,
}
_PYTHIA_STEPS = 143_000
_PYTHIA_WARM_UP = 1430
_PYTHIA_TOKENS_PER_STEP = 2_097_152
_MOST_ROWS = 4000
"""A Trainer's schedule is tabulated at this many steps, which trades the table's size against its detail."""
_DECAY_TOLERANCE = 0.02
"""A decay explains a Trainer's log within this share of the peak rate. More would continue schedules of other kinds."""


class Schedule:
    """A schedule says what is known of the training as of any checkpoint.

    It takes the first that there is of the `given` exposure, a published schedule, a table that `ExposureCallback`
    recorded, the checkpoint's own Trainer state, and steps alone.
    """

    def __init__(self, given: Exposure | None, checkpoints: Sequence[Checkpoint]) -> None:
        self._checkpoints = checkpoints
        self._given = given or _published(checkpoints[0])
        self._recorded = None if self._given else _recorded(checkpoints[0])

    def as_of(self, count: int) -> Exposure:
        """Return the exposure as it was known when the first `count` checkpoints had been written.

        A later record of training is not used, since it could tell of the future's losses.
        """
        last = self._checkpoints[count - 1]
        if self._given:
            if last.step > (end := self._given.table["step"].iloc[-1]):
                raise InputError(f"{self._given.origin} ends at step {end:g}, before checkpoint {last.step}")
            return self._given
        if self._recorded and len(past := self._recorded.table.query("step <= @last.step")):
            return Exposure(past, RECORDED_NAME)
        state = _state_file(last)
        return (_read_trainer_state(state, last.step) if state else None) or Exposure.of_steps_alone()

    def identity(self, index: int) -> Any:
        """Return what the exposure up to a checkpoint rests on. Rows of the plan beyond it do not count."""
        checkpoint = self._checkpoints[index]
        if self._given:
            return self._given.at(checkpoint.step)
        if self._recorded:
            return self.as_of(index + 1).at(checkpoint.step)
        state = _state_file(checkpoint)
        return digest_files([state]) if state else Exposure.of_steps_alone().at(checkpoint.step)


def read_given_exposure(path: Path) -> Exposure:
    """Read a Trainer's state from a `.json` file, and a table from any other."""
    if path.suffix.lower() != ".json":
        return read_exposure(path)
    exposure = _read_trainer_state(path)
    if exposure is None:
        raise InputError(f"{path} logs no learning rate and no count of tokens: leave `exposure` out")
    return exposure


def _recorded(first: Checkpoint) -> Exposure | None:
    path = Path(first.location).parent / RECORDED_NAME
    numbered_by_trainer = not first.on_hub and Path(first.location).name == f"checkpoint-{first.step}"
    return read_exposure(path) if numbered_by_trainer and path.is_file() else None


def _published(first: Checkpoint) -> Exposure | None:
    """Pythia's rate rises linearly through the warm-up, and then falls along a cosine to a tenth of its peak."""
    match = _PYTHIA.fullmatch(first.location)
    peak_rate = _PYTHIA_PEAK_RATES.get(match[1].lower()) if match else None
    if peak_rate is None or first.revision != f"step{first.step}":
        return None
    steps = np.arange(1.0, _PYTHIA_STEPS + 1)
    cosine = 0.55 + 0.45 * np.cos(np.pi * (steps - _PYTHIA_WARM_UP) / (_PYTHIA_STEPS - _PYTHIA_WARM_UP))
    rates = peak_rate * np.where(steps < _PYTHIA_WARM_UP, steps / _PYTHIA_WARM_UP, cosine)
    table = pd.DataFrame({"step": steps, "tokens": steps * _PYTHIA_TOKENS_PER_STEP, "learning_rate": rates})
    return Exposure(table, "Pythia's schedule")


def _state_file(checkpoint: Checkpoint) -> Path | None:
    path = Path(checkpoint.location) / "trainer_state.json"
    return path if not checkpoint.on_hub and path.is_file() else None


def _read_trainer_state(path: Path, step: int | None = None) -> Exposure | None:
    """Return None if the state says nothing of use, or counts other steps than the series does."""
    try:
        state = json.loads(path.read_bytes())
        now = int(state["global_step"])
        end = int(state.get("max_steps") or 0)
        logs = {
            int(row["step"]): float(row["learning_rate"])
            for row in state["log_history"]
            if row.get("learning_rate") is not None
        }
        tokens = float(state.get("num_input_tokens_seen") or 0)
    except (OSError, ValueError, KeyError, TypeError) as error:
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
    rates, continuation = _fill_in_rates(logged, steps, end)
    return Exposure(table.assign(learning_rate=rates), f"{path.name}, with {continuation}")


def _fill_in_rates(
    logged: pd.Series, steps: Float[np.ndarray, " step"], end: int
) -> tuple[Float[np.ndarray, " step"], str]:
    """Return the learning rate at each step, and the words that say how it goes on past the log.

    Logged rates are joined by lines, and a warm-up starts from 0. If the rates since the peak follow a linear or cosine
    decay to 0 at step `end`, that is continued. Otherwise the last rate is held.
    """
    rates = np.interp(steps, logged.index, logged)
    if logged.idxmax() > logged.index[0] > 0:
        rates = np.where(steps < logged.index[0], rates * steps / logged.index[0], rates)
    falling = logged.loc[logged.idxmax() :]
    falling_steps = falling.index.to_numpy(float)
    last_logged = logged.index[-1]
    if len(falling) < 2 or end <= last_logged or falling.iloc[-1] == falling.iloc[0]:
        return rates, "its last rate held"

    def decay(kind: str, at: Float[np.ndarray, " at"] | float) -> Float[np.ndarray, " at"] | float:
        remaining = (end - at) / (end - falling_steps[0])
        return remaining if kind == "linear" else np.sin(np.pi / 2 * remaining) ** 2

    relative_rates = falling / falling.iloc[0]
    errors = {kind: np.abs(decay(kind, falling_steps) - relative_rates).max() for kind in ("linear", "cosine")}
    best = min(errors, key=lambda kind: errors[kind])
    if errors[best] > _DECAY_TOLERANCE:
        return rates, "its last rate held"
    continued = falling.iloc[-1] * decay(best, steps) / decay(best, falling_steps[-1])
    return np.where(steps > last_logged, continued, rates), f"its {best} decay continued"
