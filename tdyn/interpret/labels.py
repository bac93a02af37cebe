"""Labels: which view of the text, or pair of views, predicts a feature, and by which keys.

A view predicts feature a on a token of key k by the mean over the other folds of documents, shrunk towards ā:

    â = (Σ a + λ ā) / (n + λ),

with the sum over those folds' n tokens of key k. The score is 1 − Σ(a − â)² / Σ(a − ā)² over all the tokens.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from scipy.sparse import csc_array, csr_array

from crosscoders.data import EXCLUDED, FOLDS
from tdyn.config.views import NO_VIEW
from tdyn.interpret.views import SERVES, View, Views

_SHRINKAGES = (0.25, 3.0, 30.0)
"""Each feature takes the best of these λ: a sure rule is learned from one token, and a faint one from many."""
LEAST_SCORE = 0.1
"""A view that explains less of a feature does not describe it."""
_BETTER = 1.15, 0.02
"""A less simple view must score this many times the best so far, and this much more, since views overlap."""
_WORTH_PAIRING = 0.7
"""Above this score a second view would add words, and little else."""
_KEYS_SHARE = 0.8
"""A label names the leading keys that give this share of what its view explains."""
_LEAST_TOKENS, _TOKENS_PER_FEATURE = 2**18, 64
"""A larger probe is thinned to about this many tokens, or this many for each feature. More would change little."""
_ENTRIES_AT_ONCE = 2**23
"""Features are labelled in blocks with about this many firings, which bounds the memory."""


class _Choice(NamedTuple):
    score: float
    views: tuple[View, ...]


def label_features(
    values: csr_array, table: pd.DataFrame, views: Sequence[View], own_views: Mapping[int, View] | None = None
) -> pd.DataFrame:
    """Make a row for each column of the [token, feature] code, with its `label`, `view`, `score` and `token_score`.

    `table` gives each token's sequence and fold. `views` start with the simplest, which win a near tie. `own_views`
    gives some features one more to try. A feature that never fires has a score of NaN.
    """
    features = values.shape[1]
    thinning = max(len(table) // max(_LEAST_TOKENS, _TOKENS_PER_FEATURE * features), 1)
    rows = np.flatnonzero((table["fold"] != EXCLUDED) & (table["sequence"] % thinning == 0))
    by_feature, folds = values[rows].tocsc(), table["fold"].to_numpy()[rows]
    labels = []
    for block in np.array_split(np.arange(features), min(by_feature.nnz // _ENTRIES_AT_ONCE + 1, features)):
        own = {index: view for index, feature in enumerate(block) if (view := (own_views or {}).get(feature))}
        labels.append(_Labeller(by_feature[:, block], rows, folds).label(views, own))
    return pd.concat(labels, ignore_index=True).reset_index(names="feature")


def label_kinds(
    labels: pd.DataFrame, values: csr_array, views: Views, attention: Mapping[str, Integer[np.ndarray, " token"]]
) -> pd.Series:
    """Give the one view by which each feature is grouped with others: of a pair, the less simple.

    `attended` counts as `previous`, or the like, where the feature's `head` mostly attends there when it fires.
    """
    order = [NO_VIEW, *(view.name for view in views.shared), "attended"]
    kinds = labels["view"].map(lambda pair: max(pair.split(" + "), key=order.index))
    for head, features in labels[kinds == "attended"].groupby("head")["feature"]:
        weights = values[:, features.to_numpy()].power(2)
        served = {name: tokens @ weights for name, tokens in views.served(attention[head]).items()}
        shares = pd.DataFrame(served, features).div(weights.sum(axis=0), axis=0)
        kinds[features] = shares.idxmax(axis=1).where(shares.max(axis=1) >= SERVES, "attended")
    return kinds


class _Labeller:
    """It labels a block of features, whose code has these rows of the probe."""

    def __init__(self, code: csc_array, rows: Integer[np.ndarray, " row"], folds: Integer[np.ndarray, " row"]) -> None:
        self._code = code
        self._rows = rows
        self._folds = folds
        self._features = np.arange(code.shape[1])
        self._best = [_Choice(-np.inf, ())] * code.shape[1]

    def label(self, views: Sequence[View], own_views: Mapping[int, View]) -> pd.DataFrame:
        alone = {view.name: self._try((view,), self._features) for view in views}
        for chosen, features in _grouped({feature: (view,) for feature, view in own_views.items()}):
            self._try(chosen, features)
        unclear = {feature: best.views for feature, best in enumerate(self._best) if best.score < _WORTH_PAIRING}
        for (first,), features in _grouped(unclear):
            for second in (view for view in views if view is not first):
                self._try((first, second), features)
        fired = np.diff(self._code.indptr) > 0
        table = pd.DataFrame({"label": np.where(fired, "no view describes it", "it never fires"), "view": NO_VIEW})
        described = {feature: best.views for feature, best in enumerate(self._best) if best.score >= LEAST_SCORE}
        for chosen, features in _grouped(described):
            table.loc[features, "label"] = list(self._put_in_words(chosen, features))
            table.loc[features, "view"] = " + ".join(view.name for view in chosen)
        scores = {"score": [best.score for best in self._best], "token_score": alone.get("token", np.nan)}
        return table.assign(**{name: np.where(fired, score, np.nan) for name, score in scores.items()})

    def _keys(self, views: Sequence[View]) -> Integer[np.ndarray, " row"]:
        keys = views[0].keys[self._rows]
        for view in views[1:]:
            keys = pd.factorize(keys * (view.keys.max() + 1) + view.keys[self._rows])[0]
        return keys

    def _try(self, views: tuple[View, ...], features: Integer[np.ndarray, " tried"]) -> Float[np.ndarray, " tried"]:
        scores = held_out_r2(self._code[:, features], self._keys(views), self._folds)
        factor, margin = _BETTER
        for feature, score in zip(features, scores, strict=True):
            best = self._best[feature].score
            if score > (factor * best + margin if best >= LEAST_SCORE else best):
                self._best[feature] = _Choice(score, views)
        return scores

    def _put_in_words(self, views: tuple[View, ...], features: Integer[np.ndarray, " chosen"]) -> Iterator[str]:
        """Name the keys whose means lie furthest above the feature's own, each weighted by its number of tokens."""
        keys, code = self._keys(views), self._code[:, features]
        counts, sums = np.bincount(keys), _sums_by(keys, code)
        examples = np.zeros_like(counts)
        examples[keys] = np.arange(len(keys))
        for column, mean in enumerate(code.mean(axis=0)):
            entries = slice(*sums.indptr[column : column + 2])
            fired, count = sums.indices[entries], counts[sums.indices[entries]]
            explained = (sums.data[entries] - count * mean).clip(0) ** 2 / (count + _SHRINKAGES[1])
            order = np.argsort(-explained, kind="stable")
            enough = np.searchsorted(explained[order].cumsum(), _KEYS_SHARE * explained.sum()) + 1
            rows = self._rows[examples[fired[order[:enough]]]]
            yield ", and ".join(view.say(pd.unique(view.keys[rows]).tolist()) for view in views)


def _grouped(
    views_of: Mapping[int, tuple[View, ...]],
) -> list[tuple[tuple[View, ...], Integer[np.ndarray, " _member"]]]:
    """Gather the features that have the very same views."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for feature, views in views_of.items():
        groups.setdefault(tuple(map(id, views)), []).append(feature)
    return [(views_of[features[0]], np.array(features)) for features in groups.values()]


def _sums_by(groups: Integer[np.ndarray, " token"], code: csc_array) -> csc_array:
    """Sum the rows of each group. Going through the other format sorts each column's entries in linear time."""
    summed = csc_array((code.data, groups[code.indices], code.indptr), (groups.max() + 1, code.shape[1])).tocsr()
    summed.sum_duplicates()
    return summed.tocsc()


def held_out_r2(
    code: csc_array, keys: Integer[np.ndarray, " token"], folds: Integer[np.ndarray, " token"]
) -> Float[np.ndarray, " feature"]:
    """Score this module's prediction of each column of a [token, feature] code, in time linear in its firings.

    A cell is the n_f tokens of one key in one fold, and has the sum S_f of a feature whose sum over the key is S.
    With w = 1 / (the key's tokens in the other folds + λ), its prediction is â = w (S − S_f + λā). So

        Σ(a − â)² = Σa² − 2 Σ â S_f + Σ n_f w² (S + λā)² − Σ n_f w² S_f (2 (S + λā) − S_f),

    where only the third sum, which is taken key by key, has terms in the cells where the feature never fires.
    """
    tokens, features = code.shape
    cell_of = keys * (FOLDS + 1) + folds
    in_cell = np.bincount(cell_of)
    cells = np.flatnonzero(in_cell)
    cell_of, in_cell, key_of = (np.cumsum(in_cell > 0) - 1)[cell_of], in_cell[cells], cells // (FOLDS + 1)
    elsewhere = np.bincount(keys)[key_of] - in_cell
    by_cell = _sums_by(cell_of, code)
    cell, cell_sum = by_cell.indices, by_cell.data.astype(float)
    feature = np.repeat(np.arange(features), np.diff(by_cell.indptr))
    # A feature's entries are in order of cell, and so of key.
    opens_key = np.diff(feature * (key_of[-1] + 1) + key_of[cell], prepend=-1) != 0
    entry_key = opens_key.cumsum() - 1
    key_sum = np.bincount(entry_key, cell_sum)
    key_feature, key = feature[opens_key], key_of[cell[opens_key]]

    mean = np.bincount(feature, cell_sum, features) / tokens
    squares = code.astype(float).power(2).sum(axis=0)
    errors = []
    for shrinkage in _SHRINKAGES:
        weight = 1 / (elsewhere + shrinkage)
        cell_weight = in_cell * weight**2
        padded = key_sum + shrinkage * mean[key_feature]
        others = padded[entry_key] - cell_sum
        in_cells = cell_sum * (2 * weight[cell] * others + cell_weight[cell] * (2 * others + cell_sum))
        in_keys = np.bincount(key_of, cell_weight)[key] * key_sum * (2 * padded - key_sum)
        errors.append(
            squares
            - np.bincount(feature, in_cells, features)
            + np.bincount(key_feature, in_keys, features)
            + (shrinkage * mean) ** 2 * cell_weight.sum()
        )
    variance = squares - tokens * mean**2
    varies = variance > 1e-6 * squares
    return np.where(varies, 1 - np.min(errors, axis=0) / np.where(varies, variance, 1), 0)
