"""The tokens that a feature's write promotes, by the direct path through the final norm and the LM head."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch.nn.functional import normalize

from tdyn.inputs.probe.encoding import spell
from tdyn.model.hooked import HookedCheckpoint

_TOKENS_PER_FEATURE = 10
"""This many are enough to show a feature's theme, and few enough to read at a glance."""
_FEATURES_AT_ONCE = 256
"""Each feature has a logit for the whole vocabulary, so this bounds the memory."""


def promoted_tokens(
    hooked: HookedCheckpoint, tokenizer: Any, directions: Callable[[str], Float[np.ndarray, "feature d_model"]]
) -> pd.DataFrame:
    """List the tokens whose logits each feature raises most.

    `directions` gives a component's decoders in the residual stream, and a feature's write is their sum over the
    components. The table's `score` is the rise in the logit, in standard deviations over the vocabulary.
    """
    components = hooked.layout.components
    # A stream already holds what the other components wrote.
    writers = [component.name for component in components if component.kind != "residual"] or [components[-1].name]
    writes = torch.as_tensor(sum(map(directions, writers)))
    features = writes.any(1).nonzero()[:, 0]
    ranked = []
    bias = hooked.unembed(torch.zeros_like(writes[:1]))
    for batch in features.split(_FEATURES_AT_ONCE):
        unit_rms = normalize(writes[batch]) * writes.shape[1] ** 0.5
        logits = (hooked.unembed(unit_rms) - bias)[:, : len(tokenizer)]
        scores = (logits - logits.mean(1, keepdim=True)) / logits.std(1, keepdim=True).clamp_min(1e-30)
        ranked.append(scores.topk(min(_TOKENS_PER_FEATURE, scores.shape[1])))
    scores = torch.cat([top.values for top in ranked]).cpu()
    ids = torch.cat([top.indices for top in ranked]).cpu()
    table = pd.DataFrame(
        {"feature": features.repeat_interleave(ids.shape[1]).numpy(), "token_id": ids.flatten().numpy()}
    )
    spelled = table["token_id"].map(cache(partial(spell, tokenizer)))
    return table.assign(token=spelled.astype("str"), score=scores.flatten().numpy())
