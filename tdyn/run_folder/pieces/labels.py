"""The labels on disk: a piece for the features, and one for each checkpoint."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Integer
from safetensors import safe_open
from safetensors.numpy import save_file

from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.tables import load_table

WHOLE_PROBE = ""
"""Among the texts on which roles are measured, this is the one that is no single domain."""
_ATTENTION, _DOMAIN_ROLES = "attention.safetensors", "domain-roles"


def role_tables(roles: xr.DataArray) -> dict[str, pd.DataFrame]:
    """Make the tables of one checkpoint's roles, which have the axes (text, component, view)."""
    whole = pd.DataFrame(roles.sel(text=WHOLE_PROBE).values, columns=roles["view"].values.tolist())
    return {"roles": whole, _DOMAIN_ROLES: roles.drop_sel(text=WHOLE_PROBE).to_dataframe("role").reset_index()}


def save_attention(folder: Path, distances: Mapping[str, Integer[np.ndarray, " token"]]) -> None:
    """Save how far back each head attends from each token."""
    save_file(dict(distances), folder / _ATTENTION)


class StoredLabels:
    """The published `pieces` of a fit's labels. A step whose checkpoint was gone when they were made has none."""

    def __init__(self, fit: StoredFit, pieces: Collection[str]) -> None:
        self._fit = fit
        self._features = fit.folder.parent / names.FEATURE_LABELS
        of_steps = {step: names.at_step(names.LABELS, step) for step in fit.steps}
        self._steps = {step: fit.folder.parent / name for step, name in of_steps.items() if name in pieces}

    @property
    def labels(self) -> pd.DataFrame:
        return load_table(self._features, "labels")

    @property
    def attention_scores(self) -> pd.DataFrame:
        """A step that was added to the fit has its own, and the last of those counts."""
        pieces = [piece for piece in (self._features, *self._steps.values()) if (piece / "heads.parquet").is_file()]
        return load_table(pieces[-1], "heads").set_index("head")

    def attention(self, heads: Collection[str] | None = None) -> dict[str, Integer[np.ndarray, " token"]]:
        """Load what `save_attention` saved, for these heads or for all. It is empty where there was no model."""
        with safe_open(self._features / _ATTENTION, "np") as file:
            saved = set(file.keys()).intersection(self._fit.layout.names if heads is None else heads)
            return {head: file.get_tensor(head) for head in self._fit.layout.names if head in saved}

    @property
    def roles(self) -> xr.DataArray:
        """The axes are (step, component, view), and a step without a piece is NaN."""
        tables = [load_table(piece, "roles") for piece in self._steps.values()]
        axes = {"step": list(self._steps), "component": self._fit.layout.names, "view": list(tables[0])}
        return xr.DataArray(np.stack(tables), list(axes.items()), name="roles").reindex(step=self._fit.steps)

    @property
    def roles_by_text(self) -> xr.DataArray:
        """The axes are (step, text, component, view), for the steps that have a piece. The first text is the whole."""
        whole = self.roles.sel(step=list(self._steps)).expand_dims(text=[WHOLE_PROBE], axis=1)
        if not all((piece / f"{_DOMAIN_ROLES}.parquet").is_file() for piece in self._steps.values()):
            return whole
        tables = [load_table(piece, _DOMAIN_ROLES) for piece in self._steps.values()]
        texts = tables[0]["text"].unique().tolist()
        by_domain = np.reshape([table["role"] for table in tables], (len(tables), len(texts), *whole.shape[2:]))
        axes = {axis: whole[axis].values for axis in whole.dims} | {"text": [WHOLE_PROBE, *texts]}
        return xr.DataArray(np.concatenate([whole.values, by_domain], 1, dtype=whole.dtype), list(axes.items()))

    @property
    def phrases(self) -> pd.DataFrame:
        return load_table(self._features, "phrases")

    @property
    def surprisal(self) -> pd.DataFrame:
        """It has a row for each of `phrases`, and a column for each step at which a model was run on them."""
        measured = {step: piece for step, piece in self._steps.items() if (piece / "phrases.parquet").is_file()}
        return pd.DataFrame({step: load_table(piece, "phrases")["surprisal"] for step, piece in measured.items()})

    def promoted(self, step: int) -> pd.Series:
        """Give each feature that is held at the step the tokens that it promotes there, where those are known."""
        if step not in self._steps or not (self._steps[step] / "promoted.parquet").is_file():
            return pd.Series(dtype=object)
        return load_table(self._steps[step], "promoted").groupby("feature")["token"].agg(tuple)
