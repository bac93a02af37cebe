"""Series and probes on the hub: the real client against a local stand-in."""

from threading import Thread

import pandas as pd
import pytest
import transformers.utils.hub
from huggingface_hub import constants, hf_api
from transformers import AutoModelForCausalLM

from tdyn import InputError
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
