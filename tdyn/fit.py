"""The fit stage: the masked dictionary of the whole series, written to the run folder."""

from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from scipy.sparse import save_npz

from crosscoders import Fit, InputError, Settings, fit_source
from crosscoders.fitting import Code
from crosscoders.folds import EXCLUDED
from crosscoders.workspace import GB
from tdyn.config import Config
from tdyn.digest import digest
from tdyn.exposure import Exposure
from tdyn.extract import extract, load_bases
from tdyn.results import Run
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


def code_inputs(source: Activations, config: Config, exposure: Exposure, count: int) -> dict[str, str]:
    """What any result rests on that uses a code of the first `count` checkpoints."""
    steps = source.steps[:count]
    if config.exposure and steps[-1] > (end := exposure.table["step"].iloc[-1]):
        raise InputError(f"{config.exposure} ends at step {end:g}, before checkpoint {steps[-1]}")
    # By step, so that a checkpoint slipped in earlier counts as a change, and rows added to the plan do not.
    pasts = {f"past of {step}": digest([steps[:end], exposure.at(step)]) for end, step in enumerate(steps)}
    dictionary = digest([asdict(choose_settings(source, config)), config.seed])
    return source.inputs(range(count)) | pasts | {"dictionary": dictionary}


def fit_inputs(source: Activations, config: Config, exposure: Exposure) -> dict[str, str]:
    own = {"steps": digest(source.steps), "prior": digest(config.prior.model_dump())}
    return code_inputs(source, config, exposure, len(source.steps)) | own


def fit_series(source: Activations, config: Config, exposure: Exposure, store: Store) -> None:
    inputs = fit_inputs(source, config, exposure)
    surveys = extract(source, store, len(source.steps))
    if store.reuse("fit", inputs):
        return
    with store.writing("fit", inputs) as folder:
        fit = fit_source(
            source,
            surveys,
            source.folds,
            torch.from_numpy(exposure.clock(source.steps)),
            choose_settings(source, config),
            hierarchy=config.prior.hierarchy,
            seed=config.seed,
            workspace=source.workspace,
        )
        save_code(folder, source, fit.code)
        _save_fit(folder, source, fit, store)
        write_json(
            folder / "fit.json",
            {
                "steps": source.steps,
                "components": {component.name: component.width for component in fit.layout.components},
                "settings": asdict(fit.settings),
                "prior": asdict(fit.presence.prior)
                | {name: getattr(fit.presence, name) for name in ("power", "warp", "overlap")},
                "exposure": exposure.unit,
                "sinks": int((fit.code.folds != source.folds).sum()),
            },
        )


def save_code(folder: Path, source: Activations, code: Code) -> None:
    source.table.assign(fold=code.folds.numpy()).to_parquet(folder / "tokens.parquet")
    save_npz(folder / "codes.npz", code.values, compressed=False)


def load_code(run: Run) -> Code:
    return Code(run.code.values, torch.tensor(run.code.table["fold"].to_numpy()))


def _save_fit(folder: Path, source: Activations, fit: Fit, store: Store) -> None:
    arrays = {
        "presence": fit.presence.probability,
        "strength": fit.strength.value,
        "strength_error": fit.strength.error,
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
