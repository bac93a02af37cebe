"""A checkpoint's config, and the part of it that decides what the model computes."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.inputs.series.state_dicts import NANOGPT, TRANSFORMER_LENS
from tdyn.model.loading.faults import reading

_WITHOUT_EFFECT = re.compile(
    "|".join(
        [
            r"^_|_version$|^(architectures|auto_map|id2label|label2id|problem_type)$",  # descriptions
            r"token_(id|index)$|^(use_cache|cache_implementation|return_dict)$|^output_(\w+_logits|attentions|hidden_states)$",
            r"drop|initializer|^init_|loss|jitter|gradient_checkpointing",  # used only in training
            r"^(summary|classifier)_|^num_nextn_predict_layers$",  # other heads
            r"dtype$|^(pretraining_tp|slow_but_exact|reorder_and_upcast_attn|chunk_size_feed_forward)$",  # rounding
            r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len|seq_length)$",  # checked against the probe
            r"^(vocab_size|n_inner|tie_word_embeddings)$",  # checked against the weights
            r"^(use_sliding_window|max_window_layers|type|is_decoder)$",  # superseded by other settings
        ]
    )
)
"""These settings may differ between checkpoints. Any other that the architecture declares is taken to matter."""
_ALWAYS_READ = frozenset({"model_type", "rope_parameters", "is_causal"})
"""transformers obeys these whether or not an architecture declares them."""
_WHEN_ABSENT = {"partial_rotary_factor": 1.0, "is_causal": True}
_SAME_FUNCTION = {"gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh", "swish": "silu"}
_FOREIGN_KEYS = {"block_size": f"It is {NANOGPT}", "d_head": f"It is {TRANSFORMER_LENS}"}


def load_model_config(checkpoint: Checkpoint) -> Any:
    """Load the config of the checkpoint, or of its base if it is an adapter."""
    from transformers import AutoConfig

    whole = checkpoint.base or checkpoint
    with reading(checkpoint):
        small = [whole.small_file(name) for name in whole.needed_files if name not in whole.weight_files]
        try:
            return AutoConfig.from_pretrained(small[0].parent, trust_remote_code=whole.trusted)
        except ValueError as error:
            saved = json.loads(whole.small_file("config.json").read_bytes())
            if "model_type" not in saved and (keys := saved.keys() & _FOREIGN_KEYS.keys()):
                raise ValueError(f"its config.json has no model_type. {_FOREIGN_KEYS[min(keys)]}") from error
            raise


def computing_settings(config: Any) -> dict[str, Any]:
    """Give the settings that change the model's output, with defaults filled in. Inner ones are named `outer.inner`."""
    return dict(_leaves(config))


def _leaves(group: Any) -> Iterator[tuple[str, Any]]:
    for key, value in (group if isinstance(group, Mapping) else _declared(group)).items():
        if _WITHOUT_EFFECT.search(str(key)) or value is None or value == _WHEN_ABSENT.get(key):
            continue
        if isinstance(value, Mapping) or hasattr(value, "to_dict"):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in _leaves(value))
        elif isinstance(value, str):
            yield key, _SAME_FUNCTION.get(value, value)
        else:
            yield key, list(value) if isinstance(value, tuple) else value


def _declared(config: Any) -> dict[str, Any]:
    """Leave out the keys that other programs have put in the file, which the model never reads."""
    kinds = type(config).__mro__
    names = {name for kind in kinds for name in inspect.signature(kind.__init__).parameters} | _ALWAYS_READ  # type: ignore[misc]
    return {name: getattr(config, name) for name in config.to_dict() if name in names}
