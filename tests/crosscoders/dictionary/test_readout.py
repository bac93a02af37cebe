import torch
from scipy.sparse import csr_array

from crosscoders.dictionary.readout import fit_readout
from tests.crosscoders.sparse_signal import problem


def test_the_readout_gives_only_what_the_checkpoint_holds():
    codes, *_ = problem(0)
    decoders = torch.randn(codes.shape[1], 12, generator=torch.Generator().manual_seed(1))
    decoders[3:] = 0
    activations = (codes - codes.mean(0)) @ decoders
    activations += 0.1 * torch.randn(activations.shape, generator=torch.Generator().manual_seed(2))
    readout = fit_readout(activations, csr_array(codes.numpy()), decoders, active=2)
    read = readout(activations)
    assert (read - codes)[:, :3].abs().mean() < 0.03
    torch.testing.assert_close(readout.mean[:3], codes.mean(0)[:3], atol=0.1, rtol=0)
    assert not read[:, 3:].any()
    assert (readout.explained[:3] > 0.95).all()
    assert (readout.explained[3:] < 0.02).all()
