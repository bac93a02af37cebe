import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tdyn import open_run
from tdyn.findings import findings
from tdyn.toy.config import COPY_FROM
from tdyn.toy.language import SKILLS


def test_copying_is_learned_and_seen_to_arrive(demo):
    folder, result = demo
    assert result.stdout.splitlines()[-1] == f"Report: {folder / 'report.html'}"

    def accuracy(step):
        ids = torch.from_numpy(SKILLS["copy"](np.random.default_rng(7), 100, 32))
        logits = AutoModelForCausalLM.from_pretrained(folder / "series" / f"checkpoint-{step}")(ids).logits
        return (logits.argmax(-1)[:, 15:-1] == ids[:, 16:]).float().mean()

    assert accuracy(COPY_FROM) < 0.1
    assert accuracy(2000) > 0.95

    run = open_run(folder)
    assert f"- copy joins the training mix after step {COPY_FROM}." in result.stdout
    (finding,) = [line for line in findings(run) if line.startswith("loss:copy")]
    assert COPY_FROM < int(finding.split("fall made by step ")[1].split(".")[0]) < 2000
    heads = run.coverage.query("task == 'loss:copy' and component.str.contains('H')").groupby("step")["effect"].max()
    assert heads[2000] > 2 * heads[COPY_FROM]
    assert (run.effects.query("task == 'loss:copy' and step == 2000")["verdict"] == "used").any()
