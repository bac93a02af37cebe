"""The end of the fit stage: each feature's label, and at each checkpoint the roles and what is promoted."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from scipy.sparse import csr_array

from tdyn.causal.direct_path import promoted_tokens
from tdyn.interpret.labels import label_features, label_kinds
from tdyn.interpret.phrases import find_phrases, phrase_surprisal
from tdyn.interpret.views import Views
from tdyn.model.activations import Activations, ModelActivations
from tdyn.model.hooked import HookedCheckpoint
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.labels import role_tables, save_attention
from tdyn.run_folder.pieces.tables import load_table, save_tables
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.interpretation.roles import RoleReader


def label_series(context: StageContext) -> None:
    """A step whose checkpoint is gone keeps what was measured there, if that was with the same views."""
    store, source, fit = context.store, context.source, StoredFit(context.store)
    of_features, of_steps = fingerprints.labels(context)
    present = [index for index, step in enumerate(source.steps) if step in of_steps]

    def label(_: StageContext) -> None:
        if not store.holds(of_features):
            with store.writing(of_features) as folder:
                _label(source, fit, context.views, present[-1], folder)

    missing = [index for index in present if not store.holds(of_steps[source.steps[index]])]
    # The features' piece has the attention of the step that was last when it was made.
    attended_anew = present[-1] if store.holds(of_features) else None
    context.group.wait()
    context.on_leader(label)
    if own := context.group.share(missing):
        describer = _Describer(source, fit, context.views, load_table(store.folder / of_features.name, "phrases"))
        for index in source.each(own, "Measuring roles"):
            with store.writing(of_steps[source.steps[index]]) as folder:
                save_tables(folder, describer.describe(index, with_attention=index == attended_anew))
    context.group.wait()
    context.publish(names.LABELS, [piece.name for piece in (of_features, *of_steps.values()) if store.holds(piece)])


def _label(source: Activations, fit: StoredFit, views: Views, index: int, folder: Path) -> None:
    """What heads attend to is taken from the checkpoint with this index."""
    code, step = fit.code.token_latents, source.steps[index]
    attention = {}
    if isinstance(source, ModelActivations):
        with source.hooked(index) as hooked:
            attention = _attention(hooked, source)
    strength = fit.arrays["strength"][fit.steps.index(step)]
    labels = label_code(code.values, strength, fit, views, attention)
    tables = {"labels": labels, "phrases": find_phrases(code, views), "heads": views.attention_scores(attention)}
    save_tables(folder, tables)
    save_attention(folder, attention)


def _attention(hooked: HookedCheckpoint, source: ModelActivations) -> dict[str, Integer[np.ndarray, " token"]]:
    return {head: distance.numpy() for head, distance in hooked.attended(source.ids).items()}


def label_code(
    values: csr_array,
    strength: Float[np.ndarray, "component feature"],
    fit: StoredFit,
    views: Views,
    attention: Mapping[str, Integer[np.ndarray, " token"]],
) -> pd.DataFrame:
    """Label any code of the fit's tokens. The `head` of a feature is the one that holds it most strongly, if any."""
    heads: dict[int, str] = {}
    if attention:
        known = list(attention)
        in_heads = strength[list(map(fit.layout.names.index, known))]
        held = np.flatnonzero(in_heads.max(0) >= fit.settings.threshold)
        heads = {int(feature): known[head] for feature, head in zip(held, in_heads.argmax(0)[held], strict=True)}
    attended = cache(lambda head: views.attended(head, attention[head]))
    own_views = {feature: attended(head) for feature, head in heads.items()}
    labels = label_features(values, fit.code.token_latents.table, views.shared, own_views)
    labels["head"] = labels["feature"].map(heads).astype("str")
    return labels.assign(kind=label_kinds(labels, values, views, attention))


class _Describer:
    """It measures every checkpoint on the same tokens."""

    def __init__(self, source: Activations, fit: StoredFit, views: Views, phrases: pd.DataFrame) -> None:
        self._source = source
        self._fit = fit
        self._phrases = phrases
        self._views = views
        self._roles = RoleReader(source, views, fit.code.token_latents.table["fold"].to_numpy())

    def describe(self, index: int, with_attention: bool) -> dict[str, pd.DataFrame]:
        source, step = self._source, self._source.steps[index]
        tables = role_tables(self._roles.measure(index, self._fit.stats(step)))
        if isinstance(source, ModelActivations):
            with source.hooked(index) as hooked:
                tables["promoted"] = promoted_tokens(hooked, source.tokenizer, partial(self._fit.directions, step))
                tables["phrases"] = pd.DataFrame({"surprisal": phrase_surprisal(hooked, source.ids, self._phrases)})
                if with_attention:
                    tables["heads"] = self._views.attention_scores(_attention(hooked, source))
        return tables
