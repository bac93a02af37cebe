"""The text that a look-ahead trains on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from crosscoders import InputError
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.tokenization import draw_sequences


class TrainingText:
    """Documents, from which any mix of domains draws `count` sequences.

    A domain's sequences come in one order whatever the mix. So look-aheads share the accidents of their text, and
    those cancel when one is taken from another.
    """

    def __init__(self, documents: Sequence[Document], tokenizer: Any, context: int, count: int, seed: int) -> None:
        self._documents = documents
        self._tokenizer = tokenizer
        self._context = context
        self._count = count
        self._seed = seed
        self.domains = {document.domain.lower() for document in documents if document.domain}
        self._drawn: dict[str | None, Int[Tensor, "sequence position"]] = {}

    def _of(self, domain: str | None) -> Int[Tensor, "sequence position"]:
        """With None, all the documents are drawn from."""
        if domain not in self._drawn:
            own = [each for each in self._documents if domain is None or (each.domain or "").lower() == domain]
            rng = np.random.default_rng(self._seed)
            self._drawn[domain] = draw_sequences(own, self._tokenizer, self._context, self._count, rng)
        return self._drawn[domain]

    def draw(self, mix: Mapping[str, float]) -> Int[Tensor, "sequence position"]:
        """The domains that it lacks are left out of the mix. If it has none of them, it is taken as it comes."""
        shares = {domain: share for domain, share in mix.items() if share > 0 and domain in self.domains}
        parts = [(self._of(domain), share) for domain, share in shares.items() if len(self._of(domain))]
        if not parts and not len(self._of(None)):
            raise InputError("the text that a look-ahead is to train on has no document of two tokens or more")
        return interleave(parts or [(self._of(None), 1.0)], self._count)


def interleave(
    parts: Sequence[tuple[Int[Tensor, "_sequence position"], float]], count: int
) -> Int[Tensor, "sequence position"]:
    """Take `count` sequences evenly from parts that each have a share. A short part is gone through again."""
    due = torch.cat([(torch.arange(count, dtype=torch.float64) + 0.5) / share for _, share in parts])
    sequences = torch.cat([ids[torch.arange(count) % len(ids)] for ids, _ in parts])
    return sequences[due.argsort(stable=True)[:count]]
