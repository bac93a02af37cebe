from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from crosscoders import Workspace
from tdyn import InputError
from tdyn.causal.ablation import AblationRunner, CheckpointDecoders
from tdyn.causal.attribution import indirect_effects, screen
from tdyn.causal.tasks.metrics import Examples, next_token_loss
from tdyn.config.schema import ComponentsConfig
from tdyn.inputs.probe.encoding import PADDING
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.inputs.series.hub import Downloads
from tdyn.model.hooked import HookedCheckpoint, StreamPosition
from tdyn.model.loading import load_model
from tdyn.model.onednn import use_faster_products
from tdyn.model.precision import choose_precision
from tdyn.model.series import ModelSeries
from tests.conftest import CPU

SHAPE = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
CAPPED = {"head_dim": 6, "attn_logit_softcapping": 0.1, "final_logit_softcapping": 3.0, "sliding_window": 4}
NORMALISED = ("olmo2", "gemma2")
# Each with its options, its list of layers, and a layer's attention output and MLP output projections.
ARCHITECTURES = {
    "gpt_neox": ({"intermediate_size": 48}, "gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h"),
    "gpt2": ({"bos_token_id": 0, "eos_token_id": 0}, "transformer.h", "attn.c_proj", "mlp.c_proj"),
    "llama": (GATED, "model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "qwen2": (GATED, "model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "qwen3": (GATED | {"head_dim": 6}, "model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "olmo": (GATED, "model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "olmo2": (GATED, "model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "gemma2": (GATED | CAPPED, "model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "bloom": ({}, "transformer.h", "self_attention.dense", "mlp.dense_4h_to_h"),
}
IDS = torch.randint(50, (3, 10), generator=torch.Generator().manual_seed(0))


def build(kind, options, folder, **components):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE, **options)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weights in model.requires_grad_(False).parameters():
        weights += 0.2 * torch.randn_like(weights)  # biases too, which start at zero
    model.save_pretrained(folder)
    return model, hooked_in(folder, **components)


def hooked_in(folder, **components):
    hooked = HookedCheckpoint(
        load_model(Checkpoint(0, str(folder)), Downloads(folder, None)), ComponentsConfig(**components)
    )
    hooked.verify()
    return hooked


def writes_of(hooked):
    return dict(zip(hooked.layout.names, hooked.read(IDS).split(hooked.layout.widths.tolist(), 1), strict=True))


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_components_sum_to_the_residual_stream(kind, groups, tmp_path):
    options, layers, attention, mlp = ARCHITECTURES[kind]
    model, hooked = build(kind, options, tmp_path, mlp_groups=groups, residual=True)
    streams = []
    for block in model.get_submodule(layers):
        block.register_forward_hook(lambda _, inputs, out: streams.append(out[0] if isinstance(out, tuple) else out))
    total = model(IDS, output_hidden_states=True).hidden_states[0].flatten(0, 1)
    writes = {name: values @ hooked.bases[name] for name, values in writes_of(hooked).items()}
    for layer, block in enumerate(model.get_submodule(layers)):
        torch.testing.assert_close(writes.pop(f"L{layer}.RESID"), streams[layer].flatten(0, 1), atol=1e-4, rtol=1e-4)
        biases = [block.get_submodule(name).bias for name in [attention, mlp][: 1 + (groups > 1)]]
        total = total + sum(bias for bias in biases if bias is not None)
        total = total + sum(write for name, write in writes.items() if name.startswith(f"L{layer}."))
        torch.testing.assert_close(total, streams[layer].flatten(0, 1), atol=1e-4, rtol=1e-4)


class SimpleReadout(NamedTuple):
    weights: torch.Tensor
    mean: torch.Tensor

    def __call__(self, activations):
        return (activations @ self.weights).tanh()


def runner_of(hooked, to, ids=IDS):
    """The runner's dictionary has one feature, and only stands in for a fit."""
    width = hooked.layout.width
    readout = SimpleReadout(torch.randn(width, 1) / width**0.5, torch.zeros(1))
    mask = np.ones((len(hooked.layout.names), 1), bool)
    dictionary = CheckpointDecoders(torch.zeros(width), torch.ones(width), 0.3 * torch.randn(1, width), mask, readout)
    metric = next_token_loss(ids)
    examples = Examples(ids, ids != PADDING, torch.arange(len(ids)), metric.scored.sum(1).numpy(), metric)
    return AblationRunner(hooked, dictionary, examples, to)


def keep_scale(hooks, projection, norm):
    """The norm goes on dividing by the size of the whole output, so that the other heads write what they did."""
    seen = {}
    before = projection.register_forward_pre_hook(lambda _, inputs: seen.update(whole=inputs[0]), prepend=True)

    def rescale(_, inputs, output):
        whole = projection.forward(seen["whole"])
        return norm.forward(whole) * inputs[0] / whole

    hooks.enter_context(before)
    hooks.enter_context(norm.register_forward_hook(rescale))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_ablating_components_equals_the_same_edit_made_by_hand(kind, tmp_path):
    options, layers, attention, mlp = ARCHITECTURES[kind]
    model, hooked = build(kind, options, tmp_path, mlp_groups=2)
    runner = runner_of(hooked, "zero")

    def by_hand(names):
        with ExitStack() as hooks:
            for name in names:
                module, parts = (attention, 4) if "H" in name else (mlp, 2)

                def silence(_, inputs, parts=parts, part=int(name[-1])):
                    return inputs[0].unflatten(-1, (parts, -1)).index_fill(-2, torch.tensor([part]), 0).flatten(-2)

                projection = model.get_submodule(f"{layers}.{name[1]}.{module}")
                hooks.enter_context(projection.register_forward_pre_hook(silence))
                if kind in NORMALISED:
                    norm = "post_attention_layernorm" if "H" in name else "post_feedforward_layernorm"
                    keep_scale(hooks, projection, model.get_submodule(f"{layers}.{name[1]}.{norm}"))
            return cross_entropy(model(IDS).logits[:, :-1].mT, IDS[:, 1:], reduction="none").sum(1).numpy()

    alone = [["L0.H1"], ["L0.H2"], ["L0.MLP1"], ["L1.H0"], ["L1.MLP0"]]
    sets = [*alone, ["L0.H1", "L0.MLP0"], ["L0.MLP1", "L1.H3", "L1.MLP1"], ["L1.H2", "L1.MLP0"], []]
    changes = runner.ablate([runner.components(map(hooked.layout.names.index, names)) for names in sets])
    np.testing.assert_allclose(changes, [by_hand(names) - by_hand([]) for names in sets], atol=1e-3)


def test_a_silent_mlp_does_not_decide_where_other_layers_heads_are_edited(tmp_path):
    model, _ = build("llama", GATED, tmp_path)
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.save_pretrained(tmp_path / "pruned")
    points = hooked_in(tmp_path / "pruned").stream_positions
    assert points["L1.H0"] < points["L1.MLP"]


def test_an_ablation_does_not_run_the_layers_below_it(tmp_path):
    _, hooked = build("llama", GATED, tmp_path)
    runner, ran = runner_of(hooked, "mean"), []
    runner.ablate([runner.components([9])])  # the first looks at how the model is wired
    for layer, block in enumerate(hooked.model.model.layers):
        block.mlp.register_forward_hook(lambda *_, layer=layer: ran.append(layer))
    runner.ablate([runner.components([hooked.layout.names.index(name)]) for name in ("L1.H0", "L1.H1", "L1.MLP")])
    assert ran == [1]  # one batch for both heads, and none for the last MLP


def test_a_feature_that_the_stream_carries_on_is_not_taken_out_twice(tmp_path):
    _, hooked = build("llama", GATED, tmp_path, layers=[1], heads=False, residual=True)
    runner = runner_of(hooked, "zero")
    runner.dictionary.decoders[:, 32:] = runner.dictionary.decoders[:, :32]
    once, everywhere = runner.ablate([runner.edges([(0, 0)]), runner.edges([(0, 0), (1, 0)])])
    assert np.abs(once).max() > 0.01
    np.testing.assert_allclose(everywhere, once, atol=1e-4)


def test_removing_nothing_from_a_later_component_does_not_shield_it(tmp_path):
    _, hooked = build("llama", GATED, tmp_path)
    runner = runner_of(hooked, "zero")
    runner.dictionary.decoders[:, hooked.layout.columns[5].start :] *= 1e-6
    alone, with_later = runner.ablate([runner.edges([(4, 0)]), runner.edges((index, 0) for index in range(4, 10))])
    assert np.abs(alone).max() > 0.01
    np.testing.assert_allclose(with_later, alone, atol=1e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_derivatives_predict_exact_effects(kind, tmp_path):
    _, hooked = build(kind, ARCHITECTURES[kind][0], tmp_path, residual=True)
    runner = runner_of(hooked, "mean")
    edges = [(component, 0) for component in range(len(hooked.layout.names))]

    def exact():
        return runner.estimate(runner.ablate([runner.edges([edge]) for edge in edges])).effect

    np.testing.assert_allclose(indirect_effects(runner, integrated=True)[:, 0], exact(), atol=2e-3)
    runner.code *= 0.002
    np.testing.assert_allclose(indirect_effects(runner, integrated=False)[:, 0], exact(), atol=2e-6, rtol=0.05)
    np.testing.assert_allclose(runner.estimate(screen(runner, 0).first_order).effect, exact(), atol=2e-6, rtol=0.05)


def test_a_head_keeps_the_lengths_and_angles_of_its_write(tmp_path):
    _, hooked = build("llama", GATED, tmp_path, layers=[1])
    assert hooked.layout.names == ["L1.H0", "L1.H1", "L1.H2", "L1.H3", "L1.MLP"]
    torch.testing.assert_close(hooked.bases["L1.H2"] @ hooked.bases["L1.H2"].T, torch.eye(8))


def test_padding_changes_nothing_before_it(tmp_path):
    _, hooked = build("llama", GATED, tmp_path)
    runners = [runner_of(hooked, "mean", ids) for ids in (IDS, torch.cat([IDS, torch.full((3, 4), PADDING)], 1))]
    assert runners[0].loss.effect == pytest.approx(runners[1].loss.effect)
    np.testing.assert_allclose(*(runner.ablate([runner.components([0, 7])]) for runner in runners), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"), [("gemma2", GATED | {"head_dim": 8, "final_logit_softcapping": 0.1}), ("gpt2", {})]
)
def test_logits_in_runs_are_the_logits(kind, options, tmp_path, monkeypatch):
    monkeypatch.setattr("tdyn.model.hooked._LOGITS_IN_CACHE", 1)
    model, hooked = build(kind, options, tmp_path)
    ids = IDS.repeat(8, 1)
    runs = list(hooked.logit_runs(ids, ids > 2))
    assert len(runs) > 2
    torch.testing.assert_close(torch.cat(runs), model(ids).logits[ids > 2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("phi", GATED), ("gptj", {"rotary_dim": 4}), ("falcon", {}), ("opt", {"ffn_dim": 48}), ("mixtral", GATED)],
)
def test_other_architectures_that_pass_the_checks_are_read(kind, options, tmp_path):
    model, hooked = build(kind, options, tmp_path)
    everywhere = torch.ones_like(IDS, dtype=torch.bool)
    torch.testing.assert_close(hooked.logits(IDS, everywhere), model(IDS).logits.flatten(0, 1), atol=1e-4, rtol=1e-4)
    runner = runner_of(hooked, "zero")
    assert np.abs(runner.ablate([runner.components([1, 7])])).min() > 0


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("granite", GATED | {"residual_multiplier": 0.2}, "do not add up to the residual stream"),
        ("opt", {"ffn_dim": 48, "do_layer_norm_before": False}, "do not add up to the residual stream"),
        ("mamba", {}, "not a transformer with attention and an MLP"),
    ],
)
def test_an_architecture_that_fails_the_checks_is_refused(kind, options, message, tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE, **options)).save_pretrained(tmp_path)
    checkpoints, cpu = [Checkpoint(7, str(tmp_path))], torch.device("cpu")
    with pytest.raises(InputError, match=f"checkpoint 7 .*{message}"):
        ModelSeries(checkpoints, ComponentsConfig(), Downloads(tmp_path, None), cpu).hooked(0).__enter__()


def test_an_ablation_that_goes_wrong_is_caught_at_load(tmp_path, monkeypatch):
    # The heads are edited as if the MLP ran in parallel with them.
    monkeypatch.setattr(HookedCheckpoint, "_position_of_heads", lambda _, layer: StreamPosition(layer, 1))
    with pytest.raises(ValueError, match="differs from the same edit made by hand"):
        build("llama", GATED, tmp_path)


def test_a_faster_type_is_used_only_where_it_agrees(tmp_path, monkeypatch):
    monkeypatch.setattr(Workspace, "fast_type", torch.bfloat16)
    ids = torch.randint(50, (4096, 16), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt_neox", **SHAPE, intermediate_size=48)).eval()

    def chosen():
        return choose_precision(HookedCheckpoint(model.requires_grad_(False), ComponentsConfig()), ids, ids >= 0, CPU)

    assert chosen() == "bf16"
    # One head's keys share a large offset, as in Pythia. It cancels in the softmax, but only in fp32.
    projection = model.gpt_neox.layers[1].attention.query_key_value
    projection.weight[:16] *= 10
    projection.bias[10:16] = 1000
    assert chosen() == "fp32"


def test_faster_products_change_no_logit(tmp_path, monkeypatch):
    monkeypatch.setattr("tdyn.model.onednn._LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD", "avx512_f": True})
    model, _ = build("qwen2", GATED, tmp_path)
    with torch.no_grad():
        wanted = model(IDS).logits
        use_faster_products(model)
        torch.testing.assert_close(model(IDS).logits, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_token_attended_to_is_that_of_the_models_own_pattern(kind, tmp_path):
    model, hooked = build(kind, ARCHITECTURES[kind][0], tmp_path)
    found = hooked.attended(IDS)
    for layer, pattern in enumerate(model(IDS, output_attentions=True).attentions):
        wanted = torch.arange(1, 10) - 1 - pattern[:, :, 1:, 1:].argmax(3)
        for head in range(4):
            assert found[f"L{layer}.H{head}"].view(IDS.shape)[:, 1:].tolist() == wanted[:, head].tolist()
