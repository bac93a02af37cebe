"""The fit stage: the masked dictionary of the whole series, written to the run folder."""

from dataclasses import asdict
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from scipy.sparse import save_npz

from crosscoders import Fit, InputError, Settings, fit_source
from crosscoders.fitting import Code
from crosscoders.folds import EXCLUDED
from crosscoders.gauge import Readings
from crosscoders.priors import Family
from crosscoders.strength import Strength
from crosscoders.survey import reciprocal
from crosscoders.workspace import GB
from tdyn.code_view import CodeView
from tdyn.config import Config
from tdyn.digest import digest
from tdyn.extract import extract, load_bases
from tdyn.forecast.history import History, feature_exposure
from tdyn.histories import feature_shares, make_history, training_domains
from tdyn.results import Run
from tdyn.schedules import Schedule
from tdyn.sources import Activations
from tdyn.store import Store, write_json


def choose_settings(source: Activations, config: Config) -> Settings:
    given = config.dictionary.model_dump(exclude_none=True)
    settings = Settings.suited_to(int((source.folds != EXCLUDED).sum()), source.layout.width, **given)
    needed, budget = settings.least_memory(source.layout.width) / GB, source.workspace.budget / GB
    if needed > budget:
        raise InputError(
            f"{settings.features:,} features on components {source.layout.width:,} wide need {needed:.3g} GB, and "
            f"budget.memory is {budget:.3g}: raise it, or choose fewer components.layers or dictionary.features"
        )
    return settings


def code_inputs(source: Activations, config: Config, schedule: Schedule, count: int) -> dict[str, str]:
    """What any result rests on that uses a code of the first `count` checkpoints."""
    steps = source.steps[:count]
    schedule.as_of(count)  # refuses a table that ends too soon
    # By step, so that a checkpoint slipped in earlier counts as a change, and rows added to the plan do not.
    pasts = {f"past of {step}": digest([steps[:end], schedule.identity(end)]) for end, step in enumerate(steps)}
    dictionary = digest([asdict(choose_settings(source, config)), config.seed])
    return source.inputs(range(count)) | pasts | {"dictionary": dictionary}


def fit_inputs(source: Activations, config: Config, schedule: Schedule) -> dict[str, str]:
    own = {"steps": digest(source.steps), "prior": digest(config.prior.model_dump())}
    return code_inputs(source, config, schedule, len(source.steps)) | own


def fit_series(source: Activations, config: Config, schedule: Schedule, store: Store) -> None:
    inputs, exposure = fit_inputs(source, config, schedule), schedule.as_of(len(source.steps))
    surveys = extract(source, store, len(source.steps))
    if store.reuse("fit", inputs):
        return
    with store.writing("fit", inputs) as folder:
        clocks = exposure.clocks(source.steps, training_domains(source.table, exposure))
        fit = fit_source(
            source,
            surveys,
            source.folds,
            torch.from_numpy(exposure.clock(source.steps)),
            choose_settings(source, config),
            prior=Family(**config.prior.model_dump()),
            feature_exposure=lambda code: _feature_exposure(code, source, clocks),
            seed=config.seed,
            workspace=source.workspace,
        )
        save_code(folder, source, fit.code)
        _save_fit(folder, source, fit, store)
        clocks.to_parquet(folder / "clocks.parquet")
        write_json(
            folder / "fit.json",
            {
                "steps": source.steps,
                "components": {component.name: component.width for component in fit.layout.components},
                "settings": asdict(fit.settings),
                "prior": fit.presence.prior.describe(fit.layout)
                | {name: getattr(fit.presence, name) for name in ("power", "tilt", "warp", "overlap")},
                "exposure": exposure.unit,
                "exposure_source": exposure.origin,
                "unidentified": [asdict(each) for each in fit.unidentified],
                "sinks": int((fit.code.folds != source.folds).sum()),
            },
        )


def _feature_exposure(code: Code, source: Activations, clocks: pd.DataFrame) -> torch.Tensor:
    shares, values = feature_shares(code, source.table, clocks), clocks.to_numpy()
    return torch.from_numpy(feature_exposure(shares, values[:, 0], values[:, 1:]))


def save_code(folder: Path, source: Activations, code: Code) -> None:
    source.table.assign(fold=code.folds.numpy()).to_parquet(folder / "tokens.parquet")
    save_npz(folder / "codes.npz", code.values, compressed=False)


def load_code(saved: CodeView) -> Code:
    return Code(saved.values, torch.tensor(saved.table["fold"].to_numpy()))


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


def _save_fit(folder: Path, source: Activations, fit: Fit, store: Store) -> None:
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
    for index, step in enumerate(source.steps):
        tensors = {f"{name}/basis": basis for name, basis in load_bases(source, store, index).items()}
        for name, columns in zip(fit.layout.names, fit.layout.columns, strict=True):
            tensors[f"{name}/unmasked"] = fit.decoders[index, :, columns]
            tensors[f"{name}/masked"] = fit.masked_decoders[index, :, columns]
        tensors = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
        save_file(tensors, folder / f"step-{step}.safetensors")
