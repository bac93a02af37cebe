"""The end of the lineage stage: the mechanisms that the fit's edges make up."""

import pandas as pd
from scipy.sparse import csr_array

from tdyn.inputs.probe.domains import domain_features
from tdyn.interpret.arrivals import ArrivalFinder, Dictionary
from tdyn.interpret.mechanisms import MechanismTables
from tdyn.interpret.views import attending_heads
from tdyn.run_folder import names
from tdyn.run_folder.manifest import conflict
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.labels import StoredLabels
from tdyn.run_folder.pieces.tables import load_second_fit, load_table, save_tables
from tdyn.run_folder.store import Piece
from tdyn.run_folder.token_latents import TokenLatents
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.interpretation.labels import label_code


def name_mechanisms(context: StageContext) -> None:
    piece = fingerprints.mechanisms(context)
    context.on_leader(lambda alone: None if alone.store.holds(piece) else _name(alone, piece))
    context.publish(names.MECHANISMS, [piece.name])


def _name(context: StageContext, piece: Piece) -> None:
    """If the fit has only gained steps, the stored mechanisms stay as they are, and the others are added."""
    store, fit = context.store, StoredFit(context.store)
    stored = store.published(names.MECHANISMS).get(names.MECHANISMS)
    extends = stored is not None and not conflict(
        stored["inputs"], {**piece.inputs, "steps": stored["inputs"]["steps"]}
    )
    with store.writing(piece, extends=extends) as folder:
        labels = StoredLabels(fit, store.published(names.LABELS))
        tokens = fit.code.token_latents.tokens
        finder = ArrivalFinder(
            fit.layout,
            fit.settings.threshold,
            labels.roles,
            domain_sizes=dict(tokens["domain"].value_counts() / len(tokens)) if "domain" in tokens else {},
            attending=attending_heads(labels.attention_scores),
        )
        values, strength, error = fit.code.token_latents.values, fit.arrays["strength"], fit.arrays["strength_error"]
        first = Dictionary(values, strength, error, labels.labels, _domains(fit, values))
        arrivals, again = finder.find(first), None
        if second := load_second_fit(store.folder / names.LINEAGE):
            second_labels = label_code(second.values, second.strength[-1], fit, context.views, labels.attention())
            again = second.values, finder.find(Dictionary(*second, second_labels, _domains(fit, second.values)))
        events = load_table(store.folder / names.LINEAGE, "events")
        maker = MechanismTables(fit, first, events, context.source.workspace.device)
        if extends:
            old = {name: load_table(store.folder / piece.name, name) for name in ("mechanisms", "edges", "sizes")}
            shares = old["mechanisms"].set_index("mechanism")["domain"].map(finder.domain_sizes).astype(float).fillna(1)
            sizes = pd.concat([old["sizes"], maker.sizes_of(old["edges"], shares)])
            old["sizes"] = sizes.drop_duplicates(["mechanism", "step"])
            later = [arrival for arrival in arrivals if not maker.is_among(arrival, old["mechanisms"])]
            new = maker.tabulate(later, again, first_number=len(old["mechanisms"]))
            save_tables(folder, {name: pd.concat([old[name], new[name]]) for name in old})
        else:
            save_tables(folder, maker.tabulate(arrivals, again))


def _domains(fit: StoredFit, values: csr_array) -> pd.Series:
    """Give each feature of a code the domain that it belongs to, or NaN."""
    own = domain_features(TokenLatents(fit.code.token_latents.table, values).domain_shares)
    if own.shape[1] < 2:
        return pd.Series(index=own.index, dtype="str")
    return own.idxmax(axis=1).where(own.any(axis=1))
