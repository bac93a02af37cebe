"""The fit stage: the masked dictionary of the whole series, written to the run folder."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders.data import ActivationStats
from crosscoders.dictionary import Latents
from crosscoders.fitting import solve
from tdyn.causal.direct_path import promoted_tokens
from tdyn.forecast.history import feature_exposure
from tdyn.model.activations import Activations, ModelActivations
from tdyn.progress import logger
from tdyn.run_folder import names
from tdyn.run_folder.pieces.code import StoredCode
from tdyn.run_folder.pieces.extraction import StoredExtraction
from tdyn.run_folder.pieces.fit import FitTables, StoredFit, load_directions, save_decoders, save_extended_fit, save_fit
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.history import feature_shares, training_domains
from tdyn.stages.extract import extract_series
from tdyn.stages.fitting.code import make_code
from tdyn.stages.interpretation.labels import label_series


def fit_series(context: StageContext) -> None:
    """Fit the series or, if checkpoints of the stored fit have been deleted, add the later ones to that."""
    store, group = context.store, context.group
    series_stats = extract_series(context)
    stored = StoredFit(store) if fingerprints.continues_fit(context) else None
    group.wait()
    if stored is None:
        context.on_leader(_say_why_not_continued)
        context.on_leader(lambda alone: make_code(alone, series_stats))
    piece = fingerprints.fit(context)
    finished = store.holds(piece)
    group.wait()
    if not finished:
        if stored and group.is_leader:
            logger.warning("Checkpoints of the fit are gone. Its results stay, and later steps get the same features.")
        with store.writing(piece, extends=bool(stored)) if group.is_leader else nullcontext(store.scratch) as folder:
            _solve(context, series_stats, stored, folder)
    context.publish(names.FIT, [names.CODE, names.FIT])
    label_series(context)


def _say_why_not_continued(context: StageContext) -> None:
    store = context.store
    if store.published(names.FIT) and (lacking := set(StoredFit(store).steps) - set(context.source.steps)):
        changed = fingerprints.changed_since_fit(context)
        logger.warning(
            "The series lacks the fitted step %d, and that fit is not continued, because %s.",
            min(lacking),
            f"its {changed[0]} differs" if changed else "this is another choice of checkpoints, or may be another run",
        )


def _solve(context: StageContext, series_stats: list[ActivationStats], stored: StoredFit | None, folder: Path) -> None:
    """Every process measures its share of the checkpoints, and only the leader writes.

    Checkpoints that the `stored` fit already has are measured again only for the prior to see the later ones' past.
    """
    source, config, steps = context.source, context.config, context.source.steps
    code, exposure = StoredCode(context.store).latents, context.schedule.as_of(len(steps))
    domains = training_domains(source.table, exposure)
    clocks = exposure.clocks(steps, domains)
    earlier_steps = stored.steps if stored else []
    later_steps = [step for step in steps if step > max(earlier_steps, default=-1)]
    extractions = [StoredExtraction(context.store, step) for step in steps]

    def keep(index: int, unmasked: Float[Tensor, "feature width"], masked: Float[Tensor, "feature width"]) -> None:
        if steps[index] in later_steps:
            save_decoders(folder, steps[index], source.layout, extractions[index].bases, unmasked, masked)

    fit = solve(
        source,
        series_stats,
        code,
        exposure=context.clock(len(steps)),
        settings=context.settings,
        prior=config.prior.family,
        feature_exposure=_feature_exposure(code, source, clocks) if config.prior.dynamics == "sticky" else None,
        seed=config.seed,
        workspace=source.workspace,
        keep=keep,
        group=context.group,
    )
    if fit is None:
        return
    promoted, model = None, None
    if isinstance(source, ModelActivations):
        with source.hooked(len(steps) - 1) as hooked:
            promoted = promoted_tokens(hooked, source.tokenizer, partial(load_directions, folder, steps[-1]))
            model = f"{hooked.model.config.model_type} with {source.models.parameters:,} parameters"
    about = {
        "model": model,
        "features_of": config.features_of and str(config.features_of),
        "lent_code": fingerprints.lent_code(context),
        "steps": steps,
        "exposure": exposure.unit,
        "exposure_source": exposure.origin,
        "sinks": int((code.folds != source.folds).sum()),
        "precision": [extraction.precision for extraction in extractions],
    }
    all_steps = earlier_steps + later_steps
    tables = FitTables(exposure.clocks(all_steps, domains), exposure.course(all_steps), promoted)
    if stored:
        save_extended_fit(folder, stored, fit, about, tables)
    else:
        save_fit(folder, fit, about, tables)


def _feature_exposure(code: Latents, source: Activations, clocks: pd.DataFrame) -> Float[Tensor, "interval feature"]:
    shares, values = feature_shares(code, source.table, clocks), clocks.to_numpy()
    return torch.from_numpy(feature_exposure(shares, values[:, 0], values[:, 1:]))
