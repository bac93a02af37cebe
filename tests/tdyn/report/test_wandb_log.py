import json
import os
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tdyn import load_config, open_run
from tdyn.report.wandb_log import choose_mode, log_curves
from tests.conftest import pipeline

TABLES = {"findings", "features", "events", "effects", "coverage", "backtest", "roles", "changes", "phrases"}
TABLES |= {"mechanisms", "mechanism_effects", "links", "link_onsets"}


def read_records(path):
    """An offline run is a LevelDB-style log: 32 KiB blocks of fragments, each with a 7-byte header."""
    data = path.read_bytes()
    at = 7
    pending = b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : (at := at + 7 + length)]
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.fixture
def out(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "WANDB_DATA_DIR", "WANDB_CACHE_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    yield shutil.copytree(finished.folder, tmp_path / "out")
    wandb.teardown()


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_a_run_is_logged_offline_also_when_there_is_no_key(toy, out, mode, monkeypatch):
    monkeypatch.setattr("getpass.getpass", pytest.fail)
    run = pipeline(toy, out, f"wandb={{mode: {mode}}}").report()
    (log,) = out.glob("wandb/offline-run-*/*.wandb")
    rows = history(read_records(log))
    fvu = {row["checkpoint/step"]: row["checkpoint/fvu"] for row in rows if "checkpoint/fvu" in row}
    assert fvu == pytest.approx(run.fvu_by_step["fvu"].to_dict())
    assert [row["training/sketch_fvu"] for row in rows if "training/step" in row] == list(run.training["sketch_fvu"])


def history(records):
    rows = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


def test_an_analysis_is_one_run_with_its_config_tables_and_report(toy, out, monkeypatch):
    monkeypatch.setattr("tdyn.report.wandb_log.MOST_ROWS", 20)
    identities = []
    for overrides in [], ["lineage.second_seed=false"], ["dictionary.threshold=0.1"]:
        analysis = pipeline(toy, out, "wandb.mode=offline", *overrides)
        analysis.lineage()
        analysis.report()
        identities.append(sorted(path.name for path in out.glob("wandb/offline-run-*/*.wandb")))
    assert identities[0] == identities[1]
    assert len(set(identities[2])) == 2

    (log,) = out.glob(f"wandb/offline-run-*/{identities[0][0]}")
    records = list(read_records(log))
    config = {item.key: json.loads(item.value_json) for record in records for item in record.config.update}
    assert config["lineage"] == {"second_seed": False}
    artifacts = {record.artifact.type: record.artifact for record in records if record.HasField("artifact")}
    assert {entry.path for entry in artifacts["report"].manifest.contents} == {"report.html", "summary.json"}
    tables = {
        path.name.rsplit("_", 2)[0]: json.loads(path.read_bytes())
        for path in log.parent.glob("files/media/table/tables/*")
    }
    assert set(tables) == TABLES - {"mechanism_effects"}  # they were of the first lineage
    assert max(len(table["data"]) for table in tables.values()) == 20
    features = pd.DataFrame(tables["features"]["data"], columns=tables["features"]["columns"])
    assert features["tokens"].str.startswith("[").all()
    assert features["label"].notna().all()


def test_an_offline_log_is_whole_and_replaces_only_its_own_files(toy, out, tmp_path):
    pipeline(toy, out, "wandb.mode=offline").report()
    (old,) = out.glob("wandb/offline-run-*")
    mine = {old / "notes.txt", old / "files" / "plot.png"}
    for path in mine:
        path.write_text("mine")
    pipeline(toy, out, "wandb.mode=offline").report()
    assert set(old.rglob("*")) == {*mine, old / "files"}
    assert os.environ["WANDB_DATA_DIR"] == str(tmp_path)

    (log,) = out.glob("wandb/offline-run-*/*.wandb")
    records = list(read_records(log))
    staged = [Path(entry.local_path) for record in records for entry in record.artifact.manifest.contents]
    assert len(staged) == len(TABLES) + 2
    assert all(path.is_file() and path.is_relative_to(log.parent) for path in staged)
    assert all(path.resolve().is_relative_to(log.parent) for path in log.parent.rglob("*"))
    saved = {file.path for record in records for file in record.files.files}
    assert {"report.html", "summary.json"} < saved
    assert all((log.parent / "files" / name).is_file() and not Path(name).is_absolute() for name in saved)


def test_a_resumed_run_gets_only_the_curves_that_it_lacks(toy, finished, out):
    rows = []
    tracked = SimpleNamespace(summary={}, log=rows.append, define_metric=lambda *_, **__: None)
    shutil.rmtree(out / "intervene")
    log_curves(tracked, open_run(out))
    rows.clear()
    log_curves(tracked, finished)
    assert {name for row in rows for name in row} == {
        f"checkpoint/{name}" for name in ("step", *finished.losses["task"])
    }


def test_a_failure_of_wandb_costs_no_result(toy, out, monkeypatch, caplog):
    (out / "report.html").unlink()
    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    pipeline(toy, out, "wandb.mode=offline").report()
    assert (out / "report.html").exists()
    assert "W&B logging (offline) failed" in caplog.text


@pytest.mark.parametrize(
    ("configured", "environment", "expected"),
    [
        ("{}", "", "offline"),
        ("{mode: online}", "", "online"),
        ("{mode: offline}", "online", "online"),
        ("{mode: online}", "offline", "offline"),
        ("{mode: online}", "disabled", "disabled"),
    ],
)
def test_the_environment_overrides_the_config(toy, monkeypatch, configured, environment, expected):
    monkeypatch.setenv("WANDB_MODE", environment)
    assert choose_mode(load_config(toy / "tdyn.yaml", [f"wandb={configured}"]).wandb) == expected
