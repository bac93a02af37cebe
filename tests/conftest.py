import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from crosscoders import Workspace
from tdyn import Pipeline, load_config
from tdyn.cli import app
from tdyn.toy.config import ToyConfig
from tdyn.toy.training import train_toy

ROOT = Path(__file__).parent.parent
CPU = Workspace(torch.device("cpu"))
SMALL = [
    "dictionary={features: 64, active: 6, steps: 200, rank: 64}",
    "intervene={tokens: 256, edges: 2, features: 1, audit: 2, components: 2}",
    "links.count=1",
    "forecast.cutoffs=1",
    "wandb.mode=disabled",
    "device=cpu",
]


@pytest.fixture(autouse=True, scope="session")
def _no_network():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """Six checkpoints, at steps 0 to 150. Sums join the mix after step 60."""
    mix = {0: {"grammar": 1, "facts": 1}, 60: {"grammar": 1, "facts": 1, "sums": 1}}
    config = ToyConfig(steps=150, save_every=30, mix=mix, width=32, heads=2, context=16, probe_documents=160)
    return train_toy(config, tmp_path_factory.mktemp("toy"), progress=False).parent


@pytest.fixture
def series(toy, tmp_path):
    """A copy of the toy series to damage."""
    return shutil.copytree(toy, tmp_path / "series")


def pipeline(series, out, *overrides):
    return Pipeline(load_config(series / "tdyn.yaml", [*SMALL, *overrides]), out, progress=False)


def written(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


def stamps(folder):
    return {path.parent.relative_to(folder).as_posix(): path.stat().st_mtime_ns for path in folder.rglob("record.json")}


def labels_of(*steps):
    return {"labels/features", *(f"labels/step-{step}" for step in steps or range(0, 151, 30))}


def redone(folder, work):
    """The pieces of a run folder that the work measures anew."""
    before = stamps(folder)
    work()
    written = {name for name, stamp in stamps(folder).items() if before.get(name) != stamp}
    return {name for name in written if not name.startswith(("earlier/", "judged/"))}


@pytest.fixture(scope="session")
def finished(toy, tmp_path_factory):
    return pipeline(toy, tmp_path_factory.mktemp("run")).run()


def cli(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)


@pytest.fixture
def out(finished, tmp_path):
    """A copy of the finished run to change."""
    return shutil.copytree(finished.folder, tmp_path / "moved")
