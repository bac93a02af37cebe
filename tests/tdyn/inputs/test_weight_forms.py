"""Checkpoints that hold their weights twice, or in a form that transformers does not read."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from tdyn import InputError
from tdyn.config.schema import CheckpointConfig
from tdyn.inputs.series.checkpoints import Checkpoint, find_series

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
FORMS = [
    (["model.safetensors"], SHARDS),
    (["model.safetensors"], ["pytorch_model.bin"]),
    (SHARDS, ["model-00002-of-00003.safetensors"]),
    (SHARDS, ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]),
    (["adapter_model.safetensors"], ["adapter_model.bin"]),
]


def weights(dtype=torch.float32, prefix="", change=0.0):
    frozen, trained = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    return {f"{prefix}frozen": frozen.to(dtype, copy=True), f"{prefix}trained": (trained + change).to(dtype)}


def save(folder, files, tensors):
    (folder / ("adapter_config.json" if "adapter" in files[0] else "config.json")).write_text("{}")
    places = {name: files[at % len(files)] for at, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        (torch.save if file.endswith(".bin") else save_file)(part, folder / file)
    if files == SHARDS:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(("used", "other"), FORMS)
@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_stale_weights_are_refused_by_name(used, other, prefix, tmp_path):
    save(tmp_path, used, weights())
    save(tmp_path, other, weights(prefix=prefix, change=1e-5))
    with pytest.raises(InputError, match=f"{used[-1]} and {other[-1]} differ in trained. One is stale"):
        _ = Checkpoint(0, str(tmp_path)).weight_files


@pytest.mark.parametrize(("used", "other"), FORMS)
@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("second", [torch.float32, torch.float16])
def test_the_same_weights_may_be_held_twice(used, other, first, second, tmp_path):
    save(tmp_path, used, weights(first))
    save(tmp_path, other, weights(second) | {"tied": torch.ones(2), "mask": torch.ones(2).bool()})
    assert Checkpoint(0, str(tmp_path)).weight_files == used


class Trap:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_files_that_hold_no_other_weights_are_passed_over(tmp_path):
    save(tmp_path, SHARDS, weights(change=1))
    (tmp_path / SHARDS[0]).unlink()  # saving whole over shards deletes them, and leaves their index
    (tmp_path / SHARDS[1]).write_text("version https://git-lfs.github.com/spec/v1")
    torch.save({"trained": Trap(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    save(tmp_path, ["model.ema.safetensors"], weights(change=1))
    save(tmp_path, ["model.safetensors"], weights())
    assert Checkpoint(0, str(tmp_path)).weight_files == ["model.safetensors"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("place", ["ckpt.pt", "step-100.pth", "checkpoint-100/model.pt", "iter_100/pytorch_model.bin"])
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("key", "kind"), [("model_args", "nanoGPT checkpoint"), ("blocks.0.attn.W_Q", "TransformerLens state dict")]
)
def test_a_state_dict_is_told_how_to_convert(key, kind, listed, place, tmp_path):
    (tmp_path / place).parent.mkdir(exist_ok=True)
    torch.save({key: torch.ones(2), "config": Trap(tmp_path / "ran")}, tmp_path / place)
    series = [CheckpointConfig(path=str(tmp_path / place))] if listed else str(tmp_path)
    with pytest.raises(InputError, match=f"is a {kind}. To convert it.*save_pretrained"):
        _ = find_series(series)[0].base
    assert not (tmp_path / "ran").exists()
