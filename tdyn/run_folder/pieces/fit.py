"""The fit on disk. Later stages read it through `StoredFit`, as does the user's `Run`."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from safetensors import safe_open
from safetensors.numpy import load_file
from safetensors.torch import save_file
from torch import Tensor

from crosscoders import Layout, Settings
from crosscoders.data import ActivationStats
from crosscoders.fitting import Solution
from crosscoders.presence import to_mask
from crosscoders.strength import Measurements, Strength, fvu_by_component
from tdyn.files import link_or_copy, read_json, write_json
from tdyn.run_folder import names
from tdyn.run_folder.pieces.code import StoredCode
from tdyn.run_folder.pieces.extraction import StoredExtraction
from tdyn.run_folder.store import Store

_ABOUT, _ARRAYS = "fit.json", "arrays.safetensors"
_CLOCKS, _EXPOSURE, _PROMOTED = "clocks.parquet", "exposure.parquet", "promoted.parquet"


class FitTables(NamedTuple):
    """`StoredFit` describes each."""

    clocks: pd.DataFrame
    exposure: pd.DataFrame
    promoted: pd.DataFrame | None


def _decoders_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.safetensors"


def save_decoders(
    folder: Path,
    step: int,
    layout: Layout,
    bases: Mapping[str, Float[Tensor, "_coordinate d_model"]],
    unmasked: Float[Tensor, "feature width"],
    masked: Float[Tensor, "feature width"],
) -> None:
    """Of the masked decoders, only the rows of present edges are kept."""
    tensors = {f"{name}/basis": basis for name, basis in bases.items()}
    for name, columns in zip(layout.names, layout.columns, strict=True):
        held = masked[:, columns].any(1)
        tensors |= {f"{name}/unmasked": unmasked[:, columns], f"{name}/held": held}
        tensors[f"{name}/masked_rows"] = masked[held, columns]
    tensors = {name: part.cpu().clone(memory_format=torch.contiguous_format) for name, part in tensors.items()}
    save_file(tensors, _decoders_file(folder, step))


def load_directions(
    folder: Path, step: int, component: str, *, masked: bool = True, residual: bool = True
) -> Float[np.ndarray, "feature width"]:
    """Load one component's v. With `residual`, it is in the stream's coordinates if the component has a basis."""
    with safe_open(_decoders_file(folder, step), "np") as file:
        if masked:
            held, rows = (file.get_tensor(f"{component}/{name}") for name in ("held", "masked_rows"))
            decoders = np.zeros((len(held), rows.shape[1]), rows.dtype)
            decoders[held] = rows
        else:
            decoders = file.get_tensor(f"{component}/unmasked")
        if residual and f"{component}/basis" in set(file.keys()):
            return decoders @ file.get_tensor(f"{component}/basis")
        return decoders


def save_fit(folder: Path, fit: Solution, about: dict[str, Any], tables: FitTables) -> None:
    """Save all but the decoders. `about` is what the solution itself does not know, such as the steps."""
    arrays = _by_step(fit) | {"code_mean": fit.code_mean}
    _save(folder, arrays, about | _describe(fit), tables)


def save_extended_fit(
    folder: Path, stored: "StoredFit", fit: Solution, about: dict[str, Any], tables: FitTables
) -> None:
    """Save the stored fit unchanged, followed by the later steps of one that was solved with the same code."""
    later = slice(sum(step <= stored.steps[-1] for step in about["steps"]), None)
    arrays = {name: torch.from_numpy(array) for name, array in stored.arrays.items()}
    arrays |= {name: torch.cat([arrays[name], array[later]]) for name, array in _by_step(fit).items()}
    for step in stored.steps:
        link_or_copy(_decoders_file(stored.folder, step), _decoders_file(folder, step))
    by_step = {name: stored.about[name] + about[name][later] for name in ("steps", "precision")}
    by_step["limited"] = _extend_limited(stored, _describe(fit)["limited"], later)
    exposure = {name: about[name] for name in ("exposure", "exposure_source")}  # all the clocks are written anew
    _save(folder, arrays, stored.about | by_step | exposure | {"features_until": stored.features_until}, tables)


def _extend_limited(stored: "StoredFit", new: dict[str, Any], later: slice) -> dict[str, Any]:
    """Join the counts of limited writes. A component that is not listed has none, nor has a fit from 0.4.0."""
    none_before, none_later = [0] * len(stored.steps), [0] * len(new["tokens"])
    old = stored.about.get("limited", {"tokens": none_before, "components": {}})
    components = {
        name: old["components"].get(name, none_before) + new["components"].get(name, none_later)[later]
        for name in old["components"] | new["components"]
    }
    return {"tokens": old["tokens"] + new["tokens"][later], "components": components}


def _by_step(fit: Solution) -> dict[str, Float[Tensor, "step ..."]]:
    return {
        "presence": fit.presence.probability,
        "strength": fit.strength.value,
        "strength_error": fit.strength.error,
        "turn": fit.direction_change,
        "mean": fit.mean,
        "scale": fit.scale,
        "variance": fit.variance,
        "error": fit.error,
        "masked_error": fit.masked_error,
    }


def _save(folder: Path, arrays: dict[str, Tensor], about: dict[str, Any], tables: FitTables) -> None:
    save_file({name: array.clone() for name, array in arrays.items()}, folder / _ARRAYS)
    tables.clocks.to_parquet(folder / _CLOCKS)
    tables.exposure.to_parquet(folder / _EXPOSURE)
    if tables.promoted is not None:
        tables.promoted.to_parquet(folder / _PROMOTED)
    write_json(folder / _ABOUT, about)


def _describe(fit: Solution) -> dict[str, Any]:
    weights = {name: getattr(fit.presence, name) for name in ("power", "tilt", "warp", "overlap")}
    limited = {
        name: counts for name, counts in zip(fit.layout.names, fit.limited.T.tolist(), strict=True) if any(counts)
    }
    return {
        "limited": {"tokens": fit.limited_tokens.tolist(), "components": limited},
        "components": {component.name: component.width for component in fit.layout.components},
        "settings": asdict(fit.settings),
        "prior": fit.presence.prior.describe(fit.layout) | weights,
        "unidentified": [asdict(group) for group in fit.unidentified],
    }


class StoredFit:
    """The fit that the folder holds. The store says whether it is published, and which inputs it was made from."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.folder, self.code = store.folder / names.FIT, StoredCode(store)

    @classmethod
    def published_in(cls, store: Store) -> "StoredFit":
        if not store.published(names.FIT):
            raise store.missing(names.FIT)
        return cls(store)

    @cached_property
    def about(self) -> dict[str, Any]:
        return read_json(self.folder / _ABOUT)

    @property
    def steps(self) -> list[int]:
        return self.about["steps"]

    @property
    def features_until(self) -> int:
        """The code was learned from the steps up to this one. Later ones were added to the fit."""
        return self.about.get("features_until", self.steps[-1])

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.about["components"])

    @property
    def settings(self) -> Settings:
        return Settings(**self.about["settings"])

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """These are the arrays that `save_fit` names, without any steps that were added after `about` was read."""
        arrays, count = load_file(self.folder / _ARRAYS), len(self.steps)
        return {name: array if name == "code_mean" else array[:count] for name, array in arrays.items()}

    def mask(self, step: int) -> Bool[np.ndarray, "component feature"]:
        return to_mask(self.arrays["presence"][self.steps.index(step)])

    def stats(self, step: int) -> ActivationStats:
        """Give the statistics by which the fit limited this checkpoint's outlying writes."""
        return StoredExtraction(self._store, step).stats

    def mean_and_scale(self, step: int) -> tuple[Float[np.ndarray, " width"], Float[np.ndarray, " component"]]:
        """Give the mean in `layout`'s columns, and each component's standard deviation per dimension."""
        index = self.steps.index(step)
        return self.arrays["mean"][index], self.arrays["scale"][index]

    def directions(
        self, step: int, component: str, *, masked: bool = True, residual: bool = True
    ) -> Float[np.ndarray, "feature width"]:
        return load_directions(self.folder, step, component, masked=masked, residual=residual)

    @property
    def measurements(self) -> Measurements:
        """The halves of the documents are not stored, so the split-half deviation is NaN."""
        arrays = {name: torch.from_numpy(array) for name, array in self.arrays.items()}
        strength = Strength(
            arrays["strength"], arrays["strength_error"], torch.tensor(torch.nan).expand_as(arrays["strength"])
        )
        return Measurements(strength, arrays["turn"], fvu_by_component(arrays["error"], arrays["variance"]))

    @property
    def clocks(self) -> pd.DataFrame:
        """`Exposure.clocks` at the fit's steps."""
        return pd.read_parquet(self.folder / _CLOCKS)

    @property
    def exposure(self) -> pd.DataFrame:
        """`Exposure.course` up to the last step."""
        return pd.read_parquet(self.folder / _EXPOSURE)

    @property
    def promoted(self) -> pd.DataFrame:
        """It is empty where there is no model."""
        path = self.folder / _PROMOTED
        return (
            pd.read_parquet(path) if path.is_file() else pd.DataFrame(columns=["feature", "token_id", "token", "score"])
        )
