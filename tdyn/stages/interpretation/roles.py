"""Measuring a checkpoint's roles, as the fit and every forecast do."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Integer

from crosscoders.data import EXCLUDED, ActivationStats
from tdyn.causal.tasks.task import default_domains
from tdyn.interpret.roles import RoleMeter
from tdyn.interpret.views import Views
from tdyn.model.activations import Activations
from tdyn.run_folder.pieces.labels import WHOLE_PROBE
from tdyn.stages.readout import choose_tokens, read_tokens


class RoleReader:
    """It measures every checkpoint on the same tokens: on all of them, and on those of each large domain alone."""

    def __init__(self, source: Activations, views: Views, folds: Integer[np.ndarray, " token"]) -> None:
        self._source = source
        self._views = [view.name for view in views.shared]
        self._chosen = choose_tokens(folds != EXCLUDED, source.context, width=0)
        domains = default_domains(source.table)
        texts = {domain: (source.table["domain"] == domain).to_numpy() & self._chosen for domain in domains}
        self._texts = {domain: tokens for domain, tokens in texts.items() if 0 < tokens.sum() < self._chosen.sum()}
        self._meters = {
            text: RoleMeter(views.shared, folds, tokens, source.workspace.device)
            for text, tokens in ({WHOLE_PROBE: self._chosen} | self._texts).items()
        }
        self._writes = source.workspace.zeros(int(self._chosen.sum()), source.layout.width)

    def measure(self, index: int, stats: ActivationStats) -> xr.DataArray:
        """The axes are (text, component, view). The first text is the whole probe."""
        layout, filled = self._source.layout, 0
        for chunk in read_tokens(self._source, index, self._chosen):
            self._writes[filled : filled + len(chunk)] = stats.limit(chunk, layout)
            filled += len(chunk)
        rows = {text: torch.from_numpy(np.flatnonzero(tokens[self._chosen])) for text, tokens in self._texts.items()}
        roles = torch.stack(
            [meter.measure(self._writes, layout, rows.get(text)) for text, meter in self._meters.items()]
        )
        axes = {"text": list(self._meters), "component": layout.names, "view": self._views}
        return xr.DataArray((roles * (stats.scale > 0)[:, None]).numpy(), list(axes.items()))

    def measure_series(self, indices: Sequence[int], series_stats: Sequence[ActivationStats]) -> xr.DataArray:
        """The axes are (step, text, component, view)."""
        measured = [self.measure(index, stats) for index, stats in zip(indices, series_stats, strict=True)]
        return xr.concat(measured, "step").assign_coords(step=[self._source.steps[index] for index in indices])
