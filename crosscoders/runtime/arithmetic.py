"""Keeping results independent of what the calling program has set in torch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """Take matrix products on the device in `fp32`, `tf32` or `bf16`, whatever the program has set."""
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = cuda.fp32_precision, cpu.fp32_precision
    cuda.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    cpu.fp32_precision = "ieee"  # `set_float32_matmul_precision("medium")` reaches the CPU too
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            yield
    finally:
        cuda.fp32_precision, cpu.fp32_precision = before


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Compute as a new process would: in true fp32, with new tensors on the CPU, and with gradients allowed.

    Every public function that computes runs in this, as a decorator. The caller's settings come back afterwards.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(computing_in("fp32", torch.device(kind)))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # a device context slows every call into torch
            stack.enter_context(torch.device("cpu"))
        yield
