"""Recording exposure while a Hugging Face Trainer runs."""

import shutil
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd
import torch
from jaxtyping import Integer, Shaped
from torch import Tensor
from transformers import TrainerCallback

from crosscoders import InputError
from tdyn.files import write_text
from tdyn.inputs.exposure.sources import RECORDED_NAME
from tdyn.inputs.exposure.table import MEASURES

_STEPS_PER_ROW = 10
"""More rows would date a change of mix more closely, but each makes the processes wait for one another."""
_HOOKS: WeakKeyDictionary[torch.nn.Module, Any] = WeakKeyDictionary()
"""A model keeps its hook for evaluation after training, until another Trainer takes it."""


class ExposureCallback(TrainerCallback):
    """This callback writes the tokens, learning rates and data mix to `tdyn-exposure.csv` beside the checkpoints.

    For the mix, name the `domains`, give each example the index of its own in `column`, and set
    `remove_unused_columns=False`. The model never sees that column.
    """

    def __init__(self, domains: Sequence[str] = (), column: str = "domain") -> None:
        self._domains = list(domains)
        self._column = column
        self._columns = [*MEASURES, *self._domains]
        if len({name.lower() for name in self._columns}) < len(self._columns):
            raise InputError(f"each domain needs a name of its own, other than {', '.join(MEASURES)}")
        self._counts: list[Integer[Tensor, " domain"]] = []
        self._rates: list[float] = []
        self._tokens = 0

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if self._domains and args.remove_unused_columns:
            raise InputError(f"set `remove_unused_columns=False`, or the Trainer drops the column {self._column!r}")
        if model in _HOOKS:
            _HOOKS[model].remove()
        _HOOKS[model] = model.register_forward_pre_hook(self._count, with_kwargs=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.on_init_end(args, state, control, model)  # the model may be new, or the callback added late
        self._counts, self._rates = [], []
        self._tokens = 0
        if not args.should_save:
            return
        path = self._path(args)
        earlier = pd.DataFrame(columns=self._columns)
        recorded = pd.read_csv(path) if path.is_file() else earlier
        if state.global_step:
            earlier = recorded[recorded["step"] <= state.global_step]
            if list(earlier) != self._columns or state.global_step not in earlier["step"].to_numpy():
                raise InputError(
                    f"training resumes at step {state.global_step}, but {path} has no such row of these domains"
                )
            self._tokens = int(earlier["tokens"].iloc[-1])
        if len(earlier) < len(recorded):
            copies = (path.with_suffix(f".{number}.csv") for number in count(1))
            shutil.copy(path, next(copy for copy in copies if not copy.exists()))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, earlier.to_csv(index=False, lineterminator="\n"))

    def _count(self, model: torch.nn.Module, given: tuple, named: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Count a training batch's tokens without padding, and keep the column of domains from the model."""
        labels = named.pop(self._column, None) if self._domains else None
        if model.training and torch.is_grad_enabled():
            ids = named["input_ids"] if "input_ids" in named else given[0]
            mask = named.get("attention_mask")
            lengths = (mask != 0).sum(1) if mask is not None and mask.ndim == 2 else torch.ones_like(ids).sum(1)
            self._counts.append(self._sum_by_domain(lengths, labels) if self._domains else lengths.sum()[None])
        return given, named

    def _sum_by_domain(
        self, lengths: Integer[Tensor, " example"], labels: Shaped[Tensor, "..."] | None
    ) -> Integer[Tensor, " domain"]:
        domain_count = len(self._domains)
        if labels is None or labels.shape != lengths.shape or not 0 <= labels.min() <= labels.max() < domain_count:
            raise InputError(f"each example needs a {self._column!r} from 0 to {domain_count - 1}")
        return lengths.new_zeros(domain_count).index_add_(0, labels.long(), lengths)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        self._rates.append(_learning_rate(optimizer.param_groups))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save or control.should_evaluate or state.global_step % _STEPS_PER_ROW == 0:
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Write a row for the steps since the row before, if there are any."""
        if not self._rates:
            return
        counts = torch.stack([batch_counts.to(args.device) for batch_counts in self._counts]).sum(0)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(counts)
        self._tokens += int(counts.sum())
        shares = (counts.cpu().double() / int(counts.sum())).tolist()[: len(self._domains)]
        if args.should_save:
            mean_rate = sum(self._rates) / len(self._rates)
            with self._path(args).open("a", encoding="utf-8") as table:
                print(state.global_step, self._tokens, mean_rate, *shares, sep=",", file=table)
        self._counts, self._rates = [], []

    on_save = on_epoch_end

    def _path(self, args: Any) -> Path:
        return Path(args.output_dir) / RECORDED_NAME


def _learning_rate(groups: Sequence[dict[str, Any]]) -> float:
    """Return the mean rate of the parameters that this step trains. Frozen ones, and those at rate 0, do not count."""
    if any(group["lr"] is None for group in groups):
        raise InputError("this optimiser chooses its own learning rate, which ExposureCallback cannot record")
    rates = [float(group["lr"]) for group in groups]
    if len(set(rates)) == 1:
        return rates[0]
    sizes: Counter[float] = Counter()
    for rate, group in zip(rates, groups, strict=True):
        for parameter in group["params"]:
            if rate and parameter.requires_grad:
                sizes[rate] += max(parameter.numel(), 1)  # a process may hold none of a sharded parameter
    return sum((rate * (size / sizes.total()) for rate, size in sizes.items()), 0.0)
