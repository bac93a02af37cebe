"""The intervene stage: screen and ablate at every checkpoint, for every task."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from crosscoders.dictionary import fit_readout
from crosscoders.tensors import reciprocal, spread_evenly
from tdyn.causal.ablation import CheckpointDecoders
from tdyn.causal.measure import measure_task
from tdyn.causal.tasks import Task
from tdyn.config.schema import Config
from tdyn.digest import digest
from tdyn.inputs.probe.domains import domain_features
from tdyn.model.activations import Activations, ModelActivations
from tdyn.run_folder.fit_files import StoredFit
from tdyn.run_folder.table_files import load_table, save_tables
from tdyn.run_folder.token_latents import TokenLatents
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext

_READOUT_TOKENS = 49_152
"""More would sharpen the readout, at a cost that is paid again at every checkpoint."""


def intervene_series(context: StageContext, source: ModelActivations, tasks: list[Task]) -> None:
    store, fit = context.store, StoredFit(context.store)
    pieces = fingerprints.interventions(context, tasks, source)
    store.mark_current(*pieces)
    missing = [index for index, piece in enumerate(pieces) if not store.holds(piece)]
    # The last goes first: the components that matter there are followed back, so that they can have an onset.
    last = len(pieces) - 1
    for indices in [index for index in missing if index == last], [index for index in missing[::-1] if index != last]:
        for index in source.each(context.group.share(indices), "Intervening"):
            followed = {}
            if index != last:
                final = load_table(store.folder / pieces[last].name, "coverage")
                followed = final.groupby("task")["component"].agg(list).to_dict()
            with store.writing(pieces[index]) as folder:
                save_tables(folder, _intervene(source, context.config, tasks, fit, index, followed))
    context.group.wait()


def _intervene(
    source: ModelActivations,
    config: Config,
    tasks: list[Task],
    fit: StoredFit,
    index: int,
    followed: dict[str, list[str]],
) -> dict[str, pd.DataFrame]:
    """Measure one checkpoint. Each table has the rows of every task."""
    step, by_task = source.steps[index], {}
    own_features = domain_features(fit.code.token_latents.domain_shares)
    decoders = checkpoint_decoders(source, fit, index, tasks)
    with source.hooked(index) as hooked:
        for task in source.workspace.progress(tasks, f"Ablating step {step}"):
            features = np.flatnonzero(own_features.get(task.config.domain, []))
            seed = int(digest([config.seed, step, task.name])[:8], 16)
            by_task[task.name, step] = measure_task(
                hooked, decoders, task, features, followed.get(task.name, []), config.intervene, seed
            )
    keys = ["task", "step"]
    return {
        name: pd.concat({key: tables[name] for key, tables in by_task.items()}, names=keys).reset_index(keys)
        for name in by_task[tasks[0].name, step]
    }


def checkpoint_decoders(source: Activations, fit: StoredFit, index: int, tasks: Sequence[Task]) -> CheckpointDecoders:
    """Load one checkpoint's part of the fit, and fit its readout on documents that none of the tasks takes."""
    step, device = source.steps[index], source.workspace.device
    mean, scale = (torch.from_numpy(array).to(device) for array in fit.mean_and_scale(step))
    inverse_scale = source.layout.spread(reciprocal(scale))
    writes, codes = _readout_sample(source, fit.code.token_latents, index, tasks)
    directions = [fit.directions(step, name, residual=False) for name in source.layout.names]
    decoders = torch.from_numpy(np.concatenate(directions, axis=1)).to(device)
    readout = fit_readout(writes.sub_(mean).mul_(inverse_scale), codes, decoders * inverse_scale, fit.settings.active)
    return CheckpointDecoders(mean, inverse_scale, decoders, fit.mask(step), readout)


def _readout_sample(
    source: Activations, code: TokenLatents, index: int, tasks: Sequence[Task]
) -> tuple[Float[Tensor, "token width"], csr_array]:
    """Read a checkpoint's writes, and the shared code, on the free tokens of some evenly spread spans."""
    reserved = [document for task in tasks for document in task.documents]
    free = ((code.table["fold"] != EXCLUDED) & ~code.table["document"].isin(reserved)).to_numpy()
    if not free.any():
        raise InputError("the tasks use every document, which leaves none to fit the readout on: give more text")
    spans = [span for span in source.spans if free[span].any()]
    affordable = source.workspace.budget // (16 * (source.layout.width + code.values.shape[1]))
    wanted = math.ceil(len(spans) * min(_READOUT_TOKENS, affordable) / free.sum())
    spans = [spans[at] for at in spread_evenly(len(spans), wanted)]
    rows = [np.flatnonzero(free[span]) for span in spans]
    writes = torch.cat([chunk[taken] for chunk, taken in zip(source.read(index, spans), rows, strict=True)])
    return writes, code.values[np.concatenate([taken + span.start for span, taken in zip(spans, rows, strict=True)])]
