"""The fit stage: the masked dictionary of the whole series, written to the run folder."""

from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors.torch import load_file, save_file

from crosscoders import InputError, Settings
from crosscoders.fitting import Code, Solution, solve
from crosscoders.folds import EXCLUDED
from crosscoders.gauge import Readings
from crosscoders.priors import Family
from crosscoders.strength import Strength
from crosscoders.survey import reciprocal
from crosscoders.team import Team
from crosscoders.workspace import GB
from tdyn.config import Config
from tdyn.digest import digest
from tdyn.extract import extract, load_bases, precisions
from tdyn.forecast.history import History, feature_exposure
from tdyn.histories import feature_shares, make_history, training_domains
from tdyn.limits import within_limit
from tdyn.promotion import promoted_tokens
from tdyn.results import Run, read_directions
from tdyn.schedules import Schedule
from tdyn.shared_code import borrow_shared_code, learn_shared_code, lent_settings, load_code, load_shared_code
from tdyn.sources import Activations, ModelActivations
from tdyn.store import Store, write_json


def choose_settings(source: Activations, config: Config) -> Settings:
    given = config.dictionary.model_dump(exclude_none=True)
    if config.features_of:
        lent = lent_settings(config.features_of, source)
        for name in given.keys() & {"features", "active"}:
            if given[name] != lent[name]:
                raise InputError(f"dictionary.{name} is {given[name]}, but {config.features_of} has {lent[name]}")
        given = lent | given
    settings = Settings.suited_to(int((source.folds != EXCLUDED).sum()), source.layout.width, **given)
    edges = len(source.steps) * len(source.layout.names) * settings.features
    within_limit("checkpoints × components × features", edges, "the job")
    needed, budget = settings.least_memory(source.layout.width) / GB, source.workspace.budget / GB
    if needed > budget:
        raise InputError(
            f"{settings.features:,} features on components {source.layout.width:,} wide need {needed:.3g} GB, and "
            f"budget.memory is {budget:.3g}: raise it, or choose fewer components.layers or dictionary.features"
        )
    return settings


def code_inputs(source: Activations, config: Config, schedule: Schedule, count: int) -> dict[str, str]:
    """What any result rests on that uses a code of the first `count` checkpoints, at the config's threshold."""
    steps = source.steps[:count]
    schedule.as_of(count)  # refuses a table that ends too soon
    # By step, so that a checkpoint slipped in earlier counts as a change, and rows added to the plan do not.
    pasts = {f"past of {step}": digest([steps[:end], schedule.identity(end)]) for end, step in enumerate(steps)}
    dictionary = digest([asdict(choose_settings(source, config)), config.seed])
    return source.inputs(range(count)) | pasts | {"dictionary": dictionary}


def series_inputs(source: Activations, config: Config, schedule: Schedule, store: Store) -> dict[str, str]:
    """What any result rests on that uses the whole series' code."""
    inputs = code_inputs(source, config, schedule, len(source.steps))
    return inputs | {"steps": digest(source.steps)} | store.identity("code")


def fit_inputs(source: Activations, config: Config, schedule: Schedule, store: Store) -> dict[str, str]:
    return series_inputs(source, config, schedule, store) | {"prior": digest(config.prior.model_dump())}


def prior_family(config: Config) -> Family:
    return Family(**config.prior.model_dump())


def fit_series(source: Activations, config: Config, schedule: Schedule, store: Store, team: Team) -> None:
    settings, exposure = choose_settings(source, config), schedule.as_of(len(source.steps))
    clock = torch.from_numpy(exposure.clock(source.steps))
    surveys = extract(source, store, len(source.steps), team)
    if team.leads and config.features_of:
        borrow_shared_code(config.features_of, source, surveys, store)
    elif team.leads:
        learn_shared_code(source, settings, config.seed, surveys, clock, store)
    team.wait()
    inputs = fit_inputs(source, config, schedule, store)
    finished = store.reuse("fit", inputs)
    team.wait()
    if finished:
        return
    code = load_shared_code(store)
    clocks = exposure.clocks(source.steps, training_domains(source.table, exposure))
    by_feature = _feature_exposure(code, source, clocks) if config.prior.dynamics == "sticky" else None
    with store.writing("fit", inputs) if team.leads else nullcontext(store.scratch) as folder:
        keep, prior = partial(_save_decoders, folder, source, store), prior_family(config)
        fit = solve(
            source, surveys, code, clock, settings, prior, by_feature, config.seed, source.workspace, keep, team
        )
        if fit:
            _save_arrays(folder, fit)
            clocks.to_parquet(folder / "clocks.parquet")
            exposure.course(source.steps).to_parquet(folder / "exposure.parquet")
            if isinstance(source, ModelActivations):
                last = partial(read_directions, folder / f"step-{source.steps[-1]}.safetensors")
                promoted_tokens(source, len(surveys) - 1, last).to_parquet(folder / "promoted.parquet")
            about: dict[str, Any] = {
                "features_of": config.features_of and str(config.features_of),
                "steps": source.steps,
                "exposure": exposure.unit,
                "exposure_source": exposure.origin,
            }
            about |= {"sinks": int((code.folds != source.folds).sum()), "precision": precisions(source, store)}
            write_json(folder / "fit.json", about | _describe(fit))
    team.wait()


def _describe(fit: Solution) -> dict[str, Any]:
    weights = {name: getattr(fit.presence, name) for name in ("power", "tilt", "warp", "overlap")}
    return {
        "components": {component.name: component.width for component in fit.layout.components},
        "settings": asdict(fit.settings),
        "prior": fit.presence.prior.describe(fit.layout) | weights,
        "unidentified": [asdict(each) for each in fit.unidentified],
    }


def _feature_exposure(code: Code, source: Activations, clocks: pd.DataFrame) -> torch.Tensor:
    shares, values = feature_shares(code, source.table, clocks), clocks.to_numpy()
    return torch.from_numpy(feature_exposure(shares, values[:, 0], values[:, 1:]))


def load_history(run: Run) -> History:
    """The whole series, as its fit measured it."""
    code, folder = load_code(run.code), run.folder / "fit"
    arrays = load_file(folder / "arrays.safetensors")
    if "turn" not in arrays:
        raise InputError("its fit is from before tdyn 0.3, and lacks the exposure: run `tdyn fit` on it again")
    strength = Strength(arrays["strength"], arrays["strength_error"], torch.empty(0))
    readings = Readings(strength, arrays["turn"], arrays["error"] * reciprocal(arrays["variance"]))
    threshold, clocks = run.about["settings"]["threshold"], pd.read_parquet(folder / "clocks.parquet")
    return make_history(run.layout, readings, threshold, code, run.code.table, clocks)


def _save_arrays(folder: Path, fit: Solution) -> None:
    arrays = {
        "presence": fit.presence.probability,
        "strength": fit.strength.value,
        "strength_error": fit.strength.error,
        "turn": fit.turn,
        "code_mean": fit.code_mean,
        "mean": fit.mean,
        "scale": fit.scale,
        "variance": fit.variance,
        "error": fit.error,
        "masked_error": fit.masked_error,
    }
    save_file({name: array.clone() for name, array in arrays.items()}, folder / "arrays.safetensors")


def _save_decoders(
    folder: Path, source: Activations, store: Store, index: int, unmasked: torch.Tensor, masked: torch.Tensor
) -> None:
    tensors = {f"{name}/basis": basis for name, basis in load_bases(source, store, index).items()}
    for name, columns in zip(source.layout.names, source.layout.columns, strict=True):
        held = masked[:, columns].any(1)
        tensors |= {f"{name}/unmasked": unmasked[:, columns], f"{name}/held": held}
        tensors[f"{name}/masked_rows"] = masked[held, columns]
    tensors = {name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    save_file(tensors, folder / f"step-{source.steps[index]}.safetensors")
