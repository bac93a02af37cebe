"""Which heads matter, found with no dictionary and no task, so that the dictionary can spend its features on them."""

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from crosscoders.data import is_training
from tdyn.causal.tasks.metrics import next_token_loss
from tdyn.causal.tasks.scoring import choose_scorer
from tdyn.causal.tasks.task import default_domains
from tdyn.inputs.probe.encoding import is_usable
from tdyn.model.activations import ModelActivations
from tdyn.model.hooked import HookedCheckpoint, StreamEdits

_LEAST_TOKENS, _MOST_TOKENS = 256, 3072
"""Each head is ablated on this many tokens of each domain. Fewer would rank the heads by chance."""


def head_importance(source: ModelActivations, index: int, seed: int) -> Float[Tensor, " component"]:
    """Give the most that mean-ablating each head raises the loss on any domain, in nats per token. Others get 0.

    All the ablations together take no more tokens than the probe has. If that leaves too few for each, none is made.
    """
    heads = [at for at, component in enumerate(source.layout.components) if component.kind == "head"]
    training = source.table[is_training(source.folds).numpy()]
    texts = [training[training["domain"] == domain] for domain in default_domains(source.table)] or [training]
    tokens = min(len(source.table) // max(len(heads) * len(texts), 1), _MOST_TOKENS)
    importance = torch.zeros(len(source.layout.names))
    if not heads or tokens < _LEAST_TOKENS:
        return importance
    with source.hooked(index) as hooked:
        for text in texts:
            ids = source.ids[_draw_sequences(text, max(tokens // source.context, 1), seed)]
            editable = torch.from_numpy(is_usable(ids.numpy(), source.tokenizer))
            importance[heads] = importance[heads].maximum(_rises_in_loss(hooked, ids, editable, heads))
    return importance


def _draw_sequences(text: pd.DataFrame, count: int, seed: int) -> Int[np.ndarray, " chosen"]:
    sequences = text["sequence"].drop_duplicates()
    return sequences.sample(min(count, len(sequences)), random_state=seed).to_numpy(copy=True)


@torch.no_grad()
def _rises_in_loss(
    hooked: HookedCheckpoint, ids: Int[Tensor, "row position"], editable: Bool[Tensor, "row position"], heads: list[int]
) -> Float[Tensor, " head"]:
    metric, rows = next_token_loss(ids), torch.arange(len(ids))
    writes, streams, states = hooked.clean_pass(ids)
    writes = rearrange(writes, "(row position) width -> row position width", row=len(ids))
    scorer = choose_scorer(hooked, metric, states)
    editable = editable.to(writes.device)
    deviation = (writes - writes[editable].mean(0)) * editable[..., None]

    def loss_without(head: int) -> Float[Tensor, ""]:
        name = hooked.layout.names[head]
        change = deviation[..., hooked.layout.columns[head]] @ -hooked.bases[name]
        edits = StreamEdits({hooked.stream_positions[name]: change}, stream_after=streams.__getitem__)
        return scorer.losses(hooked.final_states(ids, edits), rows).sum()

    rises = torch.stack([loss_without(head) for head in heads]) - scorer.unedited.sum()
    return (rises / int(metric.scored.sum())).float().cpu()
