"""Path patching against the same patch in plain transformers, and on a transformer that is wired by hand."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

from tdyn import InputError
from tdyn.causal.circuits.links import as_links, confirm_links, leading_links
from tdyn.causal.circuits.paths import Link, PathPatcher
from tdyn.causal.learning_coefficient import head_masks
from tests.tdyn.model.test_hooked import ARCHITECTURES, GATED, IDS, build, hooked_in, runner_of, writes_of

SERIAL_NEOX = {"intermediate_size": 48, "use_parallel_residual": False}
CASES = [*((kind, options) for kind, (options, *_) in ARCHITECTURES.items()), ("gpt_neox", SERIAL_NEOX)]
FUSED = {"gpt_neox": "attention.query_key_value", "bloom": "self_attention.query_key_value", "gpt2": "attn.c_attn"}
NORMS = {"gpt2": ("ln_1", "ln_2"), "olmo2": (None, None), "gemma2": ("input_layernorm", "pre_feedforward_layernorm")}


def loss_of(model):
    return cross_entropy(model(IDS).logits[:, :-1].mT, IDS[:, 1:], reduction="none").sum(1).numpy()


def patched_by_hand(model, kind, link, removed):
    """The target is in layer 1. Its z is taken from a pass in which its projection reads the changed stream."""
    _, layers, attention, _ = ARCHITECTURES[kind]
    block, seen = model.get_submodule(f"{layers}.1"), {}
    first_norm, second_norm = NORMS.get(kind, ("input_layernorm", "post_attention_layernorm"))
    if link.via == "mlp":
        with block.get_submodule(second_norm or "mlp").register_forward_pre_hook(lambda _, x: x[0] - removed):
            return loss_of(model)

    def project_changed(module, _, output):
        stream = seen["stream"] - removed
        changed = module.forward(block.get_submodule(first_norm)(stream) if first_norm else stream)
        if kind not in FUSED:
            return changed
        shape, axis = ((3, 4, 8), -3) if kind == "gpt2" else ((4, 3, 8), -2)
        output, at = output.clone(), "qkv".index(link.via)
        output.unflatten(-1, shape).select(axis, at).copy_(changed.unflatten(-1, shape).select(axis, at))
        return output

    def take_own(_, inputs):
        z, head = inputs[0].unflatten(-1, (4, -1)).clone(), int(link.target[-1])
        z[:, :, head] = seen["z"].unflatten(-1, (4, -1))[:, :, head]
        return z.flatten(-2)

    with ExitStack() as hooks:
        hooks.enter_context(block.register_forward_pre_hook(lambda _, x: seen.update(stream=x[0])))
        projection = block.get_submodule(FUSED.get(kind, f"self_attn.{link.via}_proj"))
        hooks.enter_context(projection.register_forward_hook(project_changed))
        hooks.enter_context(block.get_submodule(attention).register_forward_pre_hook(lambda _, x: seen.update(z=x[0])))
        model(IDS)
    with block.get_submodule(attention).register_forward_pre_hook(take_own):
        return loss_of(model)


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_a_patch_equals_the_same_patch_in_plain_transformers(kind, options, tmp_path):
    model, hooked = build(kind, options, tmp_path)
    patcher = PathPatcher(runner_of(hooked, "zero"))
    links = [Link(source, f"L1.H{head}", via) for source, head in (("L0.H1", 2), ("L0.MLP", 1)) for via in "qkv"]
    links += [Link("L0.H3", "L1.MLP", "mlp"), Link("L0.MLP", "L1.MLP", "mlp")]
    parallel = options == ARCHITECTURES["gpt_neox"][0]
    links += [] if parallel else [Link("L1.H0", "L1.MLP", "mlp")]
    writes = {name: (values @ hooked.bases[name]).view(3, 10, 32) for name, values in writes_of(hooked).items()}
    wanted = np.array([patched_by_hand(model, kind, link, writes[link.source]) - loss_of(model) for link in links])
    assert np.abs(wanted).max(1).min() > 3e-4
    np.testing.assert_allclose(
        patcher.patch([(link, patcher.removal(link.source)) for link in links]), wanted, atol=1e-4
    )
    screened = as_links(patcher.screen())
    assert len(screened) == len(set(screened)) == 5 * (4 * 3 + 1) + (0 if parallel else 2 * 4)
    assert set(links) <= set(screened)


@pytest.mark.parametrize(
    ("kind", "options", "groups"),
    [
        ("llama", GATED, 2),
        ("olmo2", GATED, 1),
        ("phi3", GATED, 1),
        ("gptj", {"rotary_dim": 4}, 1),
        ("falcon", {}, 1),
        ("opt", {"ffn_dim": 48, "activation_function": "gelu"}, 1),
        ("mixtral", GATED, 1),
    ],
)
def test_the_screen_predicts_small_patches(kind, options, groups, tmp_path):
    _, hooked = build(kind, options, tmp_path, mlp_groups=groups)
    runner = runner_of(hooked, "mean")
    runner.deviation *= 0.003
    patcher = PathPatcher(runner)
    table = confirm_links(screened := patcher.screen(), patcher, as_links(screened), floor=0)
    assert set(table["via"]) == {"q", "k", "v", "mlp"}
    assert table["effect"].abs().max() > 3e-5
    np.testing.assert_allclose(table["screened"], table["effect"], atol=2e-6, rtol=0.05)


def test_a_link_that_the_model_lacks_is_refused(tmp_path):
    patcher = PathPatcher(runner_of(build("gpt_neox", {"intermediate_size": 48}, tmp_path)[1], "mean"))
    for link, message in [
        (("L1.H0", "L1.MLP", "mlp"), "L1.MLP does not read 'L1.H0'"),
        (("L1.H0", "L1.H1", "k"), "L1.H1 does not read 'L1.H0'"),
        (("L0.H0", "L1.MLP", "k"), "has no input 'k'"),
        (("L0.H0", "L7.H0", "k"), "'L7.H0' cannot be a target"),
    ]:
        with pytest.raises(InputError, match=message):
            patcher.check(Link(*link))


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind != "olmo2"])  # whose norm ties its heads
def test_a_heads_mask_has_just_the_weights_that_its_write_depends_on(kind, tmp_path):
    _, hooked = build(kind, ARCHITECTURES[kind][0], tmp_path)
    layer, seen = hooked.layers[1], []
    layer.attention.projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    hooked.model.requires_grad_()(IDS)
    own = seen[0].unflatten(-1, (4, -1)).index_fill(-2, torch.tensor([0, 1, 3]), 0).flatten(-2)
    layer.attention.projection.forward(own).square().sum().backward()
    masks = head_masks(hooked, 1, 2)
    assert len(masks) >= 1 + len(layer.qkv)
    for name, mask in masks.items():
        moves = hooked.model.get_parameter(name).grad != 0
        assert moves.equal(mask) if name.endswith("weight") else not (moves & ~mask).any(), name


WORDS, POSITIONS, WIDTH = 12, 16, 96
TOKEN, PLACE, PREVIOUS, COPY, ANSWER, JUNK, CONSTANT = (
    torch.linalg.qr(torch.cat([torch.ones(WIDTH, 1), torch.eye(WIDTH)[:, :77]], 1)).Q.T[1:]
).split([WORDS, POSITIONS, WORDS, WORDS, WORDS, 12, 1])
"""These are orthonormal and have a mean of zero, which layer normalisation leaves alone."""


def wired_by_hand():
    """L0.H0 writes the previous token, which L1.H1 takes as its key. L0.MLP copies the token, which is L1.H1's value.

    The other heads and L1.MLP read everything, and write what nothing that matters reads.
    """
    torch.manual_seed(0)
    shape = {"n_positions": POSITIONS, "n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_inner": WORDS}
    config = GPT2Config(vocab_size=WORDS, activation_function="relu", tie_word_embeddings=False, **shape)
    model = GPT2LMHeadModel(config).requires_grad_(False)
    for name, weights in model.named_parameters():
        weights.fill_(100 / WIDTH**0.5 if "ln_" in name and name.endswith("weight") else 0)
    model.transformer.wte.weight += TOKEN + 100 * CONSTANT  # which makes the normalisations all but linear
    model.transformer.wpe.weight += PLACE
    first, second = model.transformer.h
    everything = torch.cat([TOKEN, PLACE, PREVIOUS, COPY, JUNK])

    def wire(block, head, query, key, value, output):
        for index, reads in enumerate([query, key, value]):
            block.attn.c_attn.weight[:, index * WIDTH + 48 * head :][:, : len(reads)] = reads.T
        block.attn.c_proj.weight[48 * head :][: len(output)] = output

    def anything():
        return torch.randn(12, len(everything)) @ everything

    wire(first, 0, 100 * PLACE[1:], PLACE[:-1], TOKEN, PREVIOUS)
    wire(second, 1, 100 * TOKEN, PREVIOUS, COPY, ANSWER)
    for block, head in (first, 1), (second, 0):
        wire(block, head, anything(), anything(), anything(), 0.1 * JUNK)
    first.mlp.c_fc.weight += TOKEN.T
    first.mlp.c_proj.weight += COPY
    second.mlp.c_fc.weight += anything().T
    second.mlp.c_proj.weight += 0.1 * JUNK
    model.lm_head.weight += 5 * ANSWER
    return model


def test_in_a_transformer_wired_by_hand_the_true_links_are_found_and_no_others(tmp_path):
    wired_by_hand().save_pretrained(tmp_path)
    hooked, generator = hooked_in(tmp_path), torch.Generator().manual_seed(0)
    texts = [torch.rand(32, WORDS, generator=generator).argsort(1)[:, :8].repeat(1, 2) for _ in range(2)]
    screening, test = (PathPatcher(runner_of(hooked, "mean", ids)) for ids in texts)
    screened = screening.screen()
    for patched in leading_links(screened, 1), as_links(screened):
        table = confirm_links(screened, test, patched, floor=0.002)
        assert set(as_links(table[table["confirmed"]])) == {("L0.H0", "L1.H1", "k"), ("L0.MLP", "L1.H1", "v")}
