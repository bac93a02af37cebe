"""A small regression problem with a known sparse code."""

import torch

from crosscoders.data.folds import assign_folds
from crosscoders.data.source import TensorSource
from crosscoders.data.statistics import measure_series_stats


def problem(seed, tokens=5000, signal=1.0, rate=0.2):
    generator = torch.Generator().manual_seed(seed)
    codes = (torch.rand(tokens, 6, generator=generator) < rate) * (1 + torch.rand(tokens, 6, generator=generator))
    directions = signal * torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    writes = codes @ directions + torch.randn(tokens, 10, generator=generator) + 5
    source = TensorSource([{"L0.H0": writes[:, :4], "L0.MLP": writes[:, 4:]}])
    folds = assign_folds(torch.arange(tokens) // 10, seed)
    return codes, writes, source, measure_series_stats(source, folds, 1)[0], folds
