"""Views of the probe. A view gives each token a key from its context, such as the token before it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Integer

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from tdyn.config.schema import Config
from tdyn.digest import digest, digest_table
from tdyn.inputs.probe.encoding import PADDING
from tdyn.inputs.user_functions import load_function
from tdyn.model.activations import Activations

_KEYS_QUOTED = 4
"""A label quotes this many keys, and counts the rest. More would not fit on a line."""
SERVES = 1 / 3
"""A head serves a view if it attends most to that view's token this often. Small models' heads are seldom sharper."""
_SERVES_FROM_AFAR = 0.2
"""This is enough for a view other than `previous`, whose token a head that merely looks nearby would often hit."""


@dataclass(frozen=True)
class View:
    name: str
    keys: Integer[np.ndarray, " token"]
    """They are 0 or more, row for row with the probe's table."""
    say: Callable[[Sequence[int]], str]
    """It makes a clause of some keys, such as "the previous token is ' c'"."""


class Views:
    """The views of one probe. `given` has the user's own, each with a value for every row of the table."""

    def __init__(self, table: pd.DataFrame, given: Mapping[str, Any] | None = None) -> None:
        self._table = table
        self._given = {name: _own_view(name, values, len(table)) for name, values in (given or {}).items()}
        self._rows = np.arange(len(table))
        self._position = table["position"].to_numpy()

    @classmethod
    def from_config(cls, config: Config, source: Activations) -> "Views":
        """A function is given a copy of the probe's table, with a row for every position."""
        given = {}
        for name, origin in config.views.items():
            if column := config.view_columns.get(name):
                by_document = np.array([document.keys.get(column) for document in source.documents], object)
                given[name] = by_document[source.table["document"]]
                continue
            function = origin if callable(origin) else load_function(origin, "view")[0]
            try:
                given[name] = function(source.table.drop(columns="fold"))
            except Exception as error:
                raise InputError(f"the function of the view {name!r} failed: {error!r}") from error
        return cls(source.table, given)

    @cached_property
    def identity(self) -> dict[str, str]:
        """It changes with the keys of the user's views and with their names, wherever they came from."""
        return {
            name: digest_table(pd.DataFrame({"key": view.keys})) + digest(view.say([0]))
            for name, view in self._given.items()
        }

    @cached_property
    def shared(self) -> list[View]:
        """These views are the same for every component. The simplest come first, and the user's own last."""
        views = [View("position", self._position, _say_positions)]
        if "domain" in self._table and self._table["domain"].nunique(dropna=False) > 1:
            views.append(_of_values("domain", self._table["domain"], "the text is {}", str))
        if "token_id" in self._table:
            earlier, sure = self._earlier_occurrence
            views += [
                self._of_token_at("token", self._rows, "the token is {}"),
                View("repeated", (earlier >= 0).astype(int) + sure, _say_repeated),
                self._of_token_at("previous", self.sources["previous"], "the previous token is {}"),
                _split(self._of_token_at("induction", self.sources["induction"], "last time, {} came next"), sure),
                self._of_token_at("two back", self.sources["two back"], "the token two back is {}"),
                self._of_token_at("next", self._shifted(1), "the next token is {}"),
            ]
        return [*views, *self._given.values()]

    def attended(self, head: str, distance: Integer[np.ndarray, " token"]) -> View:
        """Make the view of the token that a head attends to most, which lies `distance` positions back."""
        return self._of_token_at("attended", self._rows - distance, f"{head} attends to {{}}")

    @cached_property
    def sources(self) -> dict[str, Integer[np.ndarray, " token"]]:
        """For each view that a head could serve by attending, this is the row to attend to, or −1 if there is none."""
        last, _ = self._earlier_occurrence
        return {
            "previous": self._shifted(-1),
            "two back": self._shifted(-2),
            "repeated": last,
            "induction": np.where(last >= 0, last + 1, -1),
        }

    def served(self, distance: Integer[np.ndarray, " token"]) -> dict[str, Bool[np.ndarray, " token"]]:
        """Say, for each of `sources`, on which tokens a head attends to that view's token or to another of its type."""
        attended = np.where(distance > 0, self._ids_at(self._rows - distance), PADDING)
        return {name: (attended == self._ids_at(rows)) & (rows >= 0) for name, rows in self.sources.items()}

    def attention_scores(self, attention: Mapping[str, Integer[np.ndarray, " token"]]) -> pd.DataFrame:
        """Give each `head` the share of tokens on which it has `served` each view.

        For the views of repeated text, only sure matches count.
        """
        usable = self._table["fold"].to_numpy() != EXCLUDED
        rows = []
        for head, distance in attention.items():
            _, sure = self._earlier_occurrence
            counted = {"repeated": usable & sure, "induction": usable & sure}
            served = {name: tokens[counted.get(name, usable)] for name, tokens in self.served(distance).items()}
            rows.append({"head": head} | {name: tokens.sum() / max(len(tokens), 1) for name, tokens in served.items()})
        return pd.DataFrame(rows, columns=None if rows else ["head"])

    def spell(self, ids: Sequence[int]) -> str:
        """Quote the text of some tokens, or give their ids if the probe has no text."""
        if "token" not in self._table:
            return "#" + " #".join(map(str, ids))
        return repr("".join(self._spelling[token] for token in ids))

    @cached_property
    def _spelling(self) -> dict[int, str]:
        """A token that holds part of a character is spelled in several ways, of which the commonest is taken."""
        counts = self._table.groupby(["token_id", "token"], observed=True).size().sort_values(kind="stable")
        return dict(counts.index.tolist())

    @cached_property
    def _earlier_occurrence(self) -> tuple[Integer[np.ndarray, " token"], Bool[np.ndarray, " token"]]:
        """Find the row of each token's last occurrence in its sequence, or −1, and say whether the match is sure.

        It is sure if the token before matches too, and such an occurrence is preferred to a later one.
        """
        sequence, ids = (self._table[name].to_numpy() for name in ("sequence", "token_id"))
        keys = [sequence, ids, self._ids_at(self._shifted(-1))]
        alone, paired = (pd.Series(self._rows).groupby(by).shift(fill_value=-1).to_numpy() for by in (keys[:2], keys))
        return np.where(paired >= 0, paired, alone), paired >= 0

    def _ids_at(self, rows: Integer[np.ndarray, " token"]) -> Integer[np.ndarray, " token"]:
        return np.where(rows >= 0, self._table["token_id"].to_numpy()[rows], PADDING)

    def _shifted(self, offset: int) -> Integer[np.ndarray, " token"]:
        target = self._position + offset
        return np.where((target >= 0) & (target <= self._position[-1]), self._rows + offset, -1)

    def _of_token_at(self, name: str, rows: Integer[np.ndarray, " token"], clause: str) -> View:
        ids = self._ids_at(rows)
        return _of_values(name, ids, clause, lambda token: "nothing" if token == PADDING else self.spell([token]))


def attending_heads(scores: pd.DataFrame) -> dict[str, list[str]]:
    """For each view, list the heads that serve it, given `Views.attention_scores` with the heads as its index."""
    least = {view: SERVES if view == "previous" else _SERVES_FROM_AFAR for view in scores}
    return {view: scores.index[scores[view] > least[view]].tolist() for view in scores}


def _of_values(name: str, values: Any, clause: str, spell: Callable[[Any], str]) -> View:
    keys, distinct = pd.factorize(values, use_na_sentinel=False)

    def say(chosen: Sequence[int]) -> str:
        words = ["unknown" if pd.isna(value) is True else spell(value) for value in distinct[chosen[:_KEYS_QUOTED]]]
        if len(chosen) > _KEYS_QUOTED + 1:
            words.append(f"{len(chosen) - _KEYS_QUOTED} others")
        elif len(chosen) > _KEYS_QUOTED:
            words.append("one other")
        return listed(words, "or").join(clause.rsplit("{}", 1))

    return View(name, keys, say)


def _split(view: View, flags: Bool[np.ndarray, " token"]) -> View:
    """Tell flagged tokens from the others of their key, in all but words."""
    return View(view.name, 2 * view.keys + flags, lambda keys: view.say(list(dict.fromkeys(key // 2 for key in keys))))


def _own_view(name: str, values: Any, rows: int) -> View:
    if not isinstance(values, pd.Series | list):
        values = np.asarray(values)
    if (isinstance(values, np.ndarray) and values.ndim != 1) or len(values) != rows:
        shape = values.shape if isinstance(values, np.ndarray) else (len(values),)
        raise InputError(f"the view {name!r} must give one key for each of the {rows:,} rows, and gives shape {shape}")
    try:
        view = _of_values(name, pd.Series(values), f"{name} is {{}}", str)
    except TypeError as error:
        raise InputError(f"the keys of the view {name!r} must be strings, numbers or the like: {error}") from error
    if view.keys.max() == 0:
        raise InputError(f"the view {name!r} gives every token the same key, so it can describe nothing")
    return view


def _say_positions(positions: Sequence[int]) -> str:
    first, last = min(positions), max(positions)
    if first == last:
        return f"the position is {first}"
    return f"the position is {'from' if last - first < len(positions) else 'mostly within'} {first} to {last}"


def _say_repeated(keys: Sequence[int]) -> str:
    if 0 in keys:
        return "the token is new to its sequence"
    return "the token has occurred before" if 1 in keys else "the last two tokens have occurred before"


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    """Join words as a sentence does: a, b and c."""
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
