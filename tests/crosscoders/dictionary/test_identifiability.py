import torch

from crosscoders.dictionary.identifiability import find_unidentified


def test_what_cannot_be_identified_is_named():
    generator = torch.Generator().manual_seed(0)
    codes = (torch.rand(4000, 12, generator=generator) < 0.1) * (1 + torch.rand(4000, 12, generator=generator))
    codes[:, 1], codes[:, 2], codes[:, 3] = 2 * codes[:, 0], 1.5, 0
    codes[:, 4] = codes[:, 5] + codes[:, 6]
    groups = find_unidentified(4000 * codes.T.cov(), codes.square().sum(0))
    assert [(group.kind, group.features) for group in groups] == [
        ("constant", (2,)),
        ("together", (0, 1)),
        ("together", (4, 5, 6)),
    ]


def test_large_sets_that_are_known_only_in_sum_are_named_whole():
    generator = torch.Generator().manual_seed(0)
    positions = torch.eye(100).repeat(40, 1)
    copies = torch.rand(4000, 1, generator=generator) + 0.01 * torch.rand(4000, 6, generator=generator)
    codes = torch.cat([positions, copies - 0.3, torch.rand(4000, 3, generator=generator)], 1).relu()
    groups = find_unidentified(4000 * codes.T.cov(), codes.square().sum(0))
    assert [group.features for group in groups] == [tuple(range(100)), tuple(range(100, 106))]
