"""Activations that were extracted elsewhere, in one safetensors file for each checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from torch import Tensor

from crosscoders import InputError, Layout, Workspace
from crosscoders.data import assign_folds
from tdyn.digest import digest, digest_table
from tdyn.inputs.probe.tokenization import token_table
from tdyn.inputs.series.checkpoints import find_activation_files
from tdyn.model.activations import Activations

_BESIDE_COMPONENTS = frozenset({"mask", "tokens"})


class FileActivations(Activations):
    """A folder of `step-N.safetensors` files, each with a [sequence, position, width] tensor for every component.

    Each sequence counts as a document. The first file may also hold two [sequence, position] tensors: `mask`, which
    is false on padding, and `tokens`, which gives the ids.
    """

    def __init__(self, folder: Path, seed: int, workspace: Workspace) -> None:
        self.checkpoints = find_activation_files(folder)
        self.workspace = workspace
        with self._open(0) as file:
            self._shapes = _component_shapes(file)
            extras = {name: file.get_tensor(name) for name in _BESIDE_COMPONENTS.intersection(file.keys())}
        grids = {tuple(shape[:-1]) for shape in self._shapes.values()}
        grids |= {tuple(extra.shape) for extra in extras.values()}
        if not self._shapes or len(grids) != 1 or len(grid := grids.pop()) != 2 or 0 in grid:
            raise InputError(
                f"{self.checkpoints[0]} must hold a [sequence, position, width] tensor for each component, "
                f"all (and any mask or tokens) over the same tokens; it holds {self._shapes}"
            )
        self.layout = Layout.of({name: shape[-1] for name, shape in self._shapes.items()})
        sequences, positions = grid
        documents = np.arange(sequences)
        usable = extras.get("mask", torch.ones(grid)).bool().numpy().copy()
        if positions > 1:  # as in a probe, the first token of each sequence is left out
            usable[documents, usable.argmax(1)] = False
        self.table = token_table(documents, assign_folds(torch.from_numpy(documents), seed).numpy(), usable)
        if "tokens" in extras:
            self.table["token_id"] = extras["tokens"].flatten().long().numpy()
        self.recipe = {"probe": digest_table(self.table), "components": digest(self.layout.names)}

    @contextmanager
    def _open(self, checkpoint: int) -> Iterator[Any]:
        try:
            with safe_open(self.checkpoints[checkpoint].location, "pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {self.checkpoints[checkpoint]}: {error}") from error

    def describe(self, indices: Sequence[int]) -> None:
        for index in indices:
            with self._open(index) as file:
                shapes = _component_shapes(file)
            if shapes != self._shapes:
                raise InputError(f"{self.checkpoints[index]} holds {shapes}, but the first file holds {self._shapes}")

    def try_out(self, checkpoint: int) -> None:
        if not all(chunk.isfinite().all() for chunk in self.read(checkpoint, self.spans)):
            raise InputError(f"the activations of {self.checkpoints[checkpoint]} hold NaN or infinite values")

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Float[Tensor, "token width"]]:
        for span in spans:
            # The file is opened anew for each span, so that the pages already read leave memory.
            with self._open(checkpoint) as file:
                parts = [file.get_slice(name)[self._sequences_in(span)].float() for name in self.layout.names]
            chunk = rearrange(torch.cat(parts, dim=2), "sequence position width -> (sequence position) width")
            chunk = chunk.to(self.workspace.device)
            yield chunk.masked_fill_(self.folds[span, None].to(chunk.device) < 0, 0)


def _component_shapes(file: Any) -> dict[str, list[int]]:
    return {name: file.get_slice(name).get_shape() for name in sorted(set(file.keys()) - _BESIDE_COMPONENTS)}
