"""The one place where a training step is taken, and the state that steps change."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from vtgfast.data.batch import Batch
from vtgfast.models import Model
from vtgfast.ops.ranges import named
from vtgfast.runs.recipe import Recipe
from vtgfast.runs.tensor_files import under
from vtgfast.training.ranks import SINGLE_PROCESS, Ranks
from vtgfast.utils import devices

PHASES = ("load", "forward", "backward", "optimizer", "average")


class Trainer:
    """A model with its optimiser. Nothing in a lone process's step waits for the GPU."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        steps_per_epoch: int,
        device: torch.device,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        self.recipe, self.device, self.steps_per_epoch, self.ranks = recipe, device, steps_per_epoch, ranks
        self.precision = devices.training_precision(recipe.precision, device)
        self.steps = 0
        # `result` is what is validated and saved: a moving average of the weights, or the model itself.
        self.result = copy.deepcopy(model).to(device) if recipe.average_epochs else model
        self.model = model.to(device)
        self._parallel = _parallel(self.model) if ranks.size > 1 else None
        self._weights: list[Tensor] = list(self.model.parameters())
        self._averages: list[Tensor] = list(self.result.parameters())
        optimizer = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
        # A fused optimiser skips an overflowed step on the device; any other makes the scaler ask the host.
        self.optimizer = optimizer(
            self._weights,
            recipe.learning_rate,
            eps=recipe.epsilon,
            weight_decay=recipe.weight_decay,
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.precision == "fp16")

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self._weights)

    @property
    def learning_rate(self) -> float:
        """The rate of the next step."""
        dropped = 0 < self.recipe.drop_after <= self.steps // self.steps_per_epoch
        warming = self.steps < self.recipe.warmup_steps
        share = 0.001 + 0.999 * self.steps / self.recipe.warmup_steps if warming else 1
        return self.recipe.learning_rate * share * (0.1 if dropped else 1)

    def step(self, batches: Iterator[Batch], shares: Sequence[float] = (1.0,)) -> dict[str, Tensor]:
        """Update the weights once, from one more batch for each of `shares`, which sum to 1 over all ranks.

        The losses stay on the device. They too are to be summed over the ranks.
        """
        if not self.model.training:
            self.model.train()
        sums: dict[str, Tensor] = {}
        for number, share in enumerate(shares, 1):
            with named("load"):
                batch = next(batches)
            # The ranks exchange gradients once a step.
            early = self._parallel if number < len(shares) else None
            with contextlib.nullcontext() if early is None else early.no_sync():
                for name, loss in self._backward(batch, share).items():
                    sums[name] = sums[name] + loss if name in sums else loss
        with named("optimizer"):
            self._update()
        self.steps += 1
        if self.result is not self.model:
            with named("average"), torch.no_grad():
                # The horizon grows with the run at first, so that the random start is soon forgotten.
                horizon = min(self.recipe.average_epochs * self.steps_per_epoch, self.steps / 4)
                torch._foreach_lerp_(self._averages, self._weights, 1 / max(horizon, 1))
        return sums

    def _backward(self, batch: Batch, share: float) -> dict[str, Tensor]:
        with named("forward"), devices.autocast(self.precision, self.device):
            losses = self.model.losses(batch) if self._parallel is None else self._parallel(batch)
            if share != 1:
                losses = {name: share * loss for name, loss in losses.items()}
            total = torch.stack(list(losses.values())).sum()
        with named("backward"):
            # DistributedDataParallel divides by the number of ranks.
            self.scaler.scale(total if self._parallel is None else total * self.ranks.size).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _update(self) -> None:
        if self.recipe.clip_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self._weights, self.recipe.clip_norm, foreach=True)
        self.optimizer.param_groups[0]["lr"] = self.learning_rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs to carry on as if never stopped."""
        state = {"steps": torch.tensor(self.steps)}
        for prefix, module in self._modules().items():
            state |= module.state_dict(prefix=prefix)
        for index, moments in self.optimizer.state_dict()["state"].items():
            state |= {f"optimizer.{index}.{name}": value for name, value in moments.items()}
        for name, value in self.scaler.state_dict().items():
            state[f"scaler.{name}"] = torch.tensor(
                value, dtype=torch.float64 if type(value) is float else None
            )
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.steps = int(state["steps"])
        for prefix, module in self._modules().items():
            module.load_state_dict(under(prefix, state))
        moments = {i: found for i in range(len(self._weights)) if (found := under(f"optimizer.{i}.", state))}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if scaler := under("scaler.", state):
            self.scaler.load_state_dict({name: value.item() for name, value in scaler.items()})

    def _modules(self) -> dict[str, Model]:
        return {"model.": self.model} | ({} if self.result is self.model else {"average.": self.result})


def result_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a trainer's `result`, picked from its `state`."""
    return under("average.", state) or under("model.", state)


class _Losses(torch.nn.Module):
    """DistributedDataParallel sees only `forward`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.model.losses(batch)


def _parallel(model: Model) -> DistributedDataParallel:
    # Each rank keeps its own tallies. Older releases of PyTorch call that switch by the second name.
    known = inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {
        "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
    }
    # With no `device_ids`, a batch's lengths stay on the CPU. Short videos leave pyramid levels unused.
    return DistributedDataParallel(_Losses(model), find_unused_parameters=True, **options)
