"""The tokens that a feature's write promotes, by the direct path through the final norm and the LM head."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
import torch

from tdyn.inputs.probe.tokenization import spell
from tdyn.model.activations import ModelActivations

_TOKENS, _FEATURES_AT_ONCE = 10, 256


def promoted_tokens(source: ModelActivations, index: int, directions: Callable[[str], np.ndarray]) -> pd.DataFrame:
    """`directions` gives a component's v in the stream. `score` is in standard deviations over the vocabulary."""
    components = source.layout.components
    # A stream already holds what the other components wrote.
    writers = [each.name for each in components if each.kind != "residual"] or [components[-1].name]
    writes = torch.as_tensor(sum(map(directions, writers)))
    features, ranked = writes.any(1).nonzero()[:, 0], []
    with source.hooked(index) as hooked:
        bias = hooked.unembed(torch.zeros_like(writes[:1]))
        for chosen in features.split(_FEATURES_AT_ONCE):
            unit = torch.nn.functional.normalize(writes[chosen]) * writes.shape[1] ** 0.5
            logits = (hooked.unembed(unit) - bias)[:, : len(source.tokenizer)]
            scores = (logits - logits.mean(1, keepdim=True)) / logits.std(1, keepdim=True).clamp_min(1e-30)
            ranked.append(scores.topk(min(_TOKENS, scores.shape[1])))
    scores, ids = (torch.cat(each).cpu() for each in zip(*ranked, strict=True))
    table = pd.DataFrame(
        {"feature": features.repeat_interleave(ids.shape[1]).numpy(), "token_id": ids.flatten().numpy()}
    )
    spelled = table["token_id"].map(cache(partial(spell, source.tokenizer)))
    return table.assign(token=spelled.astype("str"), score=scores.flatten().numpy())
