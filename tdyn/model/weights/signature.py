"""A small sample of a checkpoint's weights, which tells whether two checkpoints come from one run.

Signatures are stored, so the places sampled and the names of the samples must stay as they are.
"""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

Samples = dict[str, Float[np.ndarray, " _value"]]

_VALUES = 2**14
"""A signature has about this many values, so chance gives two of them a correlation of about 0.008."""
_MOST_MATRICES = 64
"""This leaves each matrix 256 values, which is enough to centre and scale them."""
_MOST_OF_A_MATRIX = 2**11
_STRIDE = 2654435761
"""It is a prime above any matrix's side, so its multiples meet each place in a matrix once."""
_LAST_ROW = "last row of "
_EMBEDDINGS = re.compile(r"(embed_in|embed_tokens|wte|word_embeddings)\.weight$")
_STANDARD_ERRORS = 4.0
"""Unrelated weights agree this far beyond chance once in 30,000 times."""
_LEAST_VALUES = 256
"""With fewer, even a correlation of a quarter could not be told from chance."""
_STEPS_TO_FORGET = 5000
"""Weight decay shrinks the start by e⁻⁵ in this many steps, if decay times learning rate is as high as 1e-3."""
_GROWTH_TO_FORGET = 4
"""What a run has learned keeps its place. So only weights from before a quarter of its steps count as its start."""


@dataclass(frozen=True, eq=False)
class Signature:
    step: int
    digest: str
    """It covers every value of every tensor, whatever their names, files and number types."""
    weights: Samples
    """These come from the whole model, or from an adapter's base."""
    adapter: Samples

    def to_json(self) -> dict[str, Any]:
        """Give about 50 kB of data that `json` can write, or twice that for an adapter."""
        samples = {"weights": _encoded(self.weights), "adapter": _encoded(self.adapter)}
        return {"step": self.step, "digest": self.digest} | samples

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(saved["step"], saved["digest"], _decoded(saved["weights"]), _decoded(saved["adapter"]))


def _encoded(samples: Samples) -> dict[str, str]:
    return {name: b64encode(values.astype("<f2").tobytes()).decode() for name, values in samples.items()}


def _decoded(texts: Mapping[str, str]) -> Samples:
    return {name: np.frombuffer(b64decode(text), "<f2") for name, text in texts.items()}


def sample_matrix(name: str, matrix: Float[Tensor, "..."]) -> Samples:
    """Sample places that depend on the shape alone. The name loses its prefix, which varies with what saved it.

    The last row of the embeddings is kept too. It is often padding, which keeps its signs through any weight decay.
    """
    short = re.sub(r"^\D*\.(?=\d+\.)", "", name) if re.search(r"\.\d+\.", name) else ".".join(name.split(".")[-2:])
    key = f"{short} {list(matrix.shape)}"
    places = torch.arange(min(matrix.numel(), _MOST_OF_A_MATRIX)) * _STRIDE % matrix.numel()
    samples = {key: _scaled(matrix.flatten()[places])}
    if _EMBEDDINGS.search(name):
        samples[_LAST_ROW + key] = _scaled(matrix[-1].flatten()[:_MOST_OF_A_MATRIX])
    return samples


def _scaled(values: Float[Tensor, " value"]) -> Float[np.ndarray, " value"]:
    return (values / values.abs().max().clamp_min(torch.finfo(values.dtype).tiny)).half().numpy()


def thinned(samples: Samples) -> Samples:
    """Cut the samples down to a signature's size. They are chosen by name, so that checkpoints choose alike."""
    rows = {name: values for name, values in samples.items() if name.startswith(_LAST_ROW)}
    chosen = sorted(samples.keys() - rows.keys(), key=lambda name: (zlib.crc32(name.encode()), name))[:_MOST_MATRICES]
    return {name: samples[name][: _VALUES // len(chosen)].copy() for name in chosen} | rows


def aligned(samples: Sequence[Samples], last_rows: bool = False) -> list[Float[np.ndarray, "checkpoint _value"]]:
    """Give, for each matrix that all have, their values at the same places. With `last_rows`, give only those."""
    names = set(samples[0]).intersection(*samples)
    lengths = {
        name: min(len(own[name]) for own in samples) for name in names if name.startswith(_LAST_ROW) == last_rows
    }
    return [np.array([own[name][: lengths[name]] for own in samples], np.float32) for name in sorted(lengths)]


def _agreement(pairs: list[Float[np.ndarray, "2 _value"]]) -> tuple[float, int]:
    """Give how far the signs about the median agree beyond chance, in standard errors, and how many were compared.

    Signs are used because no outlier can sway them, so their error under chance is known: that of tossing coins.
    """
    products = [np.sign(pair - np.median(pair, axis=1, keepdims=True)).prod(0) for pair in pairs]
    count = sum(int(np.count_nonzero(product)) for product in products)
    return sum(float(product.sum()) for product in products) / max(count, 1) ** 0.5, count


def are_related(first: Samples, second: Samples) -> bool | None:
    """Say whether two samples are more alike than chance makes them, or None if they share too little to tell."""
    beyond_chance, count = _agreement(aligned([first, second]))
    if max(beyond_chance, _agreement(aligned([first, second], last_rows=True))[0]) > _STANDARD_ERRORS:
        return True
    return False if count >= _LEAST_VALUES else None


def may_have_forgotten(earlier: int, later: int) -> bool:
    """Say whether one run's weights at these two steps could be unrelated, because decay has wiped out the start."""
    return later - earlier > _STEPS_TO_FORGET and later > _GROWTH_TO_FORGET * earlier


def same_run(earlier: Signature, later: Signature) -> bool | None:
    """Say whether the two share an origin, or None if their weights cannot tell.

    Runs that branch from one checkpoint share an origin. Two adapters must be related themselves, as must their bases.
    """
    related = are_related(earlier.weights, later.weights)
    if related is not False and are_related(earlier.adapter, later.adapter) is False:
        related = False
    return None if related is False and may_have_forgotten(earlier.step, later.step) else related


def are_strangers(earlier: dict[str, Any] | None, later: dict[str, Any] | None) -> bool:
    """Say whether two stored signatures show that their checkpoints are of different runs."""
    return bool(earlier and later and same_run(Signature.from_json(earlier), Signature.from_json(later)) is False)
