"""Circuits, steering and exports, on a folder that has a fit.

python benchmarks/circuits.py circuit CONFIG --out DIR --task TASK   links, and size against faithfulness
python benchmarks/circuits.py phrase CONFIG PAIRS --out DIR          removing and adding the leading learned phrase
python benchmarks/circuits.py export CONFIG COMPONENT... --out DIR   fidelity as stated, and as SAELens measures it
"""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch.nn.functional import cross_entropy

from tdyn import Pipeline, open_run

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Folder = Annotated[Path, typer.Option()]


@contextmanager
def timed(what: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - started:.1f} s", flush=True)


@app.command()
def circuit(config: Path, out: Folder, task: Annotated[str, typer.Option()]) -> None:
    with Pipeline(config, out, progress=False).experiment(task) as experiment:
        with timed("links"):
            print(experiment.links().query("confirmed").round(3).to_string())
        with timed("circuit"):
            found = experiment.circuit()
    print(found, found.curve.round(3).to_string(), sep="\n")


@app.command()
@torch.no_grad()
def phrase(config: Path, pairs: Path, out: Folder) -> None:
    """Each of PAIRS has a `clean` prompt that ends with the phrase's first token, and the second as its `answer`."""
    pipeline, run = Pipeline(config, out, progress=False), open_run(out)
    learned, tokenizer = run.phrases.query("learned").iloc[0], pipeline.tokenizer
    ranks = run.changes().query("feature in @learned.features").index + 1
    print(f"{learned.text}, from step {learned.before} to {learned.after}. Ranks among the changes: {list(ranks)}")
    rows = [json.loads(line) for line in pairs.read_text(encoding="utf-8").splitlines()]
    prompts = [tokenizer(row["clean"]).input_ids for row in rows]
    prompts = torch.tensor([ids for ids in prompts if len(ids) == len(prompts[0])])
    second, other = tokenizer(rows[0]["answer"]).input_ids[0], pipeline.source.ids
    other = other[(other != prompts[0, -1]).all(1) & (other >= 0).all(1)][:256]

    def loss(model: Any, ids: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    for factor in 1, 0:
        with timed("steering"), pipeline.steer(scale=dict.fromkeys(learned.features, factor)) as model:
            chance = model(prompts, logits_to_keep=1).logits[:, -1].softmax(1)[:, second].mean()
            elsewhere = torch.stack([loss(model, ids) for ids in other.split(32)]).mean()
            print(f"Scaled by {factor}: P(second token) {chance:.4f}, loss on other text {elsewhere:.4f}")

    contexts = {feature: run.contexts(feature) for feature in learned.features}
    opening = {
        feature: own["activation"].median()
        for feature, own in contexts.items()
        if own["token_id"].mode()[0] == prompts[0, -1]
    }
    rest, before = learned.text[1:-1].split(maxsplit=1)[1], prompts[:, :-1]
    with pipeline.steer(add=opening, positions=[before.shape[1] - 1]) as model:
        generated = model.generate(before, attention_mask=torch.ones_like(before), max_new_tokens=8, do_sample=False)
    said = tokenizer.batch_decode(generated[:, before.shape[1] :])
    print(f"With {opening} added, {sum(rest in text for text in said)} of {len(said)} go on with {rest!r}: {said[:3]}")


@app.command()
def export(config: Path, components: list[str], out: Folder) -> None:
    from sae_lens import SAE
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    pipeline = Pipeline(config, out, progress=False)
    held_out = open_run(out).tokens.query("held_out")
    sequences, numbers = torch.tensor(held_out["sequence"].tolist()).unique(return_inverse=True)
    for component in components:
        with tempfile.TemporaryDirectory() as folder, timed(component):
            print(pipeline.export_sae(component, folder))
            sae = SAE.load_from_disk(folder)
        about = sae.cfg.metadata
        model = SAETransformerBridge.boot_transformers(about.model_name, tokenizer=pipeline.tokenizer, device="cpu")
        with torch.no_grad():
            ids = pipeline.source.ids[sequences].clamp_min(0)
            caches = [model.run_with_cache(batch, names_filter=about.hook_name)[1] for batch in ids.split(16)]
            inputs = torch.cat([cache[about.hook_name] for cache in caches])[numbers, held_out["position"].tolist()]
            inputs = inputs if about.hook_head_index is None else inputs[:, about.hook_head_index]
            print(
                "In SAELens:", float((sae(inputs) - inputs).square().sum() / (inputs - inputs.mean(0)).square().sum())
            )


if __name__ == "__main__":
    app()
