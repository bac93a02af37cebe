"""Recording exposure while a Hugging Face Trainer runs."""

import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd
import torch
from transformers import TrainerCallback

from crosscoders import InputError
from tdyn.files import write_text
from tdyn.inputs.exposure.sources import RECORDED_NAME

_STEPS_PER_ROW = 10
_HOOKS: WeakKeyDictionary[torch.nn.Module, Any] = WeakKeyDictionary()
"""A model keeps its hook for evaluation after training, until another Trainer takes it."""


class ExposureCallback(TrainerCallback):
    """Writes the tokens, learning rates and data mix to `tdyn-exposure.csv` beside the checkpoints.

    For the mix, name the `domains`, give each example the index of its own in `column`, and set
    `remove_unused_columns=False`. The model never sees that column.
    """

    def __init__(self, domains: Sequence[str] = (), column: str = "domain") -> None:
        self._domains, self._column = list(domains), column
        self._columns = ["step", "tokens", "learning_rate", *self._domains]
        if len({name.lower() for name in self._columns}) < len(self._columns):
            raise InputError(f"each domain needs a name of its own, other than {', '.join(self._columns[:3])}")
        self._counts: list[torch.Tensor] = []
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
        self._counts, self._rates, self._tokens = [], [], 0
        if not args.should_save:
            return
        path, earlier = self._path(args), pd.DataFrame(columns=self._columns)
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
            shutil.copy(path, next(each for each in copies if not each.exists()))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, earlier.to_csv(index=False, lineterminator="\n"))

    def _count(self, model: torch.nn.Module, given: tuple, named: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        labels = named.pop(self._column, None) if self._domains else None
        if model.training and torch.is_grad_enabled():
            ids, mask = named["input_ids"] if "input_ids" in named else given[0], named.get("attention_mask")
            sizes = (mask != 0).sum(1) if mask is not None and mask.ndim == 2 else torch.ones_like(ids).sum(1)
            if self._domains:
                if (
                    labels is None
                    or labels.shape != sizes.shape
                    or not 0 <= labels.min() <= labels.max() < len(self._domains)
                ):
                    raise InputError(f"each example needs a {self._column!r} from 0 to {len(self._domains) - 1}")
                self._counts.append(sizes.new_zeros(len(self._domains)).index_add_(0, labels.long(), sizes))
            else:
                self._counts.append(sizes.sum()[None])
        return given, named

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        self._rates.append(float(optimizer.param_groups[0]["lr"]))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save or control.should_evaluate or state.global_step % _STEPS_PER_ROW == 0:
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._rates:
            return
        counts = torch.stack([each.to(args.device) for each in self._counts]).sum(0)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(counts)
        self._tokens += int(counts.sum())
        shares = (counts.cpu().double() / int(counts.sum())).tolist()[: len(self._domains)]
        if args.should_save:
            with self._path(args).open("a", encoding="utf-8") as table:
                print(
                    state.global_step, self._tokens, sum(self._rates) / len(self._rates), *shares, sep=",", file=table
                )
        self._counts, self._rates = [], []

    on_save = on_epoch_end

    def _path(self, args: Any) -> Path:
        return Path(args.output_dir) / RECORDED_NAME
