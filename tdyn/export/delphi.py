"""The code as the cached latents that EleutherAI's delphi reads, to have a language model label the features."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from crosscoders.tensors import cut_spans
from tdyn.files import new_folder, write_json
from tdyn.inputs.probe.encoding import PADDING
from tdyn.inputs.probe.tokenization import by_sequence
from tdyn.run_folder.token_latents import TokenLatents

MODULE = "tdyn"
"""delphi groups latents by module, and all components share one code."""
_FEATURES_PER_FILE = 1024
"""delphi loads a file whole."""


def write_delphi(code: TokenLatents, tokenizer: Any, out: Path) -> None:
    """Write `latents/tdyn`, and the `tokenizer` that its config names."""
    ids = by_sequence(code.table, "token_id").numpy()
    filler = next((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None), 0)
    tokens, by_feature = np.where(ids == PADDING, filler, ids), code.values.tocsc()
    with new_folder(out) as folder:
        tokenizer.save_pretrained(folder / "tokenizer")
        (module := folder / "latents" / MODULE).mkdir(parents=True)
        write_json(module / "config.json", {"model_name": str(out.resolve() / "tokenizer"), "ctx_len": ids.shape[1]})
        for span in cut_spans(by_feature.shape[1], _FEATURES_PER_FILE):
            firings = by_feature[:, span].tocsr().tocoo()
            locations = np.stack([*np.divmod(firings.row, ids.shape[1]), firings.col], axis=1).astype(np.uint32)
            arrays = {"locations": locations, "activations": firings.data, "tokens": tokens}
            save_file(arrays, module / f"{span.start}_{span.stop - 1}.safetensors")
