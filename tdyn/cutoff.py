"""The world as it was at a cutoff, and the forecast stage. No later checkpoint is opened here."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.numpy import save_file

from crosscoders import InputError
from crosscoders.fitting import Code, learn_code, measure_strengths
from crosscoders.folds import EXCLUDED
from tdyn.config import Config, ForecastConfig
from tdyn.digest import digest
from tdyn.domains import domain_shares
from tdyn.exposure import Exposure
from tdyn.extract import extract
from tdyn.fit import choose_settings, code_inputs, fit_inputs, load_code, save_code
from tdyn.forecast import MEMORY, TRANSITIONS, History, Plan, can_learn, default
from tdyn.results import Run
from tdyn.sources import Activations
from tdyn.store import Store, write_json


@dataclass(frozen=True)
class Cutoff:
    code: Code
    history: History
    threshold: float
    domains: list[str]

    def plan(self, exposure: Exposure, step: int, horizon: int) -> Plan:
        return Plan(horizon, exposure.clock([step])[0], exposure.clock_by_domain([step], self.domains)[0])


def _fit_serves(source: Activations, config: Config, exposure: Exposure, store: Store, count: int) -> bool:
    return count == len(source.steps) and store.reuse("fit", fit_inputs(source, config, exposure))


def look_back(
    source: Activations, config: Config, exposure: Exposure, store: Store, count: int, horizon: int
) -> Cutoff:
    """Fit a code to the first `count` checkpoints, and measure enough of their history for the horizon."""
    settings = choose_settings(source, config)
    window = range(count)[-(TRANSITIONS + MEMORY + horizon) :]
    if _fit_serves(source, config, exposure, store, count):
        run = Run(store.folder)
        code = load_code(run)
        strength, error = run.strength.values[window], run.strength_error.values[window]
    else:
        surveys = extract(source, store, count)
        clock = torch.from_numpy(exposure.clock(source.steps[:count]))
        code = learn_code(source, surveys, source.folds, clock, settings, config.seed, source.workspace)
        measured = measure_strengths(source, {index: surveys[index] for index in window}, code, source.workspace)
        strength, error = measured.value.numpy(), measured.error.numpy()
    kept = np.flatnonzero(code.folds != EXCLUDED)
    shares = domain_shares(code.values[kept], source.table.iloc[kept])
    steps, domains = [source.steps[index] for index in window], list(shares.columns)
    history = History(
        strength=strength / settings.threshold,
        error=error / settings.threshold,
        firing_rate=np.bincount(code.values.indices, minlength=settings.features) / len(kept),
        domain_shares=shares.to_numpy(float),
        clock=exposure.clock(steps),
        clock_by_domain=exposure.clock_by_domain(steps, domains),
    )
    return Cutoff(code, history, settings.threshold, domains)


def choose_targets(steps: list[int], wanted: ForecastConfig) -> tuple[int, dict[int, int]]:
    """How many checkpoints the forecast may read, and the horizon of each step to forecast."""
    past = [step for step in steps if wanted.until is None or step <= wanted.until]
    if len(past) < 2:
        raise InputError(f"a forecast needs two checkpoints up to its cutoff, and there are {len(past)}")
    horizons = {}
    for target in sorted(set(wanted.steps or [2 * past[-1] - past[-2]])):
        if target <= past[-1]:
            raise InputError(f"forecast.steps has {target}, not after the cutoff {past[-1]}: set forecast.until")
        horizons[target] = _horizon(past, target)
        if horizons[target] >= len(past):
            raise InputError(
                f"step {target} is about {horizons[target]} checkpoints past the cutoff {past[-1]}, but the history "
                f"spans only {len(past) - 1}: forecast a nearer step"
            )
    return len(past), horizons


def _horizon(past: list[int], target: int) -> int:
    """Checkpoints from the cutoff to the target, were they to go on evenly or geometrically spaced."""
    gaps = np.diff(past[-4:])
    if len(gaps) == 3 and (gaps[1:] > 1.1 * gaps[:-1]).all():
        return max(round(math.log(target / past[-1], past[-1] / past[-2])), 1)
    return max(round((target - past[-1]) / gaps[-1]), 1)


def forecast_series(source: Activations, config: Config, exposure: Exposure, store: Store) -> None:
    count, horizons = choose_targets(source.steps, config.forecast)
    asked = [source.steps[count - 1], horizons, [exposure.at(step) for step in horizons]]
    inputs = code_inputs(source, config, exposure, count) | {"forecast": digest(asked)}
    if shares_fit := _fit_serves(source, config, exposure, store, count):
        inputs |= store.fit_identity()
    extract(source, store, count)
    if store.reuse("forecast", inputs):
        return
    with store.writing("forecast", inputs) as folder:
        cutoff = look_back(source, config, exposure, store, count, max(horizons.values()))
        plans = [cutoff.plan(exposure, step, horizon) for step, horizon in horizons.items()]
        probability = np.stack([default(cutoff.history, plan) for plan in plans]) * (cutoff.history.firing_rate > 0)
        arrays = {"probability": probability, "strength": cutoff.history.strength[-1] * cutoff.threshold}
        save_file({name: array.astype(np.float32) for name, array in arrays.items()}, folder / "arrays.safetensors")
        save_code(folder, source, cutoff.code)
        about = {"cutoff": source.steps[count - 1], "threshold": cutoff.threshold, "exposure": exposure.unit}
        about |= {"shares_fit": shares_fit, "learned": can_learn(cutoff.history, plans[0])}
        write_json(folder / "forecast.json", about | {"steps": list(horizons), "components": source.layout.names})
