"""An objective other than the supervised one needs nothing but the network's log-probabilities."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.data import read_jsonl
from tests.support.reference import relative_error, stock_batch
from tests.support.runs import make_settings
from tests.support.steps import one_step
from vlm_finetune.engine.head import chunked_log_probs, log_probs_of
from vlm_finetune.training.objectives.base import Objective


class WholeAnswers(Objective):
    """Like a preference loss, it is not linear in a row's log-probability, and counts rows."""

    def denominator(self, step):
        return len(step.row_numbers)

    def loss(self, log_probs, batch):
        return sum(row.sum().square() for row in batch.labels.by_row(log_probs))


@pytest.mark.parametrize("values", [{}, {"fast__plain": True}, {"data__mbs": 3}, {"lora__modules": ["lm_head"]}])
def test_loss_and_gradients_are_those_of_stock_transformers(tiny_model, dataset, tmp_path, values):
    settings = make_settings(tiny_model, dataset, **{name: v for name, v in values.items() if name != "lora__modules"})
    settings.lora.extra = {"modules_to_save": values.get("lora__modules")}
    module, gradients = one_step(settings, objective=WholeAnswers(settings))
    module.save(tmp_path)

    stock = PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(tiny_model), tmp_path, is_trainable=True
    )
    batch = stock_batch(AutoProcessor.from_pretrained(tmp_path), read_jsonl(dataset), dataset.parent)
    labels = batch.pop("labels")[:, 1:]
    losses = torch.nn.functional.cross_entropy(stock(**batch).logits[:, :-1].mT, labels, reduction="none")
    (loss := losses.sum(1).square().mean()).backward()

    assert module.latest_metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for name, weight in stock.get_base_model().named_parameters():
        assert not weight.requires_grad or relative_error(gradients[name], weight.grad) < 1e-4, name


@pytest.mark.parametrize("sureness", [0, 22])
def test_fp16_keeps_the_gradient_over_a_large_vocabulary(sureness):
    """The loss scale comes after the head's backward pass, in which most probabilities are below fp16's range."""
    torch.manual_seed(0)
    weight, targets = (torch.randn(100_000, 16) / 8).half(), torch.arange(4)
    weight[:4] = torch.eye(4, 16)
    start = (torch.randn(4, 16) / 2 + sureness * torch.eye(4, 16)).half()

    def gradient(log_probs, dtype):
        states = start.to(dtype).requires_grad_()
        return torch.autograd.grad(1024 * log_probs(states).sum(), states)[0].float()

    found = gradient(lambda states: chunked_log_probs(states, lambda s: s @ weight.T, targets, 3, True), torch.half)
    expected = gradient(lambda states: log_probs_of(states @ weight.float().T, targets), torch.float32)
    assert relative_error(found, expected) < 2e-2
