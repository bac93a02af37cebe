import json
import shutil

import numpy as np
import pytest
import torch
from sae_lens import SAE
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
from safetensors.numpy import load_file
from transformers import AutoTokenizer

from tdyn import InputError
from tests.conftest import pipeline


@pytest.fixture(scope="module")
def analysis(toy, finished, tmp_path_factory):
    return pipeline(toy, shutil.copytree(finished.folder, tmp_path_factory.mktemp("exports") / "out"))


@pytest.mark.parametrize("component", ["L0.MLP", "L1.H1"])
def test_saelens_runs_an_export_on_the_model_with_the_stated_fidelity(analysis, finished, component, tmp_path):
    fidelity = analysis.export_sae(component, tmp_path / "sae", step=120)
    sae = SAE.load_from_disk(tmp_path / "sae")
    about, held_out = sae.cfg.metadata, finished.tokens.query("held_out")
    assert about.tdyn == {"step": 120, "component": component, "fidelity": fidelity}
    model = SAETransformerBridge.boot_transformers(about.model_name, tokenizer=analysis.tokenizer, device="cpu")
    with torch.no_grad():
        _, cache = model.run_with_cache(analysis.source.ids, names_filter=about.hook_name)
        inputs = cache[about.hook_name][held_out["sequence"].tolist(), held_out["position"].tolist()]
        directions = sae.W_dec
        if about.hook_head_index is not None:
            inputs, directions = inputs[:, about.hook_head_index], sae.W_dec @ model.blocks[1].attn.W_O[1]
        else:
            spliced, cache = model.run_with_cache_with_saes(analysis.source.ids[:4], saes=[sae])
            assert cache[f"{model.get_sae_hook_name(sae)}"].shape == (4, 16, 64)
            assert not torch.allclose(spliced, model(analysis.source.ids[:4]))
        fvu = (sae(inputs) - inputs).square().sum() / (inputs - inputs.mean(0)).square().sum()
        assert float((sae.encode(inputs) > 0).sum(1).float().mean()) == pytest.approx(fidelity["l0"], rel=1e-2)
    assert float(fvu) == pytest.approx(fidelity["fvu"], rel=1e-2)
    assert fidelity["fvu"] < fidelity["code_fvu"] + 0.05
    assert fidelity["code_correlation"] > (0.6 if "MLP" in component else 0.3)  # a head shows few of its features
    np.testing.assert_allclose(directions.detach(), finished.directions(120, component), atol=1e-4)


def test_delphis_files_hold_the_code_beside_its_tokens(analysis, finished, tmp_path, monkeypatch):
    monkeypatch.setattr("tdyn.export.delphi._FEATURES_PER_FILE", 40)
    analysis.export_delphi(tmp_path)
    module, dense = tmp_path / "latents" / "tdyn", np.zeros((*analysis.source.ids.shape, 64), np.float32)
    assert {path.name for path in module.iterdir()} == {"0_39.safetensors", "40_63.safetensors", "config.json"}
    for path in module.glob("*.safetensors"):
        split = load_file(path)
        sequence, position, feature = split["locations"].T
        dense[sequence, position, feature + int(path.stem.split("_")[0])] = split["activations"]
    places = finished.tokens["sequence"], finished.tokens["position"]
    np.testing.assert_array_equal(dense[places], finished.codes.toarray())
    np.testing.assert_array_equal(split["tokens"][places], finished.tokens["token_id"])
    named = json.loads((module / "config.json").read_text())["model_name"]
    assert AutoTokenizer.from_pretrained(named).get_vocab() == analysis.tokenizer.get_vocab()


def test_an_export_overwrites_nothing(analysis, tmp_path):
    (tmp_path / "cfg.json").write_text("mine")
    for export in analysis.export_delphi, lambda out: analysis.export_sae("L0.MLP", out):
        with pytest.raises(InputError, match="not an empty folder"):
            export(tmp_path)
    with pytest.raises(InputError, match="no component 'L0'"):
        analysis.export_sae("L0", tmp_path / "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("cfg.json", "mine")]
