import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from tdyn import InputError
from tdyn.config import ComponentsConfig
from tdyn.probe import PADDING
from tdyn.series import Checkpoint
from tdyn.subject import Subject

SHAPE = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
# Each with its options, its list of layers, and a layer's attention output and MLP output projections.
ARCHITECTURES = {
    "gpt_neox": ({"intermediate_size": 48}, "gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h"),
    "gpt2": ({"bos_token_id": 0, "eos_token_id": 0}, "transformer.h", "attn.c_proj", "mlp.c_proj"),
    "llama": (GATED, "model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "qwen2": (GATED, "model.layers", "self_attn.o_proj", "mlp.down_proj"),
    "bloom": ({}, "transformer.h", "self_attention.dense", "mlp.dense_4h_to_h"),
}
IDS = torch.randint(50, (3, 10), generator=torch.Generator().manual_seed(0))


def build(kind, options, folder, **components):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE, **options)).eval()
    for weights in model.requires_grad_(False).parameters():
        weights += 0.2 * torch.randn_like(weights)  # biases too, which start at zero
    model.save_pretrained(folder)
    return model, Subject(Checkpoint(0, str(folder)), ComponentsConfig(**components), torch.device("cpu"))


def writes_of(subject):
    return dict(zip(subject.layout.names, subject.read(IDS).split(subject.layout.widths.tolist(), 1), strict=True))


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_components_sum_to_the_residual_stream(kind, groups, tmp_path):
    options, layers, attention, mlp = ARCHITECTURES[kind]
    model, subject = build(kind, options, tmp_path, mlp_groups=groups, residual=True)
    streams = []
    for block in model.get_submodule(layers):
        block.register_forward_hook(lambda _, inputs, out: streams.append(out[0] if isinstance(out, tuple) else out))
    total = model(IDS, output_hidden_states=True).hidden_states[0].flatten(0, 1)
    writes = {name: values @ subject.bases[name] for name, values in writes_of(subject).items()}
    for layer, block in enumerate(model.get_submodule(layers)):
        torch.testing.assert_close(writes.pop(f"L{layer}.RESID"), streams[layer].flatten(0, 1), atol=1e-4, rtol=1e-4)
        biases = [block.get_submodule(name).bias for name in [attention, mlp][: 1 + (groups > 1)]]
        total = total + sum(bias for bias in biases if bias is not None)
        total = total + sum(write for name, write in writes.items() if name.startswith(f"L{layer}."))
        torch.testing.assert_close(total, streams[layer].flatten(0, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_removing_a_write_equals_the_same_edit_made_by_hand(kind, tmp_path):
    options, layers, attention, mlp = ARCHITECTURES[kind]
    model, subject = build(kind, options, tmp_path, mlp_groups=2)
    writes = writes_of(subject)
    for name, module, parts in ("L0.H1", attention, 4), ("L0.MLP1", mlp, 2):

        def silence(_, inputs, parts=parts):
            return inputs[0].unflatten(-1, (parts, -1)).index_fill(-2, torch.tensor([1]), 0).flatten(-2)

        with model.get_submodule(f"{layers}.0.{module}").register_forward_pre_hook(silence):
            expected = cross_entropy(model(IDS).logits[:, :-1].mT, IDS[:, 1:], reduction="none")
        found = subject.losses(IDS, {name: writes[name]}).view_as(IDS)[:, :-1]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_gradients_predict_small_edits(tmp_path):
    _, subject = build("gpt_neox", ARCHITECTURES["gpt_neox"][0], tmp_path, residual=True)
    gradients = subject.gradients(IDS)
    for name, columns in zip(subject.layout.names, subject.layout.columns, strict=True):
        nudge = 0.01 * gradients[:, columns] / gradients[:, columns].norm()
        change = (subject.losses(IDS, {name: -nudge}) - subject.losses(IDS, {name: nudge})).sum() / 2
        assert change == pytest.approx(float((nudge * gradients[:, columns]).sum()), rel=0.02)


def test_a_head_keeps_the_lengths_and_angles_of_its_write(tmp_path):
    _, subject = build("llama", GATED, tmp_path, layers=[1])
    assert subject.layout.names == ["L1.H0", "L1.H1", "L1.H2", "L1.H3", "L1.MLP"]
    torch.testing.assert_close(subject.bases["L1.H2"] @ subject.bases["L1.H2"].T, torch.eye(8))


def test_padding_changes_nothing_before_it(tmp_path):
    _, subject = build("llama", GATED, tmp_path)
    padded = subject.losses(torch.cat([IDS, torch.full((3, 4), PADDING)], 1)).view(3, -1)
    torch.testing.assert_close(padded[:, :10], subject.losses(IDS).view(3, -1))
    assert not padded[:, 9:].any()


@pytest.mark.parametrize("kind", ["olmo2", "gemma2"])
def test_a_model_whose_components_do_not_add_up_is_refused(kind, tmp_path):
    with pytest.raises(InputError, match="do not add up to the residual stream"):
        build(kind, GATED | {"head_dim": 8}, tmp_path)
