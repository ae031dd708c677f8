"""A user's own objective, optimizer and schedule, in one file outside the package."""

import os
from collections import deque

import torch
from torch.nn.functional import logsigmoid

from tests.support import faults
from vlm_finetune import Objective, ObjectiveNeeds, default_recipe

RECIPE = ["--recipe", __file__]


class MeanMargin(Objective):
    """A preference loss on the log-ratios per token. It counts its steps, which a resume must continue."""

    needs = ObjectiveNeeds("pair", reference=True, default_beta=2.0)
    steps = 0

    def describe(self):
        return f"Mean margin, beta {self.settings.objective.effective_beta:g}"

    def prepare(self, step, context):
        self.steps += context.step is not None
        for batch, reference in zip(step.micro_batches, context.reference(step.micro_batches), strict=True):
            batch.extras["reference"] = reference
        return step

    def denominator(self, step):
        return len(step.row_numbers)

    def loss(self, log_probs, batch):
        log_ratios = batch.labels.by_row(log_probs - batch.extras["reference"])
        chosen, rejected = torch.stack([row.mean() for row in log_ratios]).view(-1, 2).T
        return -logsigmoid(self.settings.objective.effective_beta * (chosen - rejected)).sum()

    def metrics(self, gather):
        return {"steps_seen": self.steps}

    def state_dict(self):
        return {"steps_seen": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps_seen"]


class OddSGD(torch.optim.Optimizer):
    """Keeps state in every place and form that real optimizers use. Each part of it changes the update."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "updates": 0})

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            closure()
        recent = self.state.setdefault("recent_rates", deque(maxlen=2))
        recent.append(self.param_groups[0]["lr"])
        for group in self.param_groups:
            group["updates"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                momentum, row_sums = state.get("moments", {0: (0, 0)})[0]
                momentum = weight.grad + 0.5 * momentum
                row_sums = weight.grad.abs().sum(-1, keepdim=True) + row_sums
                state["moments"] = {0: (momentum, row_sums)}
                rate = group["lr"] * (1 + sum(recent)) / group["updates"]
                weight.sub_(rate * momentum / (1 + row_sums))


def two_groups(parameter_groups, optimizer=OddSGD):
    """LoRA+ gives the B matrices a higher rate. Under --full, the MLPs get it."""
    named = [pair for group in parameter_groups for pair in zip(group["param_names"], group["params"], strict=True)]
    fast = {name for name, _ in named if "lora_B" in name or ("lora" not in name and "mlp" in name)}
    groups = [
        {"params": [weight for name, weight in named if name not in fast]},
        {"params": [weight for name, weight in named if name in fast], "lr": 0.4},
    ]
    return optimizer(groups, lr=0.1)


def halving(optimizer, total_steps):
    """This scheduler multiplies the current rate, so a resume that started from a wrong rate would stay wrong."""
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def with_momentum(parameter_groups):
    return two_groups(parameter_groups, lambda groups, lr: torch.optim.SGD(groups, lr, momentum=0.5))


def recipe():
    config = faults.recipe() if "FAULT" in os.environ else default_recipe()
    config.objective.factory, config.schedule.factory = MeanMargin, halving
    config.optimizer.factory = with_momentum if "ELEMENTWISE" in os.environ else two_groups
    return config
