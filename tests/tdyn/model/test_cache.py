"""A damaged cache file is made again."""

import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.conftest import pipeline


def zero_some_values(path):
    content = path.read_bytes()
    path.write_bytes(content[:-200] + bytes(100) + content[-100:])


def drop_a_row(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"values": tensors["values"][1:]}, path, metadata)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-10]),
    "empty": lambda path: path.write_bytes(b""),
    "zeroed": zero_some_values,
    "misshapen": drop_a_row,
    "other tensors": lambda path: save_file({"other": torch.ones(1)}, path),
    "another span": lambda path: shutil.copy(next(path.parent.glob("0-*")), path),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_file_damaged_midway_through_a_reading_is_made_again(damage, toy, tmp_path, monkeypatch):
    monkeypatch.setattr("tdyn.model.activations._SPAN_TOKENS", {"cpu": 512})
    source = pipeline(toy, tmp_path).source
    sound = torch.cat(list(source.read(1, source.spans)))
    reading = source.read(1, source.spans)
    first = next(reading)
    damage(next(tmp_path.glob(f"cache/*/{source.spans[1].start}-*")))
    assert torch.cat([first, *reading]).equal(sound)
    monkeypatch.setattr(source, "hooked", pytest.fail)
    assert torch.cat(list(source.read(1, source.spans))).equal(sound)
