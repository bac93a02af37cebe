"""The page's terms of art. Each is explained beside the passage in which it first appears."""

import re
from collections.abc import Callable

from markupsafe import Markup

TERMS = {
    "checkpoint": "the model as it was saved at one step of training",
    "component": "an attention head or an MLP. L3.H1 is head 1 of layer 3, counted from 0",
    "feature": "a pattern in the text, found by a crosscoder. It is the same one in every component and checkpoint",
    "mechanism": "a group of features of one kind that come to be written together, in the same components",
    "data mix": "each kind of text's share of the training data",
    "onset": "the step by which half of the final size is reached",
    "unconfirmed": "it lasts one checkpoint, or an independent fit does not have it",
    "induction head": "a head that looks up what followed the current token last time, so that the model can copy it",
    "previous-token head": "a head that passes on what the token before was",
    "write": "what a component adds to the residual stream",
    "hold": "a component holds a feature if that is more than a threshold's share of its write where the feature fires",
    "surprisal": "minus the log of the probability that the model gives to some text, in nats",
    "promote": "a feature promotes the tokens whose logits its write raises directly",
    "dictionary": "all the features of one fit",
    "probe": "the text on which every checkpoint is measured",
    "domain": "a kind of text in the probe",
    "task": "what removals are scored on. loss:X is the next-token loss on the text X",
    "used": "removing it from the running model clearly raises a task's loss, by more than random directions do",
    "effect": "the rise in a task's loss when something is removed. Brackets give its 95% interval",
    "recur": "an independent fit, with another seed, has it too",
    "edge": "one feature in one component. It is no connection between components: those are links",
    "link": "a path from one component's write into another's query (q), key (k), value (v) or MLP input",
    "birth": "a feature begins to be written, beyond what the identity of the token gives",
    "split": "tokens that were written alike come to be written apart",
    "spread": "a feature that was held already reaches more components. A retreat is the reverse",
    "innate": "held at the first checkpoint",
    "held-out": "measured on documents that the fit did not see",
    "FVU": "the fraction of variance that the features leave unexplained",
    "mask": "which components hold which features, at each checkpoint",
    "strength": "the share of a component's write that a feature gives where it fires",
    "view": "one fact about a token's context, such as the token before it. A label says which view predicts a feature",
    "role": "the share of a component's write that a view explains beyond simpler views. It needs no dictionary",
    "ablation": "replacing something in the running model by a baseline, which by default is its mean",
    "screen": "an estimate of every edge's effect from gradients, which chooses those to ablate exactly",
    "floor": "the least effect that matters",
    "idle": "the effect of removing it is clearly within the floor",
    "undecided": "the evidence settles it neither way",
    "coverage": "the share of a component's effect that the features which it holds carry",
    "learning coefficient": "how many of a head's weights the loss constrains",
    "backtest": "forecasts made at past checkpoints, the cutoffs, from nothing later, and scored on what followed",
    "plan": "the training that a forecast assumes. The default is the one in the run's own schedule",
    "pilot": "another run from which a forecast learns",
    "look-ahead": "a few steps of training on a copy of the last checkpoint, to see which way it moves",
    "switch": "an edge's strength crosses the threshold",
    "Brier skill": "1 − a forecast's squared error / a baseline's. At 0 it is no better than the baseline",
    "last strength": "the baseline that forecasts an edge from its strength at the cutoff alone",
    "novelty": "the rise in FVU under the cutoff's features, from writes that they cannot describe",
}
_OTHER_FORMS = {
    "write": "writ(?:e|es|ten)",
    "hold": "holds?|holding|held(?!-)",
    "ablation": "ablat(?:ion|ions|ed|ing)",
    "mask": "mask(?:ed)?",
    "backtest": "backtest(?:ed)?",
    "task": "tasks?|loss(?=:)",
}


def pattern(term: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{_OTHER_FORMS.get(term, term + '(?:s|es)?')})\b", re.IGNORECASE)


class Terms:
    """It remembers what one page has explained so far."""

    def __init__(self) -> None:
        self._waiting = set(TERMS)

    def explain(self, also: str = "", *, folded: bool = False, caller: Callable[[], str]) -> Markup:
        """Follow a template's block with the terms that are new in it, or in `also`, which scripts add to it.

        A reader may never open a `folded` block, so its terms are explained again where they next appear.
        """
        passage = Markup(caller())
        text = f"{re.sub('<[^>]*>', ' ', str(passage))} {also}"
        found = sorted((match.start(), term) for term in self._waiting if (match := pattern(term).search(text)))
        entry = Markup("<div><dt>{}</dt> <dd>{}.</dd></div>")
        entries = Markup().join(entry.format(term, TERMS[term]) for _, term in found)
        if not folded:
            self._waiting -= {term for _, term in found}
        return passage + (Markup('<dl class="terms">{}</dl>').format(entries) if found else "")
