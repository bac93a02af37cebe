import pytest
import torch
from scipy.sparse import csr_array

from crosscoders import Workspace
from crosscoders.data.ridge import StreamingRidge
from crosscoders.dictionary.readout import fit_readout
from tests.conftest import CPU
from tests.crosscoders.sparse_signal import problem

TINY = Workspace(torch.device("cpu"), memory=1e-7)


def checkpoint():
    codes, *_ = problem(0)
    decoders = torch.randn(codes.shape[1], 12, generator=torch.Generator().manual_seed(1))
    decoders[3:] = 0
    activations = (codes - codes.mean(0)) @ decoders
    activations += 0.1 * torch.randn(activations.shape, generator=torch.Generator().manual_seed(2))
    return activations, codes, decoders


def test_the_readout_gives_only_what_the_checkpoint_holds():
    activations, codes, decoders = checkpoint()
    readout = fit_readout([activations], csr_array(codes.numpy()), decoders, 2, CPU)
    read = readout(activations)
    assert (read - codes)[:, :3].abs().mean() < 0.03
    torch.testing.assert_close(readout.mean[:3], codes.mean(0)[:3], atol=0.1, rtol=0)
    assert not read[:, 3:].any()
    assert (readout.explained[:3] > 0.95).all()
    assert (readout.explained[3:] < 0.02).all()
    torch.testing.assert_close(readout.usual[:3], (codes.square().sum(0) / codes.sum(0))[:3], atol=0, rtol=0.15)


def test_neither_the_budget_nor_the_chunks_change_the_readout():
    activations, codes, decoders = checkpoint()
    whole, streamed = (
        fit_readout(chunks, csr_array(codes.numpy()), decoders, 2, workspace)
        for chunks, workspace in [([activations], CPU), (activations.split(37), TINY)]
    )
    torch.testing.assert_close(streamed(activations), whole(activations), atol=1e-3, rtol=0)
    torch.testing.assert_close(streamed.explained, whole.explained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("workspace", [CPU, TINY])
def test_the_streamed_regression_equals_the_closed_form(workspace, monkeypatch):
    monkeypatch.setattr("crosscoders.data.ridge._PANEL", 16)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(200, 70, generator=generator) + 0.3
    codes = (torch.randn(200, 5, generator=generator) - 1).relu()
    ridge = StreamingRidge(70, 5, workspace)
    for rows in torch.arange(200).split(60):
        ridge.add(inputs[rows], csr_array(codes[rows].numpy()))
    expected = torch.linalg.solve(inputs.T @ inputs + 7 * torch.eye(70), inputs.T @ (codes - codes.mean(0)))
    torch.testing.assert_close(ridge.solve(7.0), expected)
