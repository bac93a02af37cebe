"""The shortlist against the whole LM head, and the screen within a memory budget."""

import numpy as np
import pytest
import torch
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM

from tdyn.causal.ablation import AblationRunner
from tdyn.causal.attribution import screen
from tdyn.causal.tasks.metrics import against_random_tokens, next_token_loss
from tdyn.causal.tasks.scoring import Scorer, ShortlistScorer, choose_scorer
from tdyn.config.schema import ComponentsConfig
from tdyn.inputs.probe.encoding import PADDING
from tdyn.model.hooked import HookedCheckpoint
from tests.tdyn.model.test_hooked import GATED, SHAPE, runner_of

VOCABULARY = 8192
ROWS = torch.arange(32)


def hooked_model(kind="llama", **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE | GATED | {"vocab_size": VOCABULARY} | options)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.get_output_embeddings().weight.normal_(std=0.4)  # the likeliest 64 then hold about half of a prediction
    return HookedCheckpoint(model, ComponentsConfig())


@pytest.fixture(scope="module")
def hooked():
    return hooked_model()


@pytest.fixture(scope="module")
def ids():
    ids = torch.randint(VOCABULARY, (len(ROWS), 33), generator=torch.Generator().manual_seed(0))
    ids[::3, 25:] = PADDING
    return ids


@pytest.fixture(scope="module")
def clean(hooked, ids):
    return hooked.clean_pass(ids).states


@pytest.mark.parametrize("size", [0.03, 0.3, 3, 300])
@pytest.mark.parametrize("edit", ["everywhere", "on few tokens", "for an unlikely successor"])
@torch.no_grad()
def test_a_loss_is_within_a_fiftieth_of_the_edits_divergence(hooked, ids, clean, edit, size):
    generator, metric = torch.Generator().manual_seed(1), next_token_loss(ids)
    change = torch.randn(clean.shape, generator=generator)
    if edit == "for an unlikely successor":
        change = hooked.head.weight[7] / 0.4
    if edit != "everywhere":
        change = 2 * change * (torch.rand(*ids.shape, 1, generator=generator) < 0.3)
    edited = clean + size * change
    before, after = (hooked.head(states[metric.scored]).log_softmax(1) for states in (clean, edited))
    divergence = (before.exp() * (before - after)).sum()
    whole, short = Scorer(hooked, metric, clean), choose_scorer(hooked, metric, clean)
    assert isinstance(short, ShortlistScorer)
    torch.testing.assert_close(short.unedited, whole.unedited, rtol=1e-6, atol=0)
    error = (short.losses(edited, ROWS) - whole.losses(edited, ROWS)).sum()
    assert abs(error) <= 0.02 * divergence + 1e-5 * metric.scored.sum()


@pytest.mark.parametrize("rivals", [False, True])
def test_an_ablation_and_the_screen_spare_the_whole_head_and_agree_with_it(hooked, ids, rivals):
    whole = runner_of(hooked, "mean", ids)
    whole.dictionary.decoders.mul_(0.02)
    examples = whole.examples
    if rivals:
        examples = type(examples)(**vars(examples) | {"metric": against_random_tokens(examples.metric, VOCABULARY, 0)})
    whole, short = (AblationRunner(hooked, whole.dictionary, examples, shortlist=each) for each in (False, True))
    exact, estimated = screen(whole, 0), screen(short, 0)
    np.testing.assert_allclose(estimated.first_order, exact.first_order, atol=1e-4)
    edits = [whole.edges([(component, 0)]) for component in (0, 4, 8, 9)]
    wanted, tokens = whole.estimate(whole.ablate(edits)).effect, []
    with hooked.head.register_forward_hook(lambda _, given, __: tokens.append(len(given[0]))):
        np.testing.assert_allclose(short.estimate(short.ablate(edits)).effect, wanted, rtol=0.01, atol=2e-5)
    assert 0 < sum(tokens) < 0.4 * len(edits) * examples.sizes.sum()


@pytest.mark.parametrize("kind", [Scorer, ShortlistScorer])
def test_the_draws_have_the_curvature_of_the_loss(hooked, ids, clean, kind):
    metric, states = next_token_loss(ids), clean.clone().requires_grad_()
    direction = torch.randn(clean.shape, generator=torch.Generator().manual_seed(2))
    outputs, _, signs, draws = kind(hooked, metric, clean).expand(states, ROWS, range(8))
    pulled = torch.stack([torch.autograd.grad(outputs, states, draw, retain_graph=True)[0] for draw in draws])
    probabilities, changes = hooked.head(clean[metric.scored]).softmax(1), hooked.head(direction[metric.scored])
    variance = (probabilities * changes.square()).sum() - (probabilities * changes).sum(1).square().sum()
    assert (pulled * direction).sum(3).square().mean(0).sum().item() == pytest.approx(variance.item(), rel=0.06)
    assert (signs == 1).all()


def test_capped_logits_and_short_texts_get_the_whole_head(hooked, ids, clean):
    capped = hooked_model("gemma2", head_dim=8, final_logit_softcapping=30.0)
    assert type(choose_scorer(capped, next_token_loss(ids), clean)) is Scorer
    assert type(choose_scorer(hooked, next_token_loss(ids[:8]), clean[:8])) is Scorer


def test_the_screen_keeps_to_its_memory_and_gives_the_same():
    hooked = hooked_model(vocab_size=50, num_hidden_layers=6, hidden_size=64, intermediate_size=172)
    ids, memory = torch.randint(50, (8, 64)), 23e6
    free = runner_of(hooked, "mean", ids)
    bound = AblationRunner(hooked, free.dictionary, free.examples, memory=memory)

    def screened_with_peak(runner):
        with profile(profile_memory=True) as profiler:
            screened = screen(runner, 0)
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return screened, np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()

    (wanted, unbounded), (screened, peak) = map(screened_with_peak, (free, bound))
    assert peak < memory < unbounded / 2
    np.testing.assert_allclose(screened.second_order, wanted.second_order, rtol=1e-2, atol=1e-3)
