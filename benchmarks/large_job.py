"""Train a 4-layer model of width 256 on a config's probe, and write a job of 8,192 features on its 16 checkpoints.

python benchmarks/large_job.py CONFIG --out NEW_DIR [--steps 1600] [--tokens 524288] [--features 8192]

The job is NEW_DIR/config.yaml. It takes the last layer's heads and MLP, so that a peer's copy of the activations fits
on one GPU.
"""

import json

import torch
from timing import job_parser
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from tdyn import Pipeline, load_config

CHECKPOINTS, BATCH, RATE, WARM_UP_STEPS = 16, 32, 1e-3, 100


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--steps", type=int, default=1600)
    parser.add_argument("--tokens", type=int, default=2**19)
    parser.add_argument("--features", type=int, default=8192)
    given = parser.parse_args()
    given.out.mkdir(parents=True)
    config = load_config(given.config, [*given.set, f"probe.tokens={given.tokens}"])
    source = Pipeline(config, given.out / "unused").source
    device = source.workspace.device
    ids = source.ids.to(device)

    torch.manual_seed(0)
    shape = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=len(source.tokenizer), **shape)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    for step in range(1, given.steps + 1):
        optimiser.param_groups[0]["lr"] = RATE * min(step / WARM_UP_STEPS, 1)
        batch = ids[torch.randint(len(ids), (BATCH,))]
        model(batch.clamp_min(0), labels=batch.masked_fill(batch < 0, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % (given.steps // CHECKPOINTS) == 0:
            model.save_pretrained(given.out / "series" / f"checkpoint-{step}")
    source.tokenizer.save_pretrained(given.out / "series")

    job = config.model_dump(mode="json", include={"probe", "device"}, exclude_none=True)
    job |= {"series": "series", "components": {"layers": [3]}, "dictionary": {"features": given.features, "active": 64}}
    (given.out / "config.yaml").write_text(json.dumps(job))


if __name__ == "__main__":
    main()
