"""Where a series' exposure comes from: a table, a Trainer's state, a published schedule, or else steps alone."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crosscoders import InputError
from tdyn.digest import digest_files
from tdyn.inputs.exposure.csv_file import read_exposure
from tdyn.inputs.exposure.table import Exposure
from tdyn.inputs.series.checkpoints import Checkpoint

RECORDED_NAME = "tdyn-exposure.csv"
"""What `ExposureCallback` writes beside the checkpoints."""
_PYTHIA = re.compile(r"EleutherAI/pythia-([\d.]+[mb])(?:-deduped|(?:-data|-weight)?-seed\d+)?", re.IGNORECASE)
_PYTHIA_PEAKS = {
    **dict.fromkeys(("14m", "31m", "70m"), 1e-3),
    **{"160m": 6e-4, "410m": 3e-4, "1b": 3e-4, "1.4b": 2e-4, "2.8b": 1.6e-4, "6.9b": 1.2e-4, "12b": 1.2e-4},
}
_PYTHIA_STEPS, _PYTHIA_WARM_UP, _PYTHIA_TOKENS_PER_STEP = 143_000, 1430, 2_097_152
_MOST_ROWS = 4000
_FITTING_SCHEDULE = 0.02
"""The error, as a share of the peak rate, within which a usual schedule explains a Trainer's log."""


class Schedule:
    """What is known of the training, as of any checkpoint."""

    def __init__(self, given: Exposure | None, checkpoints: Sequence[Checkpoint]) -> None:
        self._checkpoints, self._given = checkpoints, given or _published(checkpoints[0])
        self._recorded = None if self._given else _recorded(checkpoints[0])

    def as_of(self, count: int) -> Exposure:
        """With the first `count` checkpoints written. A later record of training could tell of the future's losses."""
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
        """What the exposure up to a checkpoint rests on. Rows of the plan beyond it do not count."""
        checkpoint = self._checkpoints[index]
        if self._given:
            return self._given.at(checkpoint.step)
        if self._recorded:
            return self.as_of(index + 1).at(checkpoint.step)
        state = _state_file(checkpoint)
        return digest_files([state]) if state else Exposure.of_steps_alone().at(checkpoint.step)


def read_given_exposure(path: Path) -> Exposure:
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
    size = _PYTHIA.fullmatch(first.location)
    if not size or size[1].lower() not in _PYTHIA_PEAKS or first.revision != f"step{first.step}":
        return None
    steps = np.arange(1.0, _PYTHIA_STEPS + 1)
    cosine = 0.55 + 0.45 * np.cos(np.pi * (steps - _PYTHIA_WARM_UP) / (_PYTHIA_STEPS - _PYTHIA_WARM_UP))
    rates = _PYTHIA_PEAKS[size[1].lower()] * np.where(steps < _PYTHIA_WARM_UP, steps / _PYTHIA_WARM_UP, cosine)
    table = pd.DataFrame({"step": steps, "tokens": steps * _PYTHIA_TOKENS_PER_STEP, "learning_rate": rates})
    return Exposure(table, "Pythia's schedule")


def _state_file(checkpoint: Checkpoint) -> Path | None:
    path = Path(checkpoint.location) / "trainer_state.json"
    return path if not checkpoint.on_hub and path.is_file() else None


def _read_trainer_state(path: Path, step: int | None = None) -> Exposure | None:
    """None if it says nothing of use, or counts other steps than the series does."""
    try:
        state = json.loads(path.read_bytes())
        now, end = int(state["global_step"]), int(state.get("max_steps") or 0)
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
    rates, beyond = _fill_in_rates(logged, steps, end)
    return Exposure(table.assign(learning_rate=rates), f"{path.name}, with {beyond}")


def _fill_in_rates(logged: pd.Series, steps: np.ndarray, end: int) -> tuple[np.ndarray, str]:
    """Lines between the logged rates. Beyond them, the linear or cosine decay that they follow, or else the last."""
    rates = np.interp(steps, logged.index, logged)
    if logged.idxmax() > logged.index[0] > 0:
        rates = np.where(steps < logged.index[0], rates * steps / logged.index[0], rates)
    falling = logged.loc[logged.idxmax() :]
    at, last = falling.index.to_numpy(float), logged.index[-1]
    if len(falling) < 2 or end <= last or falling.iloc[-1] == falling.iloc[0]:
        return rates, "its last rate held"

    def linear(step: np.ndarray) -> np.ndarray:
        return (end - step) / (end - at[0])

    def cosine(step: np.ndarray) -> np.ndarray:
        return np.sin(np.pi / 2 * linear(step)) ** 2

    errors = {shape: np.abs(shape(at) - falling / falling.iloc[0]).max() for shape in (linear, cosine)}
    best = min(errors, key=lambda shape: errors[shape])
    if errors[best] > _FITTING_SCHEDULE:
        return rates, "its last rate held"
    return np.where(
        steps > last, falling.iloc[-1] * best(steps) / best(at[-1]), rates
    ), f"its {best.__name__} decay continued"
