"""What a fit and its lineage ask of a GPU: memory within the budget, few waits and transfers, and no large host work.

The job is Pythia-160M's with every length divided by 64, so that its arrays are 4,096 times smaller and in proportion.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.sparse import random_array

from crosscoders import Layout, Settings, Workspace
from crosscoders.data import PackedActivations, assign_folds
from crosscoders.data.statistics import measure_series_stats
from crosscoders.dictionary import Latents, match_features
from crosscoders.dictionary.sketch import Sketch
from crosscoders.dictionary.training import train_autoencoder
from crosscoders.fitting import learn_code
from crosscoders.footprint import Footprint
from crosscoders.lineage import trace_codes
from crosscoders.runtime import GB
from crosscoders.strength import StrengthMeter
from crosscoders.tensors import cut_spans
from tdyn.interpret.mechanisms import share_spanned
from tests.conftest import CPU
from tests.device_use import DeviceUse

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")
H100_BUDGET = 42.5
TOKENS, SPAN, WIDTH, FEATURES, TYPES, BLOCK = 8192, 512, 288, 256, 128, 64
"""There are fewer tokens than in proportion, for speed. More features fire on each, so the code is as large."""
SETTINGS = Settings(FEATURES, active=11, threshold=0.05, rank=32, anchors=12, steps=4)
SCALED = Workspace(CUDA, H100_BUDGET / 4096)


class Model:
    """A source that makes each span on the device, as a model does. Checkpoint 0 lacks the first eight features."""

    def __init__(self, code, device):
        self.layout, self.spans = Layout.of({"L0.H0": WIDTH // 2, "L0.MLP": WIDTH // 2}), cut_spans(TOKENS, SPAN)
        self._device = device
        directions = np.random.default_rng(0).standard_normal((FEATURES, WIDTH), np.float32)
        self._writes = [torch.from_numpy(code[:, first:] @ directions[first:]) for first in (8, 0)]

    def read(self, checkpoint, spans):
        return (self._writes[checkpoint > 0][span].clone() for span in spans)

    def read_packed(self, checkpoint, spans):
        for writes in self.read(checkpoint, spans):
            yield PackedActivations(writes.to(self._device).bfloat16(), torch.zeros(WIDTH, device=self._device))


@pytest.fixture(scope="module")
def job():
    values = random_array((TOKENS, FEATURES), density=SETTINGS.active / FEATURES, format="csr", dtype="f4", rng=0)
    code, source = Latents(values, assign_folds(torch.arange(TOKENS) // 128)), Model(values, CUDA)
    stats, token_ids = measure_series_stats(source, code.folds, 2), torch.arange(TOKENS) % TYPES
    return SimpleNamespace(code=code, source=source, stats=stats, token_ids=token_ids)


@pytest.fixture(autouse=True)
def _in_proportion(monkeypatch):
    for module in "footprint", "lineage.readability":
        monkeypatch.setattr(f"crosscoders.{module}.WIDEST_BLOCK", BLOCK)
    for module in "footprint", "dictionary.encoder":
        monkeypatch.setattr(f"crosscoders.{module}.ENCODED_AT_ONCE", 256)
    for module in "footprint", "sparse":
        monkeypatch.setattr(f"crosscoders.{module}.ROWS_AT_ONCE", SPAN)
    monkeypatch.setattr(Settings, "batch", 256)


def test_pythia_160m_fits_an_h100(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(Workspace, "fast_type", torch.bfloat16)
    sizes = {"tokens": 2**22, "span": 2**15, "width": 18432, "components": 156, "features": 16384, "active": 96}
    footprint = Footprint(Workspace(CUDA, H100_BUDGET), steps=32, token_types=8193, rank=2048, anchors=12, **sizes)
    assert max(footprint.learning, footprint.measuring, footprint.tracing(2)) <= H100_BUDGET * GB
    assert footprint.spilled_in_learning == 0
    assert footprint.spilled_in_tracing(2) < 18 * GB


def assert_as_stated(use, stated, workspace):
    assert 0.75 * stated <= use.peak <= stated <= workspace.budget


@needs_gpu
def test_the_sample_and_the_sketch_stay_on_the_device(job):
    workspace = replace(SCALED, memory=1.1 * SCALED.memory)  # a batch cannot be as small as the proportion asks
    stats, settings = job.stats[1:] * 12, replace(SETTINGS, active=4)
    with DeviceUse() as use:
        learn_code(job.source, stats, job.code.folds, torch.arange(12.0), settings, 0, workspace)
    footprint = Footprint.of(job.source, settings, 12, workspace)
    assert_as_stated(use, footprint.learning, workspace)
    assert use.peak > workspace.budget / 2
    read = 2 * 12 * 4 * TOKENS * WIDTH  # this source's own transfers, for the sample and for the sketch
    assert use.bytes_moved - read < workspace.budget / 2


@needs_gpu
def test_a_sketch_that_would_not_fit_is_rounded_and_gives_as_good_a_code(job, monkeypatch):
    def learn():
        curves, settings = [], replace(SETTINGS, steps=26)
        arguments = job.source, job.stats[1:], job.code.folds, torch.zeros(1), settings, 0, Workspace(CUDA)
        code = learn_code(*arguments, lambda _, curve: curves.append(curve))
        return curves[0][-1]["sketch_fvu"], code.values.nnz

    monkeypatch.undo()  # large batches are quicker
    whole = learn()
    monkeypatch.setattr(Footprint, "beside_sketch", Workspace(CUDA).budget - 3 * TOKENS * SETTINGS.rank)
    assert Footprint.of(job.source, SETTINGS, 1, Workspace(CUDA)).sketch_type == Workspace(CUDA).fast_type
    assert learn() == pytest.approx(whole, rel=0.03)


@needs_gpu
def test_the_host_does_not_wait_at_each_step_of_the_code():
    coordinates = torch.randn(512, 8, generator=torch.Generator().manual_seed(0)).to(CUDA)
    sketch = Sketch(None, coordinates, torch.eye(8, device=CUDA)[None])
    settings = Settings(features=16, active=3, threshold=0.1, rank=8, anchors=1, steps=100)
    with DeviceUse() as use:
        train_autoencoder(sketch, torch.arange(512), settings, torch.Generator().manual_seed(0), Workspace(CUDA))
    assert use.waits <= 12


@needs_gpu
def test_decoders_are_measured_within_the_budget(job):
    with DeviceUse() as use:
        StrengthMeter(job.source, job.code, SCALED).measure_series(dict(enumerate(job.stats)))
    assert_as_stated(use, Footprint.of(job.source, SETTINGS, 2, SCALED).measuring, SCALED)


@needs_gpu
@pytest.mark.parametrize(("codes", "budgets"), [(1, 1), (2, 2)])
def test_lineage_is_traced_within_the_budget_and_solves_nothing_on_the_host(job, codes, budgets):
    workspace = replace(SCALED, memory=budgets * SCALED.memory)
    with DeviceUse() as use:
        lineages = trace_codes(job.source, job.stats, [job.code] * codes, 0.05, job.token_ids, workspace)
        born = [event.feature for event in lineages[-1].events() if event.kind == "birth"]
    assert born == list(range(8))
    assert use.host_factorisations == []
    footprint = Footprint.of(job.source, SETTINGS, 2, workspace, job.token_ids)
    assert_as_stated(use, footprint.tracing(codes), workspace)


@needs_gpu
def test_codes_are_matched_on_the_device_as_on_the_cpu(job):
    first = job.code.values
    second = (first[:, ::-1] + first.multiply(np.linspace(0, 2, FEATURES, dtype="f4"))).tocsr()
    with DeviceUse() as use:
        matches = match_features(first, second, CUDA)
    assert use.peak > 8 * FEATURES**2
    for ours, theirs in zip(matches, match_features(first, second, CPU.device), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    own, decoders = first[:, :8], np.eye(8)
    assert share_spanned(own, decoders, second, CUDA) == pytest.approx(share_spanned(own, decoders, second), abs=1e-4)
