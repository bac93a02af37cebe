from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

import crosscoders
from benchmarks.planted_events import plant_events, score_events
from crosscoders.data.source import TensorSource
from crosscoders.data.statistics import measure_series_stats
from crosscoders.dictionary.latents import Latents
from crosscoders.lineage import trace_codes
from tests.conftest import CPU


@pytest.fixture(scope="module")
def planted():
    return plant_events(each=4, active=3, layers=3, width=24, steps=5, tokens=16384, seed=1)


@pytest.fixture(scope="module")
def fit(planted):
    return crosscoders.fit(planted.checkpoints, features=80, active=3, steps=1000, threshold=0.15, workspace=CPU)


def trace(planted, fit, codes, **options):
    changed = replace(fit, code=Latents(csr_array(codes.astype(np.float32)), fit.code.folds))
    return crosscoders.trace(planted.checkpoints, changed, workspace=CPU, **options)


def verdicts(lineage, original):
    """Gather the events, with features named as in the original code."""
    return {
        (event.step, original[event.feature], event.kind, event.components, frozenset(original[list(event.related)]))
        for event in lineage.events()
    }


def test_the_true_code_gives_every_event_and_no_other(planted, fit):
    lineage = trace(planted, fit, planted.codes)
    scores = score_events(planted, lineage.code.values, lineage.events())
    assert {*scores.precision.values(), *scores.recall.values()} == {1}
    assert scores.decoys_named == scores.splits_called_births == 0


def test_a_fitted_code_gives_nearly_every_event(planted, fit):
    lineage = crosscoders.trace(planted.checkpoints, fit, workspace=CPU)
    scores = score_events(planted, lineage.code.values, lineage.events())
    assert np.mean(list(scores.precision.values())) >= 0.9
    assert np.mean(list(scores.recall.values())) >= 0.9
    assert scores.splits_called_births == 0


@pytest.mark.parametrize("change", ["permute", "rescale", "duplicate", "deal tokens", "complement"])
def test_no_verdict_depends_on_the_freedoms_of_a_fit(planted, fit, change):
    codes = fit.code.values.toarray()
    rng = np.random.default_rng(0)
    features = np.arange(codes.shape[1])
    if change == "deal tokens":
        # Half of a feature's tokens say less of its direction than all do, so this takes the clean code.
        codes = trace(planted, fit, planted.codes).code.values.toarray()
        features = np.arange(planted.codes.shape[1])
    lineage = trace(planted, fit, codes)
    some = features[::3]
    order = rng.permutation(features)
    dealt = rng.random((len(codes), 1)) < 0.5
    kept = codes * np.where(np.isin(features, some), dealt, 1)
    changed, original = {
        "permute": (codes[:, order], order),
        "rescale": (codes * 10 ** rng.uniform(-3, 3, len(features)), features),
        "duplicate": (np.hstack([0.3 * codes[:, some], codes]), np.r_[some, features]),
        "deal tokens": (np.hstack([kept, 5 * (codes - kept)[:, some]]), np.r_[features, some]),
        "complement": (np.hstack([codes, codes.max() - codes[:, some]]), np.r_[features, some]),
    }[change]
    after_change = verdicts(trace(planted, fit, changed), lineage.merged_into[original])
    assert after_change == verdicts(lineage, features)


@pytest.mark.parametrize(("memory", "passes"), [(None, 2), (1e-6, 3)])
def test_codes_that_share_a_pass_get_what_each_would_alone(planted, fit, memory, passes, monkeypatch):
    """The second code has twins, so it takes a further pass. With no room, the cosines lie on disk too."""
    clean = trace(planted, fit, planted.codes).code.values.toarray()
    dealt = np.random.default_rng(0).random((len(clean), 1)) < 0.5
    with_twins = np.hstack([clean[:, :1] * dealt, clean[:, 1:], clean[:, :1] * ~dealt])
    alone = [trace(planted, fit, codes) for codes in (clean, with_twins)]
    source, reads = TensorSource(planted.checkpoints), []
    stats, read = measure_series_stats(source, fit.code.folds, len(planted.checkpoints)), source.read
    monkeypatch.setattr(source, "read", lambda index, spans: reads.append(index) or read(index, spans))
    codes = [Latents(csr_array(codes), fit.code.folds) for codes in (clean, with_twins)]
    together = trace_codes(source, stats, codes, fit.settings.threshold, None, replace(CPU, memory=memory))
    assert reads.count(0) == passes
    for shared, own in zip(together, alone, strict=True):
        assert shared.events() == own.events()
        assert (shared.merged_into == own.merged_into).all()
        torch.testing.assert_close(shared.traces.readable, own.traces.readable, atol=1e-4, rtol=0)


def test_what_token_identity_gives_is_not_born(planted, fit):
    births = [script.features[0] for script in planted.scripts if script.name == "birth"]
    codes = planted.codes.copy()
    lineage = trace(planted, fit, codes, tokens=torch.from_numpy((codes[:, births[0]] * 50).astype(int)))
    assert {event.feature for event in lineage.events() if event.kind == "birth"} == set(births[1:])


def test_a_share_that_falls_because_others_grow_is_no_event():
    generator = torch.Generator().manual_seed(0)
    codes = (torch.rand(16384, 16, generator=generator) < 0.2) * (1 + torch.rand(16384, 16, generator=generator))
    directions = torch.randn(16, 32, generator=generator)
    noise = torch.randn(16384, 32, generator=generator)
    grown = torch.cat([directions[:4], 4 * directions[4:]])
    checkpoints = [{"L0.MLP": codes @ decoders + 0.1 * noise} for decoders in (directions, grown)]
    fit = crosscoders.fit(checkpoints, features=16, active=4, steps=50, workspace=CPU)
    lineage = crosscoders.trace(
        checkpoints, replace(fit, code=Latents(csr_array(codes), fit.code.folds)), workspace=CPU
    )
    assert (lineage.traces.strength.value[1, 0, :4] < lineage.threshold / 2).all()
    assert [event.kind for event in lineage.events()] == ["innate"] * 16


def test_wide_activations_are_read_in_blocks(planted, fit, monkeypatch):
    whole = trace(planted, fit, planted.codes)
    monkeypatch.setattr("crosscoders.lineage.readability.WIDEST_BLOCK", 100)
    blocked = trace(planted, fit, planted.codes)
    features = np.arange(planted.codes.shape[1])
    assert verdicts(blocked, features) == verdicts(whole, features)
    assert not torch.equal(blocked.traces.readable, whole.traces.readable)


@pytest.mark.parametrize(
    ("case", "kind"),
    [("spread", "birth"), ("few tokens", "undecided"), ("few strong", "undecided"), ("few documents", "undecided")],
)
def test_a_birth_needs_more_than_a_few_tokens_and_documents(case, kind):
    generator = torch.Generator().manual_seed(0)
    folds = torch.arange(9216) // 128 % 9
    codes = (torch.rand(9216, 8, generator=generator) < 0.3).float()
    codes[:, 0] = 0
    spread, few = torch.arange(0, 9216, 96), torch.arange(12) * 128 + 5
    documents = torch.cat([torch.arange(32) + 128 * document for document in (0, 2, 5)])
    codes[{"few tokens": few, "few documents": documents}.get(case, spread), 0] = 1
    if case == "few strong":
        codes[spread, 0], codes[few, 0] = 0.3, 1
    directions = torch.randn(8, 32, generator=generator) * torch.tensor([4.0, *[1] * 7])[:, None]
    noise = 0.1 * torch.randn(9216, 32, generator=generator)
    source = TensorSource([{"L0.MLP": codes[:, first:] @ directions[first:] + noise} for first in (1, 0)])
    code = Latents(csr_array(codes), folds)
    lineage = crosscoders.trace_source(source, measure_series_stats(source, folds, 2), code, 0.1, None, CPU)
    (event,) = (event for event in lineage.events() if event.feature == 0)
    assert (event.step, event.kind) == (1, kind)
    assert ("rests on a few" in event.evidence) == (kind == "undecided")


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ([1, 1, 0, 0], [0, 1, 1, 0], "migration"),
        ([0.5, 1, 1, 0], [0, 1, 1, 1], "spread"),
        ([1, 1, 1, 0], [0, 1, 1, 0.5], "retreat"),
    ],
)
def test_a_feature_migrates_only_if_it_leaves_half_of_its_components(before, after, kind):
    generator = torch.Generator().manual_seed(0)
    folds = torch.arange(9216) // 128 % 9
    codes = (torch.rand(9216, 4, generator=generator) < 0.3).float()
    directions, noise = torch.randn(4, 32, generator=generator), 0.1 * torch.randn(9216, 32, generator=generator)

    def writes(sizes):
        return {
            f"L0.H{at}": codes * torch.tensor([size, 1, 1, 1]) @ directions + noise for at, size in enumerate(sizes)
        }

    source, code = TensorSource([writes(before), writes(after)]), Latents(csr_array(codes), folds)
    lineage = crosscoders.trace_source(source, measure_series_stats(source, folds, 2), code, 0.05, None, CPU)
    assert [(event.feature, event.kind) for event in lineage.events() if event.step] == [(0, kind)]
