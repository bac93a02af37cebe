"""A peer's training runs, for peers.py. It imports nothing of tdyn, so that it runs in the peer's environment.

python benchmarks/peer_trainers.py dense|llamascopium DATA_DIR --rates 1e-3 2e-3 --steps 1000
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import Tensor

_DECAYING_SHARE, _WARM_UP_STEPS, _LOOKS = 0.5, 20, 20


class Dense(torch.nn.Module):
    """A batch top-k crosscoder as two products on the stacked checkpoints, started from the data as tdyn's code is."""

    def __init__(self, sample: Tensor, features: int, active: int) -> None:
        super().__init__()
        unit = torch.nn.functional.normalize
        start = unit(
            unit(sample[:features].flatten(1).float()) + unit(torch.randn_like(sample[:features]).flatten(1).float())
        )
        self.encoder, self.decoder = torch.nn.Parameter(start / active**0.5), torch.nn.Parameter(start)
        self.encoder_bias = torch.nn.Parameter(start.new_zeros(features))
        self.active, self.scale = active, start.shape[1] ** 0.5

    def forward(self, rows: Tensor) -> Tensor:
        """The squared error. The data is centred, and a bias on the output would cost a pass over it."""
        rows = rows.flatten(1)
        scores = ((rows @ self.encoder.bfloat16().T).float() + self.scale * self.encoder_bias).relu()
        least = scores.detach().flatten().topk(self.active * len(rows), sorted=False).values.min()
        rebuilt = (scores * (scores >= least)).bfloat16() @ self.decoder.bfloat16()
        return (rebuilt.float() - rows.float()).square().sum()


class Llamascopium(torch.nn.Module):
    def __init__(self, sample: Tensor, features: int, active: int) -> None:
        from llamascopium.models.crosscoder import Crosscoder, CrosscoderConfig

        super().__init__()
        _, checkpoints, width = sample.shape
        self.points = [str(index) for index in range(checkpoints)]
        sizes = {"d_model": width, "expansion_factor": (features + 0.5) / width, "top_k": active}
        options = {"act_fn": "batchtopk", "norm_activation": "inference", "device": str(sample.device)}
        self.model = Crosscoder(CrosscoderConfig(hook_points=self.points, dtype=torch.float32, **sizes, **options))
        self.model.init_parameters(encoder_uniform_bound=1.0, decoder_uniform_bound=1.0)
        start = Dense(sample, features, active)
        with torch.no_grad():  # its own start learns more slowly
            self.model.W_D.copy_(start.decoder.view(features, checkpoints, width).transpose(0, 1))
            self.model.W_E.copy_(start.encoder.T.reshape(checkpoints, width, features))

    def forward(self, rows: Tensor) -> Tensor:
        batch = dict(zip(self.points, rows.unbind(1), strict=True)) | {"tokens": rows.new_zeros(len(rows))}
        with torch.autocast(rows.device.type, torch.bfloat16):
            return self.model.compute_loss(batch, return_aux_data=False).mean() * len(rows) * len(self.points)


def train(peer: str, folder: Path, rate: float, steps: int, batch: int) -> list[dict]:
    """Held-out FVU against time. The clock stops for compiling and for measuring."""
    job = json.loads((folder / "job.json").read_text())
    device, row = torch.device(job["device"]), (job["checkpoints"], job["width"])
    training, held_out = (
        torch.from_file(str(folder / name), size=job[name] * row[0] * row[1], dtype=torch.bfloat16)
        .view(-1, *row)
        .to(device)
        for name in ("training", "held_out")
    )
    torch.manual_seed(0)

    def draw(count: int) -> Tensor:
        return training.index_select(0, torch.randint(len(training), (count,), device=device))

    model = {"dense": Dense, "llamascopium": Llamascopium}[peer](draw(job["features"]), job["features"], job["active"])
    error = torch.compile(model) if peer == "dense" else model
    optimiser = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    error(draw(batch)).backward()
    held_out = held_out[torch.randperm(len(held_out), device=device)]
    variance, curve, seconds = sum(float(part.float().square().sum()) for part in held_out.split(batch)), [], 0.0
    for step in range(1, steps + 1):
        started = time.perf_counter()
        optimiser.param_groups[0]["lr"] = rate * min(
            step / _WARM_UP_STEPS, 1, (1 - (step - 1) / steps) / _DECAYING_SHARE
        )
        optimiser.zero_grad()
        error(draw(batch)).backward()
        optimiser.step()
        late = step > (1 - _DECAYING_SHARE / 2) * steps and (steps - step) % max(steps // _LOOKS, 1) == 0
        if (late or step == steps) and device.type == "cuda":
            torch.cuda.synchronize()
        seconds += time.perf_counter() - started
        if (late and steps > 10 * _LOOKS) or step == steps:
            with torch.no_grad():
                fvu = sum(float(model(part)) for part in held_out.split(batch)) / variance
            curve.append({"step": step, "seconds": round(seconds, 1), "fvu": round(fvu, 4)})
    return curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["dense", "llamascopium"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch", type=int, default=1024)
    given = parser.parse_args()
    print(json.dumps([train(given.peer, given.folder, rate, given.steps, given.batch) for rate in given.rates]))
