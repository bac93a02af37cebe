"""Nothing is lost: to a kill, a full disk, a change of scale, or tdyn itself."""

import errno
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tdyn import InputError, open_run
from tests.conftest import ROOT, SMALL, labels_of, pipeline, redone


def assert_same_results(first, second):
    for name in "presence", "strength", "held_out", "forecast", "events", "effects", "coverage", "predictions":
        assert getattr(first, name).equals(getattr(second, name)), name
    assert first.code.same_as(second.code)
    np.testing.assert_array_equal(first.directions(90, "L1.MLP"), second.directions(90, "L1.MLP"))


def python(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_run_killed_at_20_random_moments_ends_equal_to_an_unbroken_one(toy, tmp_path):
    assert json.loads(python("tests.kill_at_random", toy, tmp_path, 20)) == []
    for folder in [tmp_path / "broken-0", *tmp_path.glob("broken-[1-9]*")]:
        assert_same_results(open_run(folder), open_run(tmp_path / "unbroken"))
        assert not (folder / ".tdyn-partial").exists()


def test_two_ranks_give_the_result_of_one_process(toy, tmp_path):
    settings = [part for each in [*SMALL, "forecast.cutoffs=2"] for part in ("--set", each)]
    command = ["tdyn", "run", toy / "tdyn.yaml", *settings, "--out"]
    python(*command, tmp_path / "one")
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    assert python(*launch, "--local-addr=127.0.0.1", "-m", *command, tmp_path / "two").count("Report: ") == 1
    assert_same_results(open_run(tmp_path / "one"), open_run(tmp_path / "two"))


def test_a_full_disk_is_named_and_the_run_resumes(toy, finished, tmp_path, monkeypatch):
    def full(*_):
        raise SafetensorError(f"Error while serializing: I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")

    with monkeypatch.context() as patch:
        for module in "tdyn.model.cache", "tdyn.run_folder.pieces.fit":
            patch.setattr(f"{module}.save_file", full)
        with pytest.raises(OSError, match="is full. Finished work is kept"):  # noqa: RUF043
            pipeline(toy, tmp_path).fit()
    assert not list(tmp_path.glob("cache/step-*"))
    assert redone(tmp_path, pipeline(toy, tmp_path).fit) == {"fit", *labels_of()}
    assert open_run(tmp_path).presence.equals(finished.presence)


def test_a_disk_too_small_for_the_results_is_refused_at_the_start(toy, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(InputError, match="the results need about"):
        pipeline(toy, tmp_path).run()
    assert not (tmp_path / "extract").exists()


def test_a_changed_probe_redoes_everything_and_a_resaved_one_nothing(series, finished, tmp_path):
    out, probe = shutil.copytree(finished.folder, tmp_path / "out"), series / "probe.jsonl"
    lines = probe.read_text().splitlines()
    probe.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert redone(out, pipeline(series, out).fit) == set()
    probe.write_text("\n".join(lines[1:]))
    assert len(redone(out, pipeline(series, out).fit) - labels_of()) == 6 + 2


def test_files_of_the_users_survive(series, finished, tmp_path):
    out = shutil.copytree(finished.folder, tmp_path / "out")
    places = [out, out / "fit", out / "extract/step-30", out / "cache", next(out.glob("cache/step-30-*"))]
    for number, place in enumerate(places):
        (place / f"mine-{number}.json").write_text("mine")
    (out / "cache" / "step-by-step").mkdir()
    pipeline(series, out, "seed=1").fit()
    assert len(list(out.rglob("mine-*.json"))) == len(places)
    assert (out / "cache" / "step-by-step").is_dir()


def test_a_run_folder_holds_no_pickle(finished):
    kinds = {path.suffix for path in finished.folder.rglob("*.*") if path.is_file()}
    assert kinds <= {".safetensors", ".parquet", ".json", ".npz", ".html", ".lock"}
    for path in finished.folder.rglob("*.npz"):
        assert dict(np.load(path, allow_pickle=False))


def edit(series, step, change):
    path = series / f"checkpoint-{step}" / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(path).items()}
    change(weights)
    save_file(weights, path, metadata={"format": "pt"})


def test_a_saved_fit_gives_its_fvu_when_checkpoints_differ_a_thousandfold(series, tmp_path):
    writers = "embed_in", "attention.dense", "dense_4h_to_h"
    edit(
        series,
        120,
        lambda weights: [each.mul_(1000) for name, each in weights.items() if any(w in name for w in writers)],
    )
    analysis = pipeline(series, tmp_path / "out")
    analysis.fit()
    run = open_run((tmp_path / "out").rename(tmp_path / "moved"))
    assert 500 < run.mean_and_scale(120)[1][-1] / run.mean_and_scale(90)[1][-1] < 2000
    held_out, codes = run.tokens["held_out"].to_numpy(), run.codes.toarray()
    rows = (run.tokens["sequence"] * 16 + run.tokens["position"]).to_numpy()[held_out]
    codes, errors, variances = codes[held_out] - codes[~held_out].mean(0), [], []
    for index, step in enumerate(run.about["steps"]):
        with analysis.source.hooked(index) as hooked:
            (mean, scale), writes = run.mean_and_scale(step), hooked.read(analysis.source.ids).numpy()[rows]
        for name, columns, spread in zip(run.layout.names, run.layout.columns, scale, strict=True):
            centred = (writes - mean)[:, columns]
            errors.append(np.square((centred - codes @ run.directions(step, name, residual=False)) / spread).sum())
            variances.append(np.square(centred / spread).sum())
    assert sum(errors) / sum(variances) == pytest.approx(run.fvu_masked, rel=2e-3)


def test_a_component_with_no_variance_holds_nothing_and_causes_no_nan(series, tmp_path):
    outputs = "attention.dense.weight", "dense_4h_to_h.weight"
    edit(series, 0, lambda weights: [each.zero_() for name, each in weights.items() if name.endswith(outputs)])
    for step in 90, 120, 150:
        edit(series, step, lambda weights: weights["gpt_neox.layers.1.attention.dense.weight"][:, :16].zero_())
    run = pipeline(series, tmp_path / "out").run()
    assert not run.presence.sel(step=0).any()
    assert not run.presence.sel(step=[90, 120, 150], component="L1.H0").any()
    assert run.mask.sel(step=60, component="L1.H0").any()
    for values in run.presence, run.strength, run.forecast, run.effects["effect"], run.predictions["probability"]:
        assert np.isfinite(values).all()
    assert "nan" not in " ".join(json.loads((run.folder / "summary.json").read_text())["findings"]).lower()
