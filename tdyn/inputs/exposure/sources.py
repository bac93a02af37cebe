"""Where a series' exposure comes from: a table, a Trainer's state, a published schedule, or else steps alone."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crosscoders import InputError
from tdyn.config.limits import within_limit
from tdyn.digest import digest_files
from tdyn.inputs.exposure.csv_file import exposure_of_cells, read_exposure
from tdyn.inputs.exposure.logs import json_cells
from tdyn.inputs.exposure.table import Exposure
from tdyn.inputs.exposure.trainer_state import read_trainer_state
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.inputs.tables import opened_text
from tdyn.progress import logger

RECORDED_NAME = "tdyn-exposure.csv"
"""`ExposureCallback` writes this file beside the checkpoints."""
_GIVEN_ENDS_EARLY = (
    "give one that reaches that step. If its steps count logged rows, as W&B's own do, export `train/global_step` too"
)
_RECORD_ENDS_EARLY = (
    "training went on without `ExposureCallback`, or the checkpoint is of another run. Give a whole table as "
    "`exposure`, or move this one away to use the Trainer's own log"
)
_PYTHIA = re.compile(r"EleutherAI/pythia-([\d.]+[mb])(?:-deduped|(?:-data|-weight)?-seed\d+)?", re.IGNORECASE)
_PYTHIA_PEAK_RATES = {
    "14m": 1e-3,
    "31m": 1e-3,
    "70m": 1e-3,
    "160m": 6e-4,
    "410m": 3e-4,
    "1b": 2.5e-4,
    "1.4b": 2e-4,
    "2.8b": 1.6e-4,
    "6.9b": 1.2e-4,
    "12b": 1.2e-4,
}
_PYTHIA_STEPS = 143_000
_PYTHIA_WARM_UP = 1430
_PYTHIA_TOKENS_PER_STEP = 2_097_152


class Schedule:
    """A schedule says what is known of the training as of any checkpoint.

    It takes the first that there is of the `given` exposure, a published schedule, a table that `ExposureCallback`
    recorded, the checkpoint's own Trainer state, and steps alone.
    """

    def __init__(self, given: Exposure | None, checkpoints: Sequence[Checkpoint]) -> None:
        self._checkpoints = checkpoints
        self._given = given or _published(checkpoints[0])
        self._recorded = None if self._given else _recorded(checkpoints[0])
        self._of_states: dict[int, Exposure] = {}
        if table := given or self._recorded:
            _check_training(table, [checkpoint.step for checkpoint in checkpoints])

    def as_of(self, count: int) -> Exposure:
        """Return the exposure as it was known when the first `count` checkpoints had been written.

        A later record of training is not used, since it could tell of the future's losses.
        """
        last = self._checkpoints[count - 1]
        if self._given:
            _check_reach(self._given, last.step, _GIVEN_ENDS_EARLY)
            return self._given
        if self._recorded:
            _check_reach(self._recorded, last.step, _RECORD_ENDS_EARLY)
            if len(past := self._recorded.table.query("step <= @last.step")):
                return Exposure(past, RECORDED_NAME)
        if count not in self._of_states:
            state = _state_file(last)
            of_state = read_trainer_state(state, last.step) if state else None
            self._of_states[count] = of_state or Exposure.of_steps_alone()
        return self._of_states[count]

    def identity(self, index: int) -> Any:
        """Return what the exposure up to a checkpoint rests on. Rows of the plan beyond it do not count."""
        checkpoint = self._checkpoints[index]
        if self._given:
            return self._given.at(checkpoint.step)
        if self._recorded:
            return self.as_of(index + 1).at(checkpoint.step)
        state = _state_file(checkpoint)
        return digest_files([state]) if state else Exposure.of_steps_alone().at(checkpoint.step)


def read_given_exposure(path: Path, start: int = 0) -> Exposure:
    """Read a table, an exported log or a Trainer's state, which must describe the training after the step `start`."""
    suffix = next((suffix for suffix in path.suffixes[-2:] if suffix.lower() in (".json", ".jsonl")), None)
    if suffix is None or ".csv" in path.suffixes[-2:]:
        return read_exposure(path, start)
    log = _read_json(path, by_line=suffix.lower() == ".jsonl")
    if isinstance(log, dict) and "log_history" in log:
        if "global_step" in log or not log["log_history"]:
            exposure = read_trainer_state(path)
            if exposure is None:
                raise InputError(f"{path} logs no learning rate and no count of tokens: leave `exposure` out")
            return exposure
        log = log["log_history"]
    return exposure_of_cells(json_cells(log, path), path, start)


def _read_json(path: Path, by_line: bool) -> Any:
    with opened_text(path, "the exposure log") as file:
        within_limit("bytes in a table", path.stat().st_size, path)
        try:
            return [json.loads(line) for line in file if line.strip()] if by_line else json.load(file)
        except json.JSONDecodeError as error:
            form = "JSON Lines" if by_line else "JSON (a file with an object on each line must end in .jsonl)"
            raise InputError(f"cannot read {path} as {form}: {error}") from error


def _check_reach(exposure: Exposure, step: int, advice: str) -> None:
    if step > exposure.reach:
        raise InputError(f"{exposure.origin} ends at step {exposure.reach}, before checkpoint {step}: {advice}")


def _check_training(exposure: Exposure, steps: list[int]) -> None:
    """A single step may rightly have the rate 0, as the first of a warm-up does."""
    steps = [step for step in ([0, *steps] if len(steps) == 1 else steps) if step <= exposure.reach]
    trained = np.diff(exposure.clock(steps)) > 0
    idle = np.flatnonzero(~trained & (np.diff(steps) > 1))
    if len(idle) and not trained.any():
        raise InputError(
            f"{exposure.origin} gives no training from step {steps[0]} to {steps[-1]}, in {exposure.unit}. Correct "
            "that column or delete it: its numbers may have been rounded, or be those of frozen parameters"
        )
    if len(idle):
        since, until = steps[idle[0] : idle[0] + 2]
        logger.warning("%s gives no training between checkpoints %d and %d.", exposure.origin, since, until)


def _recorded(first: Checkpoint) -> Exposure | None:
    path = Path(first.location).parent / RECORDED_NAME
    numbered_by_trainer = not first.on_hub and Path(first.location).name == f"checkpoint-{first.step}"
    return read_exposure(path) if numbered_by_trainer and path.is_file() else None


def _published(first: Checkpoint) -> Exposure | None:
    """Pythia's rate rises linearly, and then falls along a cosine towards 0 until it is a tenth of its peak.

    As in GPT-NeoX 1.0, the cosine's length is that of the whole training, with the warm-up not taken off.
    """
    match = _PYTHIA.fullmatch(first.location)
    peak_rate = _PYTHIA_PEAK_RATES.get(match[1].lower()) if match else None
    if peak_rate is None or first.revision != f"step{first.step}":
        return None
    steps = np.arange(1.0, _PYTHIA_STEPS + 1)
    cosine = np.maximum(0.5 + 0.5 * np.cos(np.pi * (steps - _PYTHIA_WARM_UP) / _PYTHIA_STEPS), 0.1)
    rates = peak_rate * np.where(steps < _PYTHIA_WARM_UP, steps / _PYTHIA_WARM_UP, cosine)
    table = pd.DataFrame({"step": steps, "tokens": steps * _PYTHIA_TOKENS_PER_STEP, "learning_rate": rates})
    return Exposure(table, "Pythia's schedule")


def _state_file(checkpoint: Checkpoint) -> Path | None:
    path = Path(checkpoint.location) / "trainer_state.json"
    return path if not checkpoint.on_hub and path.is_file() else None
