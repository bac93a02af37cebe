"""How many bytes each part of a fit and of its lineage holds on the device at its peak, and what goes to disk.

The large arrays are placed by these figures, and a job's cost is stated from them. The tests hold them to measured
peaks. A model's weights and its own activations are not counted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Shaped
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import FOLDS
from crosscoders.data.source import Source
from crosscoders.runtime.workspace import Workspace
from crosscoders.settings import Settings
from crosscoders.sparse import ROWS_AT_ONCE

SAMPLE_PER_RANK = 32
"""This many tokens are sampled for each direction of the sketch. More would steady them, and take more memory."""
ENCODED_AT_ONCE = 4096
"""This many tokens are encoded at once, which bounds the dense [token, feature] scores."""
QUARTERS = 4
"""Each half of the documents needs two disjoint estimates of a direction, whose product leaves out the noise."""
MOST_TOKEN_TYPES = 8192
"""Readability tells this many of the commonest token types apart. Each costs a row of sums as wide as all writes."""
WIDEST_BLOCK = 4096
"""Readability's memory grows with the square of a block's width, and narrower ones miss what is spread over several."""


@dataclass(frozen=True)
class Footprint:
    """The sizes of a job. A number that multiplies a term is how many arrays of that shape are held at once."""

    workspace: Workspace
    steps: int
    tokens: int
    span: int
    """The most tokens that are read at once."""
    width: int
    components: int
    features: int
    active: float
    token_types: int = 1
    rank: int = 0
    anchors: int = 0

    @classmethod
    def of(
        cls,
        source: Source,
        settings: Settings,
        steps: int,
        workspace: Workspace,
        token_ids: Shaped[Tensor, " token"] | None = None,
    ) -> Self:
        """Describe a fit of the source's first `steps` checkpoints, and its lineage."""
        anchors = min(settings.anchors, steps)
        sizes = settings.features, settings.active, _count_types(token_ids), settings.rank, anchors
        return cls(workspace, steps, *_shape_of(source), *sizes)

    @classmethod
    def of_codes(
        cls,
        source: Source,
        codes: Sequence[csr_array],
        steps: int,
        token_ids: Shaped[Tensor, " token"] | None,
        workspace: Workspace,
    ) -> Self:
        """Describe the lineage of codes that are already learned, each as if it were the largest."""
        features, active = max(code.shape[1] for code in codes), max(code.nnz / code.shape[0] for code in codes)
        return cls(workspace, steps, *_shape_of(source), features, active, _count_types(token_ids))

    @property
    def _square(self) -> int:
        """This is one [feature, feature] array, as the next two are one [feature, width] and [feature, component]."""
        return 4 * self.features**2

    @property
    def _decoders(self) -> int:
        return 4 * self.features * self.width

    @property
    def _edges(self) -> int:
        return 4 * self.features * self.components

    @property
    def reading(self) -> int:
        """A span is held as the model gives it and as it is used, and it and the one before in bfloat16."""
        return 3 * 4 * self.span * self.width

    # Learning the code

    @property
    def sampled_tokens(self) -> int:
        return min(SAMPLE_PER_RANK * self.rank, self.tokens)

    @property
    def _sample(self) -> int:
        return self.anchors * self.sampled_tokens * self.width * self.workspace.fast_type.itemsize

    @property
    def beside_sample(self) -> int:
        """These are the directions, the tokens' scores on them, and one anchor's residual or a span."""
        directions = 5 * self.rank * (self.anchors * self.width + 4 * self.sampled_tokens + 8 * self.rank)
        return directions + max(self.reading, 6 * self.sampled_tokens * self.width)

    @property
    def beside_sketch(self) -> int:
        """These are the bases and the components' metrics, and then a span or the autoencoder with Adam's state."""
        fixed = self.rank * (self.anchors * self.width + self.components * self.rank)
        batch = 4 * ENCODED_AT_ONCE * (3 * self.features + 4 * self.rank + 24 * int(self.active))
        training = 12 * 4 * self.features * self.rank + 2 * self._square + batch
        return fixed * self.workspace.fast_type.itemsize + max(self.reading + 12 * self.width * self.rank, training)

    @property
    def sketch_type(self) -> torch.dtype:
        """A GPU rounds a sketch that would not fit, which moves a coordinate by about 0.3%, to keep it off the disk."""
        fits = self.workspace.has_room(4 * self.tokens * self.rank, self.beside_sketch)
        return torch.float32 if fits or self.workspace.device.type == "cpu" else self.workspace.fast_type

    @property
    def _sketch(self) -> int:
        return self.tokens * self.rank * self.sketch_type.itemsize

    @property
    def learning(self) -> int:
        """This is the peak of `learn_code`."""
        arrays = (self._sample, self.beside_sample), (self._sketch, self.beside_sketch)
        phases = [beside + size * self.workspace.has_room(size, beside) for size, beside in arrays]
        return max(*phases, self._summing_code + 4 * self._square)

    # Measuring checkpoints

    @property
    def _code(self) -> int:
        """Each entry has an index and a value, and each span's fold has an offset for every feature."""
        return int(8 * self.tokens * (self.active + 1) + 4 * (FOLDS + 1) * self.features * self.tokens / self.span)

    @property
    def _summing_code(self) -> int:
        return self._code + (FOLDS + 2) * self._square + 4 * self.span * (self.features + 16 * int(self.active))

    def _meter(self, parts: int) -> int:
        """A code keeps an inverse for each fold and for all, and the training and held-out Gram matrices."""
        return self._code + (FOLDS + 3 + parts) * self._square

    def _inverting(self, parts: int) -> int:
        return max(self._summing_code, self._meter(parts) + 5 * self._square)

    @property
    def _sums(self) -> int:
        return (FOLDS + 1) * (self._decoders + self._edges)

    @property
    def _beside_sums(self) -> int:
        """This is a span and its product with the code, or else the jackknife."""
        return max(self.reading + self._decoders, 5 * self._decoders + 5 * FOLDS * self._edges)

    @property
    def measuring(self) -> int:
        """This is the peak of a `StrengthMeter`, with the decoders of the checkpoint before."""
        return max(self._inverting(0), self._meter(0) + self._sums + self._beside_sums + self._decoders)

    # Lineage

    def _tracing(self, codes: int) -> int:
        block = self.width // -(-self.width // WIDEST_BLOCK) + 1
        each = self._meter(QUARTERS) + self._sums + (FOLDS + 1) * self._edges + 8 * self.token_types * self.features
        readability = 8 * self.width * (self.token_types + block)
        regressing = 4 * block * (2 * self.token_types + 2 * block + 6 * self.features)
        passing = max(self._beside_sums, regressing, 3 * self._decoders + 3 * self._square)
        nesting = 4 * self._square + 4 * min(ROWS_AT_ONCE, self.tokens) * (self.features + 16 * int(self.active))
        preparing = (codes - 1) * self._meter(QUARTERS)
        preparing += max(self._inverting(QUARTERS), self._meter(QUARTERS) + nesting)
        return max(preparing, codes * each + readability + passing)

    @property
    def _cosines(self) -> int:
        return 2 * self.steps * self.features**2

    def traces_together(self, codes: int) -> bool:
        """Say whether this many codes can share a pass."""
        return self._tracing(codes) <= self.workspace.budget

    def beside_cosines(self, codes: int) -> int:
        """This is all that is held beside one code's cosines, when this many share a pass."""
        return self._tracing(codes) + (codes - 1) * self._cosines

    def _at_once(self, codes: int) -> int:
        return codes if self.traces_together(codes) else 1

    def tracing(self, codes: int) -> int:
        """This is the peak of `trace_codes`."""
        codes = self._at_once(codes)
        return self._tracing(codes) + codes * self._cosines - self.spilled_in_tracing(codes)

    # Temporary files

    @property
    def spilled_in_learning(self) -> int:
        arrays = (self._sample, self.beside_sample), (self._sketch, self.beside_sketch)
        return max(size * (not self.workspace.has_room(size, beside)) for size, beside in arrays)

    @property
    def waiting_for_mask(self) -> int:
        """Each checkpoint's AᵀR waits, in the host's memory if the workspace `has_room`, and otherwise on disk."""
        return 6 * self.steps * self.features * self.width

    def spilled_in_tracing(self, codes: int) -> int:
        codes = self._at_once(codes)
        return 0 if self.workspace.has_room(self._cosines, self.beside_cosines(codes)) else codes * self._cosines


def _shape_of(source: Source) -> tuple[int, int, int, int]:
    span = max(span.stop - span.start for span in source.spans)
    return source.spans[-1].stop, span, source.layout.width, len(source.layout.components)


def _count_types(token_ids: Shaped[Tensor, " token"] | None) -> int:
    return 1 if token_ids is None else min(len(token_ids.unique()), MOST_TOKEN_TYPES + 1)
