"""Path patching: take a component's write out of one input of a later component, and leave it everywhere else.

The target's write changes, and the rest of the model runs on that. The effect is the rise in the task's loss.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor

from crosscoders import InputError
from tdyn.causal.ablation import AblationRunner, Removal
from tdyn.causal.attribution import stream_gradients
from tdyn.causal.tasks.metrics import LogProbabilities
from tdyn.model.hooked import HookedCheckpoint, StreamPosition
from tdyn.model.hooks.replay import HEAD_INPUTS, MLP_INPUT, Hidden, LayerReplay

LINK = ["source", "target", "via"]
"""These columns name a link."""
_SCREEN_TOKENS, _LEAST_EXAMPLES = 1024, 4
"""The screen reads this much text. It only ranks, and runs each layer again for every source."""


class Link(NamedTuple):
    source: str
    target: str
    via: str
    """It is `q`, `k` or `v` for a head, and `mlp` for an MLP."""


class _Readers(NamedTuple):
    """A layer's heads, or the parts of its MLP. Each has an equal run of the hidden state."""

    layer: int
    names: list[str]
    vias: tuple[str, ...]


def _readers(hooked: HookedCheckpoint) -> Iterator[_Readers]:
    table = pd.DataFrame([(each.layer, each.kind, each.name) for each in hooked.layout.components])
    for (layer, kind), names in table.groupby([0, 1])[2]:
        if kind == "mlp" or (kind == "head" and hooked.layers[layer].qkv):
            yield _Readers(layer, names.tolist(), HEAD_INPUTS if kind == "head" else (MLP_INPUT,))


def _sources(hooked: HookedCheckpoint, readers: _Readers) -> list[str]:
    """List the heads and MLPs that have written by the time that these read. In a parallel block, its own have not."""
    reads_at = StreamPosition(readers.layer, int(readers.vias == (MLP_INPUT,)))
    writers = [component.name for component in hooked.layout.components if component.kind != "residual"]
    return [name for name in writers if hooked.stream_positions[name] < reads_at]


class PathPatcher:
    """It patches paths on a runner's examples, to the runner's baseline."""

    def __init__(self, runner: AblationRunner) -> None:
        self.runner = runner
        self._hooked = hooked = runner.hooked
        self._groups = list(_readers(hooked))
        self._readers = {name: readers for readers in self._groups for name in readers.names}

    def check(self, link: Link) -> None:
        """Refuse a link that the model does not have."""
        if (readers := self._readers.get(link.target)) is None:
            raise InputError(f"{link.target!r} cannot be a target: those are {', '.join(self._readers) or 'none'}")
        if link.via not in readers.vias:
            raise InputError(f"{link.target} has no input {link.via!r}: it has {', '.join(readers.vias)}")
        if link.source not in (sources := _sources(self._hooked, readers)):
            raise InputError(f"{link.target} does not read {link.source!r}: it reads {', '.join(sources) or 'none'}")

    def removal(self, source: str, features: Sequence[int] | None = None) -> Removal:
        """Say what a patch takes out of the source: all of it, or only these features."""
        component = self._hooked.layout.names.index(source)
        if features is None:
            return self.runner.components([component])[component]
        return self.runner.edges((component, feature) for feature in features)[component]

    @torch.no_grad()
    def patch(self, patches: Sequence[tuple[Link, Removal]]) -> Float[np.ndarray, "patch example"]:
        """Make each patch alone, and give the rise in each example's loss."""
        losses = self.runner.writes.new_zeros(len(patches), len(self.runner.examples.ids), dtype=torch.float64)
        for rows in self.runner.batches if patches else ():
            replay = self._replays(rows)
            for index, (link, removal) in enumerate(patches):
                change = self._change(replay, link, removal.amount(rows) @ self._hooked.bases[link.source])
                losses[index, int(rows[0]) : int(rows[-1]) + 1] = self.runner.losses_with(rows, change)
        return self.runner.rises(losses)

    def _replays(self, rows: Int[Tensor, " row"]) -> Callable[[int], LayerReplay]:
        calls = self._hooked.block_calls(self.runner.examples.ids[rows])
        return cache(lambda layer: LayerReplay(self._hooked.layers[layer], calls[layer], self._hooked.qkv_columns))

    def _change(
        self, replays: Callable[[int], LayerReplay], link: Link, removed: Float[Tensor, "row position d_model"]
    ) -> dict[StreamPosition, Float[Tensor, "row position d_model"]]:
        """Give the change in the target's write, and where in the stream it is made."""
        readers = self._readers[link.target]
        replay, via = replays(readers.layer), link.via
        changed = replay.without(removed, [via], self._hooked.stream_positions[link.source].layer == readers.layer)[via]
        channels = torch.arange(changed.shape[1], device=changed.device)
        own = channels // (len(channels) // len(readers.names)) == readers.names.index(link.target)
        unedited = replay.hidden(via)
        change = replay.write(via, torch.where(own, changed, unedited)) - replay.write(via, unedited)
        return {self._hooked.stream_positions[link.target]: change.view_as(removed)}

    def screen(self, amounts: Float[Tensor, "row position width"] | None = None) -> pd.DataFrame:
        """Make a row for every link, with a `screened` size by which to rank it.

        Attention saturates, so the target is run exactly, and only what follows it is expanded. With t the product, on
        one token, of the change in its hidden state and the loss's gradient there, the size is Σ t. For a next-token
        loss Σ t²/2 is added, which stands for the curvature. `amounts` are taken out in place of whole sources.
        """
        examples = self.runner.examples
        wanted = _SCREEN_TOKENS * len(examples.sizes) // examples.ids.numel()
        count = min(max(wanted, _LEAST_EXAMPLES), len(examples.sizes))
        curved = isinstance(examples.metric, LogProbabilities) and bool((examples.metric.weights >= 0).all())
        amounts = self.runner.deviation if amounts is None else amounts
        links, sizes = [], []
        for rows in (examples.owners < count).nonzero()[:, 0].split(len(self.runner.gradient_batches[0])):
            screened = dict(self._screen_batch(rows, amounts[rows], curved))
            links = [Link(source, target, via) for source, via, targets in screened for target in targets]
            sizes.append(torch.cat([amounts.new_zeros(0), *screened.values()]).cpu())
        total = torch.stack(sizes).sum(0).double().numpy() / examples.sizes[:count].sum()
        return pd.DataFrame(links, columns=LINK, dtype="str").assign(screened=total)

    def _screen_batch(
        self, rows: Int[Tensor, " row"], amounts: Float[Tensor, "row position width"], curved: bool
    ) -> Iterator[tuple[tuple[str, str, tuple[str, ...]], Float[Tensor, " _target"]]]:
        hooked = self._hooked
        nothing = amounts.new_zeros(*amounts.shape[:2], hooked.d_model)
        gradients = stream_gradients(self.runner, rows, dict.fromkeys(hooked.stream_positions.values(), nothing))
        calls, columns = hooked.block_calls(self.runner.examples.ids[rows]), hooked.layout.columns
        for layer in sorted({readers.layer for readers in self._groups}):
            replay = LayerReplay(hooked.layers[layer], calls[layer], hooked.qkv_columns)
            readers = {via: each for each in self._groups if each.layer == layer for via in each.vias}
            slopes = {
                via: _hidden_gradient(replay, via, gradients[hooked.stream_positions[each.names[0]]])
                for via, each in readers.items()
            }
            sources = {via: _sources(hooked, each) for via, each in readers.items()}
            for source in max(sources.values(), key=len):
                removed = amounts[..., columns[hooked.layout.names.index(source)]] @ hooked.bases[source]
                vias = [via for via in readers if source in sources[via]]
                with torch.no_grad():
                    changed = replay.without(removed, vias, hooked.stream_positions[source].layer == layer)
                for via, hidden in changed.items():
                    targets = tuple(readers[via].names)
                    products = (hidden - replay.hidden(via)).mul_(slopes[via])
                    terms = reduce(products, "token (target channel) -> token target", "sum", target=len(targets))
                    yield (source, via, targets), (terms + curved * terms.square() / 2).sum(0)

    @torch.enable_grad()
    def attribute(self, links: Sequence[Link]) -> Float[np.ndarray, "link feature"]:
        """Share each link's effect among its source's features, by the gradient halfway through the patch."""
        runner, hooked = self.runner, self._hooked
        shares = runner.deviation.new_zeros(len(links), len(runner.code))
        for rows in runner.gradient_batches if links else ():
            replays = self._replays(rows)
            code = rearrange(runner.code[:, rows], "feature row position -> feature (row position)")
            for index, link in enumerate(links):
                half = (self.removal(link.source).amount(rows) / 2).requires_grad_()
                loss = runner.losses_with(rows, self._change(replays, link, half @ hooked.bases[link.source])).sum()
                slope = rearrange(torch.autograd.grad(loss, half)[0], "row position column -> (row position) column")
                decoders = runner.dictionary.decoders[:, hooked.layout.columns[hooked.layout.names.index(link.source)]]
                shares[index] += torch.linalg.vecdot(code @ slope, decoders)
        return shares.cpu().numpy() / runner.examples.sizes.sum()


@torch.enable_grad()
def _hidden_gradient(replay: LayerReplay, via: str, gradient: Float[Tensor, "row position d_model"]) -> Hidden:
    """Take the loss's gradient in the stream back to the hidden state that writes there."""
    hidden = replay.hidden(via).clone().requires_grad_()
    write = replay.write(via, hidden)
    return torch.autograd.grad(write, hidden, gradient.reshape_as(write))[0]
