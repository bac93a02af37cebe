"""Turning a checkpoint's files into a model or a tokenizer, with every fault named."""

from tdyn.model.loading.faults import quiet_transformers
from tdyn.model.loading.models import load_model
from tdyn.model.loading.tokenizer import load_tokenizer

__all__ = ["load_model", "load_tokenizer", "quiet_transformers"]
