"""Phrases: the runs of tokens in which features nearly always fire, and how well a checkpoint knows each."""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int, Integer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from crosscoders.tensors import cut_spans
from tdyn.causal.tasks.metrics import LogProbabilities
from tdyn.inputs.probe.encoding import PADDING
from tdyn.interpret.views import Views
from tdyn.model.hooked import HookedCheckpoint
from tdyn.run_folder.token_latents import TokenLatents

_FIRINGS = 32
"""A feature's phrase is sought about this many of its strongest firings. More would reach weak and stray ones."""
_SHARED = 0.75
"""The phrase goes on while this share of the firings have it. Less would give a phrase to features of one word."""
_LEAST_DOCUMENTS = 5
"""What fewer documents have is their own subject, and no phrase."""
_REACH = 24
"""A phrase is followed for this many tokens either side of the firing."""
_MOST_PHRASES = 256
"""Every checkpoint is run on the phrases, so only this many are kept, the longest first."""
_EXAMPLES, _LEAD_IN = 3, 8
"""A phrase is tried in this many places, after this many tokens of each. More would be steadier, and slower."""
_EXAMPLES_AT_ONCE = 128
"""A batch is padded to its longest phrase, so larger ones would waste more."""


def find_phrases(code: TokenLatents, views: Views) -> pd.DataFrame:
    """Make a row for each phrase, with its `text`, token `ids`, `features`, and `rows` of the probe where it starts."""
    features_of: dict[tuple[int, ...], list[int]] = defaultdict(list)
    rows_of: dict[tuple[int, ...], list[int]] = {}
    if "token_id" in code.table:
        ids, sequence, document = (code.table[name].to_numpy() for name in ("token_id", "sequence", "document"))
        for feature in range(code.values.shape[1]):
            peaks, _ = code.strongest(feature, _FIRINGS)
            rows = peaks[:, None] + np.arange(-_REACH, _REACH + 1)
            inside = (rows >= 0) & (rows < len(ids)) & (sequence.take(rows, mode="clip") == sequence[peaks, None])
            windows = np.where(inside, ids.take(rows, mode="clip"), PADDING)
            sharing, columns = _shared_run(windows)
            _, firsts = np.unique(document[peaks[sharing]], return_index=True)
            if columns.stop - columns.start > 1 and len(firsts) >= _LEAST_DOCUMENTS:
                phrase = tuple(windows[sharing[0], columns].tolist())
                features_of[phrase].append(feature)
                rows_of.setdefault(phrase, rows[sharing[firsts[:_EXAMPLES]], columns.start].tolist())
    longest = sorted(features_of, key=len, reverse=True)[:_MOST_PHRASES]
    return pd.DataFrame(
        [(views.spell(ids), list(ids), features_of[ids], rows_of[ids]) for ids in longest],
        columns=["text", "ids", "features", "rows"],
    )


def _shared_run(windows: Integer[np.ndarray, "firing offset"]) -> tuple[Integer[np.ndarray, " _sharing"], slice]:
    """Grow a run of columns from the middle one, and return it with the windows that agree on all of it."""
    sharing, ends = np.arange(len(windows)), [_REACH, _REACH]
    for side, columns in (1, range(_REACH, windows.shape[1])), (0, range(_REACH - 1, -1, -1)):
        for column in columns:
            tokens = windows[sharing, column]
            distinct, counts = np.unique(tokens[tokens != PADDING], return_counts=True)
            if not len(distinct) or counts.max() < _SHARED * len(windows):
                break
            sharing, ends[side] = sharing[tokens == distinct[counts.argmax()]], column + side
        if ends[1] == _REACH:
            break
    return sharing, slice(*ends)


@torch.no_grad()
def phrase_surprisal(
    hooked: HookedCheckpoint, ids: Int[Tensor, "sequence position"], phrases: pd.DataFrame
) -> Float[np.ndarray, " phrase"]:
    """Give −log p of the rest of each phrase after its first token, in nats, as a mean over its examples."""
    if phrases.empty:
        return np.zeros(0)
    examples = phrases[["ids", "rows"]].explode("rows")
    texts, marks = [], []
    for phrase, row in zip(examples["ids"], examples["rows"], strict=True):
        sequence, start = divmod(int(row), ids.shape[1])
        # The sequence's first token stays, because many models need their own there.
        lead_in = torch.cat([ids[sequence, : min(start, 1)], ids[sequence, max(start - _LEAD_IN, 1) : start]])
        texts.append(torch.cat([lead_in, torch.tensor(phrase)]))
        marks.append(torch.arange(len(texts[-1]) - 1) >= len(lead_in))
    surprisals = []
    for span in cut_spans(len(texts), _EXAMPLES_AT_ONCE):
        tokens, scored = pad_sequence(texts[span], True, PADDING), pad_sequence(marks[span], True)
        metric = LogProbabilities(tokens[:, 1:, None].clamp_min(0), scored[..., None].float())
        surprisals.append(metric.of_runs(hooked.logit_runs(tokens[:, :-1], scored), torch.arange(len(tokens))).cpu())
    return pd.Series(torch.cat(surprisals).numpy(), examples.index).groupby(level=0).mean().to_numpy()
