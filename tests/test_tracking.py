import json
import shutil
import struct

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tdyn import load_config
from tdyn.tracking import choose_mode
from tests.conftest import pipeline


def read_records(path):
    """An offline run is a LevelDB-style log: 32 KiB blocks of fragments, each with a 7-byte header."""
    data, at, pending = path.read_bytes(), 7, b""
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
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in read_records(log)
        if record.HasField("history")
    ]
    assert {row["checkpoint/step"]: row["checkpoint/fvu"] for row in rows} == pytest.approx(
        run.fvu_by_step["fvu"].to_dict()
    )


def test_a_failure_of_wandb_costs_no_result(toy, out, monkeypatch, capsys):
    (out / "report.html").unlink()
    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    pipeline(toy, out, "wandb.mode=offline").report()
    assert (out / "report.html").exists()
    assert "W&B logging (offline) failed" in capsys.readouterr().err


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
    assert choose_mode(load_config(toy / "tdyn.yaml", [f"wandb={configured}"])) == expected
