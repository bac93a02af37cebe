"""What `tdyn toy` can be told. The defaults are the demo's."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tdyn.config.yaml_file import Section
from tdyn.toy.language import SKILLS

COPY_FROM = 600
"""Copying joins the default mix after this step, which leaves checkpoints on both sides of its arrival."""


class ToyConfig(Section):
    steps: PositiveInt = 2000
    save_every: PositiveInt = 200
    """The first and last steps are saved too."""
    mix: dict[NonNegativeInt, dict[str, NonNegativeFloat]] = Field(
        default={0: {"grammar": 1, "facts": 1, "sums": 1}, COPY_FROM: {"grammar": 1, "facts": 1, "sums": 1, "copy": 3}}
    )
    """The skills have these weights after each step, until the next step listed."""
    freeze: dict[NonNegativeInt, list[str]] = Field(default={})
    """These heads and MLPs, such as `L0.H1`, keep their weights after each step, until the next step listed."""
    reshuffle: dict[NonNegativeInt, NonNegativeInt] = Field(default={})
    """After each step, the batches come from this other seed. It makes a retraining of the same run."""
    layers: PositiveInt = 2
    heads: PositiveInt = 4
    width: PositiveInt = 64
    context: Annotated[int, Field(ge=16)] = 32
    batch: PositiveInt = 32
    learning_rate: PositiveFloat = 1.5e-3
    """At higher rates copying is learned late or not at all."""
    probe_documents: Annotated[int, Field(ge=8)] = 512
    """The probe has this many documents of each skill."""
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if 0 not in self.mix:
            raise ValueError("mix must start at step 0")
        for step, weights in self.mix.items():
            if set(weights) - set(SKILLS) or not sum(weights.values()):
                raise ValueError(f"mix at step {step} must give weight to some of {', '.join(SKILLS)}, and to no other")
        heads = [f"H{head}" for head in range(self.heads)]
        known = {f"L{layer}.{part}" for layer in range(self.layers) for part in (*heads, "MLP")}
        if unknown := [name for names in self.freeze.values() for name in names if name not in known]:
            raise ValueError(f"freeze names {unknown[0]!r}, which is no head or MLP of this model")
        if self.width % (4 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of 4 × heads ({self.heads})")
        return self

    def shares(self, step: int) -> list[float]:
        """Return each skill's share of the batch in the optimiser step that ends at `step`."""
        weights = self.mix[max(start for start in self.mix if start < step)]
        return [weights.get(skill, 0) / sum(weights.values()) for skill in SKILLS]
