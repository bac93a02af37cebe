"""All that turns the anchor checkpoints' activations into the shared code, for text that the fit never saw."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from safetensors.torch import load_file, save_file
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import EXCLUDED
from crosscoders.data.outliers import find_sinks
from crosscoders.data.source import PackedActivations, Source
from crosscoders.dictionary.autoencoder import SparseAutoencoder
from crosscoders.dictionary.duplicates import merge_copies
from crosscoders.dictionary.encoder import Encoder, encode
from crosscoders.dictionary.sketch import Projection
from crosscoders.dictionary.training import SHRINKAGE
from crosscoders.runtime.workspace import Workspace

_WEIGHTS = "encoder", "encoder_bias", "decoder", "decoder_bias"


@dataclass(frozen=True)
class SharedEncoder:
    """It projects the activations on the sketch, encodes them, and merges the copies that the fit merged."""

    projection: Projection
    encoder: Encoder
    merged_into: Int[np.ndarray, " feature"]

    def __call__(
        self, source: Source, folds: Int[Tensor, " token"], workspace: Workspace
    ) -> tuple[csr_array, Int[Tensor, " token"]]:
        """Return the [token, feature] code, and the folds, less the sinks of anchors stored without a limit."""
        sinks = torch.zeros_like(folds, dtype=torch.bool)

        def note_sinks(span: slice, writes: PackedActivations) -> None:
            if (usable := folds[span].to(workspace.device) != EXCLUDED).any():
                sinks[span] |= find_sinks(source.layout.energy(writes.restored()), source.layout, usable).cpu()

        sketch = self.projection(source, workspace, note_sinks)
        folds = folds.masked_fill(sinks, EXCLUDED)
        codes = encode(self.encoder, sketch, folds, workspace)
        return merge_copies(codes, self.merged_into, np.ones(len(self.merged_into))), folds

    def save(self, path: Path) -> None:
        autoencoder = self.encoder.autoencoder
        limits = [self.encoder.least_score, self.encoder.least_value]
        parts = vars(self.projection) | {name: getattr(autoencoder, name) for name in _WEIGHTS}
        parts |= {"merged_into": self.merged_into, "scale_and_limits": np.array([autoencoder.scale, *limits])}
        usual_norms = enumerate(parts.pop("usual_norms"))
        parts |= {f"usual_norm.{index}": norm for index, norm in usual_norms if norm is not None}
        save_file({name: torch.as_tensor(part).cpu().contiguous() for name, part in parts.items()}, path)

    @classmethod
    def load(cls, path: Path, workspace: Workspace) -> "SharedEncoder":
        parts = load_file(path)
        scale, least_score, least_value = parts["scale_and_limits"].tolist()
        autoencoder = SparseAutoencoder(scale=scale, **{name: parts[name].to(workspace.device) for name in _WEIGHTS})
        usual_norms = [parts.get(f"usual_norm.{index}") for index in range(len(parts["anchors"]))]
        return cls(
            Projection(parts["anchors"].tolist(), parts["means"], parts["bases"], parts["whitening"], usual_norms),
            Encoder(autoencoder, least_score, least_value, SHRINKAGE, workspace.fast_type),
            parts["merged_into"].numpy(),
        )
