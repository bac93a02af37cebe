"""Effects at one checkpoint: take (â_k − its mean)·v_ck out of a component, and see what the loss does."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.readout import Readout
from tdyn.config import InterveneConfig
from tdyn.probe import PADDING
from tdyn.subject import Subject
from tdyn.verdicts import estimate

_RANDOM_DIRECTIONS = 2


@dataclass(frozen=True)
class Dictionary:
    """The fit at one checkpoint, in the components' own coordinates."""

    mean: Tensor
    """[width]"""
    inverse_scale: Tensor
    decoders: Tensor
    """[feature, width], masked."""
    mask: np.ndarray
    """[component, feature]"""
    readout: Readout


class Trial:
    """Some sequences run through a checkpoint, ready to be ablated. Tokens left out of the fit are never edited."""

    def __init__(self, subject: Subject, dictionary: Dictionary, ids: Tensor, kept: Tensor) -> None:
        self._subject, self._dictionary, self._ids = subject, dictionary, ids
        editable = kept.reshape(-1, 1).to(dictionary.mean.device)
        self._writes = (subject.read(ids) - dictionary.mean) * editable
        self._code = dictionary.readout(self._writes * dictionary.inverse_scale) * editable
        self._baseline = subject.losses(ids)
        self.tokens = (ids[:, 1:] != PADDING).sum(1).numpy()
        self.loss = estimate(self._by_sequence(self._baseline), self.tokens)

    def _by_sequence(self, losses: Tensor) -> np.ndarray:
        return losses.double().reshape(len(self._ids), -1).sum(1).cpu().numpy()

    def screen(self) -> tuple[np.ndarray, np.ndarray]:
        """From one backward pass: estimated effects of [component, feature] edges, and of whole components.

        The empirical Fisher term stands in for the loss's curvature.
        """
        gradients, layout = self._subject.gradients(self._ids), self._subject.layout

        def effect(slopes: Tensor) -> np.ndarray:
            return (slopes * (slopes / 2 - 1)).sum(0).cpu().numpy() / self.tokens.sum()

        edges = [effect(gradients[:, c] @ self._dictionary.decoders[:, c].T * self._code) for c in layout.columns]
        return np.stack(edges), effect(layout.total(gradients * self._writes))

    def _remove(self, component: int, amount: Tensor) -> np.ndarray:
        """The rise in each sequence's summed loss."""
        losses = self._subject.losses(self._ids, {self._subject.layout.names[component]: amount})
        return self._by_sequence(losses - self._baseline)

    def ablate_edge(self, component: int, feature: int, generator: torch.Generator | None = None) -> np.ndarray:
        """With a generator, a random direction of the same length takes the place of v."""
        direction = self._dictionary.decoders[feature, self._subject.layout.columns[component]]
        if generator is not None:
            random = torch.randn(len(direction), generator=generator).to(direction.device)
            direction = normalize(random, dim=0) * direction.norm()
        return self._remove(component, self._code[:, feature, None] * direction)

    def ablate_present_edges(self, component: int) -> np.ndarray:
        columns = self._subject.layout.columns[component]
        return self._remove(component, self._code @ self._dictionary.decoders[:, columns])

    def ablate_to_mean(self, component: int) -> np.ndarray:
        return self._remove(component, self._writes[:, self._subject.layout.columns[component]])


def measure_edges(
    screened: np.ndarray, test: Trial, dictionary: Dictionary, names: list[str], config: InterveneConfig, seed: int
) -> pd.DataFrame:
    """A row for every present edge. Those screened highest are ablated exactly, on the test's other text."""
    components, features = np.nonzero(dictionary.mask)
    edges = pd.DataFrame({"component": np.array(names)[components], "feature": features})
    edges["screened"] = edges["effect"] = screened[components, features].astype(float)
    edges = edges.assign(low=np.nan, high=np.nan, method="gradient", p_value=np.nan)
    edges["readable"] = dictionary.readout.explained.cpu().numpy()[features]
    generator = torch.Generator().manual_seed(seed)
    for row in edges["screened"].nlargest(config.edges).index:
        edge = int(components[row]), int(features[row])
        changes = test.ablate_edge(*edge)
        found = estimate(changes, test.tokens)
        p_value = 1.0
        if found.interval[0] > config.floor:
            random = np.mean([test.ablate_edge(*edge, generator) for _ in range(_RANDOM_DIRECTIONS)], axis=0)
            p_value = max(found.p_above(config.floor), estimate(changes - random, test.tokens).p_above(0))
        edges.loc[row, ["effect", "low", "high", "method", "p_value"]] = (
            found.effect,
            *found.interval,
            "exact",
            p_value,
        )
    return edges


def measure_coverage(screened: np.ndarray, test: Trial, names: list[str], config: InterveneConfig) -> pd.DataFrame:
    """Coverage is undefined where mean ablation has no clear effect."""
    rows = []
    for component in sorted(np.argsort(-screened, kind="stable")[: config.components].tolist()):
        effect = estimate(test.ablate_present_edges(component), test.tokens).effect
        whole = estimate(test.ablate_to_mean(component), test.tokens)
        coverage = effect / whole.effect if whole.interval[0] > config.floor else np.nan
        rows.append((names[component], effect, whole.effect, coverage))
    return pd.DataFrame(rows, columns=["component", "effect", "whole", "coverage"])
