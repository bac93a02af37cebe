"""Series and probes on the hub: the real client against a local stand-in."""

import json
import shutil
from threading import Thread
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import transformers.utils.hub
from huggingface_hub import constants, hf_api, hf_hub_download, scan_cache_dir
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tdyn import InputError
from tdyn.inputs.series.catalog import Catalog
from tdyn.inputs.series.checkpoints import find_series
from tdyn.inputs.series.hub import Downloads
from tdyn.run_folder.store import Store
from tests.conftest import pipeline, redone
from tests.stand_in_hub import Hub, files_in

STEPS = [0, 30, 60, 90, 120, 150]
SERIES = "series=lab/toy"


@pytest.fixture
def hub(toy, tmp_path, monkeypatch):
    with Hub() as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "hub-cache")}).items():
            monkeypatch.setattr(constants, name, value)
        for client in hf_api.api, transformers.utils.hub.hf_api():  # each keeps the address that it first saw
            monkeypatch.setattr(client, "endpoint", server.url)
        for module in "huggingface_hub.utils._http", "tdyn.inputs.series.hub":  # retries need not wait
            monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=lambda _: None))
        for step in STEPS:
            server.publish("lab/toy", f"step{step}", files_in(toy / f"checkpoint-{step}"))
        server.publish("lab/toy", "main", {name: data for name, data in files_in(toy).items() if "token" in name})
        yield server
        server.shutdown()


def weights_fetched(hub):
    return [revision for revision, name in hub.downloaded if name.endswith((".safetensors", ".bin"))]


def test_revisions_give_the_result_of_local_folders(hub, toy, finished, tmp_path):
    run = pipeline(toy, tmp_path / "out", SERIES).fit()
    assert run.presence.equals(finished.presence)
    assert weights_fetched(hub) == [f"step{step}" for step in STEPS]
    assert Store(run.folder).record("fit")["inputs"]["checkpoint 30"] == hub.find("lab/toy", "step30")[1]


def test_only_the_chosen_revisions_are_downloaded(hub, toy, tmp_path):
    pipeline(toy, tmp_path / "out", "series={path: lab/toy, count: 3, spacing: linear, skip: [0]}").extract()
    assert weights_fetched(hub) == ["step30", "step90", "step150"]


def test_a_forecast_asks_for_nothing_after_its_cutoff(hub, toy, tmp_path):
    pipeline(toy, tmp_path / "out", SERIES, "forecast.until=60").forecast()
    assert {revision for revision, _ in hub.downloaded} == {"main", "step0", "step30", "step60"}


def test_the_next_checkpoint_arrives_while_this_one_is_in_use(hub, toy, tmp_path):
    source = pipeline(toy, tmp_path / "out", SERIES).source
    with source.hooked(next(iter(source.each([1, 4], "")))):
        source.models._downloads._ahead.join()
        assert weights_fetched(hub) == ["step30", "step120"]


def test_downloads_stay_within_their_budget(hub, toy, finished, tmp_path, monkeypatch):
    size = (toy / "checkpoint-0" / "model.safetensors").stat().st_size
    held = []
    note = hub.downloaded.append

    def measure(what):
        note(what)
        held.append(len(list(tmp_path.glob("out/downloads/*/*/model.safetensors"))) + ("safetensors" in what[1]))

    monkeypatch.setattr(hub, "downloaded", type("Watched", (), {"append": staticmethod(measure)}))
    run = pipeline(toy, tmp_path / "out", SERIES, f"budget.downloads={2.5 * size / 1e9:.9f}").fit()
    assert run.presence.equals(finished.presence)
    assert max(held) == 2
    assert not list(tmp_path.glob("hub-cache/**/*.safetensors"))
    with pytest.raises(InputError, match=r"at step0 needs .* GB, and budget\.downloads is"):
        pipeline(toy, tmp_path / "small", SERIES, "budget.downloads=1e-6").fit()


def test_a_replaced_revision_is_run_again(hub, toy, tmp_path):
    pipeline(toy, tmp_path / "out", SERIES).extract()
    hub.publish("lab/toy", "step60", files_in(toy / "checkpoint-30"))
    assert redone(tmp_path / "out", pipeline(toy, tmp_path / "out", SERIES).extract) == {"extract/step-60"}


def test_a_revision_in_shards_is_read(hub, toy, finished, tmp_path):
    AutoModelForCausalLM.from_pretrained(toy / "checkpoint-60").save_pretrained(tmp_path / "s", max_shard_size="40KB")
    hub.publish("lab/toy", "step60", files_in(tmp_path / "s") | {"optimizer.pt": b"unwanted"})
    assert pipeline(toy, tmp_path / "out", SERIES).fit().presence.equals(finished.presence)
    assert ("step60", "optimizer.pt") not in hub.downloaded


@pytest.mark.parametrize(
    ("served", "message"),
    [
        (lambda toy: {"README.md": b""}, r"checkpoint 30 \(lab/toy at step30\) has no config.json with weights"),
        (lambda toy: files_in(toy / "checkpoint-150"), "checkpoint 150 .* repeats the weights of checkpoint 30"),
    ],
)
def test_a_faulty_revision_is_refused_before_any_weights_are_fetched(served, message, hub, toy, tmp_path):
    hub.publish("lab/toy", "step30", served(toy))
    with pytest.raises(InputError, match=message):
        pipeline(toy, tmp_path / "out", SERIES).run()
    assert not weights_fetched(hub)


def test_an_unknown_repository_is_named(hub, toy, tmp_path):
    with pytest.raises(InputError, match="lab/absent is not a folder, and the hub did not supply it"):
        pipeline(toy, tmp_path / "out", "series=lab/absent").run()


def test_a_listed_series_runs_again_offline(hub, toy, tmp_path, monkeypatch):
    listed = ["series=[{path: lab/toy, revision: step30}, {path: lab/toy, revision: step90}]", f"tokenizer={toy}"]
    first = pipeline(toy, tmp_path / "online", *listed).fit()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pipeline(toy, tmp_path / "offline", *listed).fit().presence.equals(first.presence)


def fetch_all(series, folder, budget=None, catalog=None):
    """Return the weights of each step, and of its base, as they are fetched."""
    downloads, fetched = Downloads(folder, budget), {}
    for checkpoint in find_series(series, catalog=catalog):
        for part in filter(None, (checkpoint, checkpoint.base)):
            path = downloads.fetch(part.snapshot, part.needed_files) / part.weight_files[0]
            fetched[checkpoint.step, part.fingerprint] = path.read_bytes()
    return fetched


def api_calls(hub):
    return [request for request in hub.requests if request.startswith("GET /api/")]


def publish_adapters(hub):
    config = json.dumps({"base_model_name_or_path": "lab/toy", "revision": "step0"}).encode()
    for step in 1, 2, 3:
        files = {"adapter_config.json": config, "adapter_model.safetensors": bytes([step])}
        hub.publish("lab/tuned", f"step{step}", files)


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_fault_of_any_request_ends_nothing(status, hub, toy, tmp_path):
    hub.fail_once(status)
    assert pipeline(toy, tmp_path / "out", "series={path: lab/toy, count: 2}").extract().has("extract")


def test_a_request_that_stalls_is_made_again(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.fail_once(1.0)
    assert [checkpoint.step for checkpoint in find_series("lab/toy")] == STEPS


@pytest.mark.parametrize("budget", [None, 1e9])
@pytest.mark.parametrize("series", ["lab/toy", "lab/tuned"])
@pytest.mark.parametrize("away", [429, 503, "offline"])
def test_what_is_cached_serves_while_the_hub_is_away(away, series, budget, hub, tmp_path, monkeypatch, caplog):
    publish_adapters(hub)
    first = fetch_all(series, tmp_path / "downloads", budget)
    hub.requests.clear()
    hub.fault = lambda _: away
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", away == "offline")
    assert fetch_all(series, tmp_path / "downloads", budget) == first
    assert len(hub.requests) <= 2
    assert ("as it was cached" in caplog.text) == (away != "offline")
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_another_programs_downloads_serve_offline_also_with_a_budget(hub, tmp_path, monkeypatch, caplog):
    for name in "config.json", "model.safetensors":
        hf_hub_download("lab/toy", name, revision="step30")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(fetch_all("lab/toy", tmp_path / "downloads", 1e9)) == [(30, hub.find("lab/toy", "step30")[1])]
    assert "only its 1 cached revision" in caplog.text


def test_a_hub_that_stays_away_is_named(hub):
    hub.fault = lambda _: 503
    with pytest.raises(InputError, match=r"lab/toy is not a folder, and the hub did not supply it: .*503"):
        find_series("lab/toy")


def test_each_commit_is_looked_up_once_ever(hub, toy, tmp_path):
    pipeline(toy, tmp_path / "out", SERIES).source.describe(range(len(STEPS)))
    assert len(api_calls(hub)) == 1 + len(STEPS) + 1  # the list, each revision, and `main` for its tokenizer
    hub.requests.clear()
    pipeline(toy, tmp_path / "out", SERIES).source.describe(range(len(STEPS)))
    assert hub.requests == ["GET /api/models/lab/toy/refs"]


def test_only_the_leader_asks_the_hub(hub, tmp_path):
    sent = []
    leader = SimpleNamespace(is_leader=True, broadcast=sent.append)
    follower = SimpleNamespace(is_leader=False, broadcast=lambda _: sent.pop())
    for group in leader, follower:
        hub.requests.clear()
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)  # as on another machine
        with (catalog := Catalog(group)).leader_first():
            fetch_all("lab/toy", tmp_path, catalog=catalog)
        assert bool(api_calls(hub)) == group.is_leader


def test_making_room_deletes_only_what_was_downloaded(hub, toy, tmp_path):
    folder = tmp_path / "downloads"
    mine = [folder / hub.find("lab/toy", "step0")[1] / "mine.safetensors", folder / ("a" * 40) / "config.json"]
    for path in mine:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    fetch_all("lab/toy", folder, 1.5 * (toy / "checkpoint-0" / "model.safetensors").stat().st_size)
    assert [list(path.parent.iterdir()) for path in mine] == [[path] for path in mine]
    assert len(list(folder.iterdir())) == len(mine) + 1


@pytest.mark.parametrize("budget", [None, 1e9])
def test_a_download_that_was_cut_short_is_fetched_again(budget, hub, tmp_path):
    first = fetch_all("lab/toy", tmp_path / "downloads", budget)
    next(tmp_path.rglob("model.safetensors")).write_bytes(b"short")
    assert fetch_all("lab/toy", tmp_path / "downloads", budget) == first


@pytest.mark.parametrize(("step", "dtype"), [(30, torch.float32), (30, torch.float16), (60, torch.float32)])
def test_a_second_form_of_the_weights_must_agree(step, dtype, hub, toy, tmp_path, monkeypatch):
    weights = load_file(toy / f"checkpoint-{step}" / "model.safetensors")
    torch.save({name: tensor.to(dtype, copy=True) for name, tensor in weights.items()}, tmp_path / "other")
    files = files_in(toy / "checkpoint-30") | {"pytorch_model.bin": (tmp_path / "other").read_bytes()}
    hub.publish("lab/both", "step30", files)
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        if step == 30:
            fetch_all("lab/both", tmp_path)
        else:
            with pytest.raises(InputError, match=r"model\.safetensors and pytorch_model\.bin differ"):
                fetch_all("lab/both", tmp_path)
    assert (("step30", "pytorch_model.bin") in hub.downloaded) == ((step, dtype) != (30, torch.float32))


def test_a_data_set_gives_the_probe_of_its_file(hub, toy, tmp_path, monkeypatch):
    settings = {"HF_ENDPOINT": hub.url, "HF_DATASETS_CACHE": tmp_path / "datasets"}
    off = dict.fromkeys(["HF_HUB_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"], False)
    for name, value in (settings | off).items():
        monkeypatch.setattr(f"datasets.config.{name}", value)
    rows = pd.read_json(toy / "probe.jsonl", lines=True)
    rows["meta"] = [{"set": domain} for domain in rows.pop("domain")]
    hub.publish("lab/text", "main", {"train.parquet": rows.to_parquet()})
    source = pipeline(toy, tmp_path, "probe={dataset: lab/text, domain_column: meta.set}").source
    assert source.table.equals(pipeline(toy, tmp_path, "probe=probe.jsonl").source.table)
    with pytest.raises(InputError, match="no split 'test', only train"):
        pipeline(toy, tmp_path, "probe={dataset: lab/text, split: test}").fit()
