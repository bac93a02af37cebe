"""What a notebook or a training script may have set in torch before it calls us."""

from contextlib import contextmanager

import torch


@contextmanager
def matmul_precision(precision):
    before = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    torch.set_float32_matmul_precision(precision)
    try:
        yield
        assert torch.backends.cuda.matmul.fp32_precision == "tf32", "the caller's setting must come back"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = before


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype, "the caller's setting must come back"
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def everything_changed(device):
    """The default device is one that holds no data, unless there is a real one to take."""
    with (
        matmul_precision("medium"),
        default_dtype(torch.float64),
        torch.autocast(device, torch.bfloat16),
        torch.inference_mode(),
        torch.device("meta" if device == "cpu" else device),
    ):
        yield
