"""Faster fp32 linear layers on AMD's CPUs, where torch's usual library leaves AVX-512 unused and oneDNN does not."""

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn import Linear, Module

_LEAST_MULTIPLICATIONS = 2**24
"""A smaller product is left to torch, since converting to and from oneDNN's layout has a cost of its own."""


class _OneDnnLinear(Linear):
    def forward(self, input: Float[Tensor, "*batch input"]) -> Float[Tensor, "*batch output"]:
        small = input.numel() * self.out_features < _LEAST_MULTIPLICATIONS
        if small or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        rows = rearrange(input, "... input -> (...) input")
        return super().forward(rows.to_mkldnn()).to_dense().unflatten(0, input.shape[:-1])


def use_faster_products(model: Module) -> None:
    """Switch the model's linear layers to oneDNN, in place, if this CPU gains by it."""
    cpu = torch.cpu.get_capabilities()
    if "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f") and torch.backends.mkldnn.is_available():
        for module in model.modules():
            if type(module) is Linear and module.weight.is_cpu:
                module.__class__ = _OneDnnLinear
