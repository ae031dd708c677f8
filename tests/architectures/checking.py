"""One optimizer step of one architecture, against stock transformers and PEFT."""

import traceback
from dataclasses import dataclass
from typing import Literal

import torch
from transformers import BatchFeature
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.architectures import building
from tests.support.data import chat, draw, write_jsonl
from tests.support.families import VISION_BUILDERS
from tests.support.reference import as_chat, relative_error
from tests.support.runs import make_settings
from tests.support.steps import one_step
from tests.support.stock import FRAMES, Stock
from vlm_finetune import FinetuneDataModule
from vlm_finetune.models.loading import outline_model
from vlm_finetune.utils.errors import UserError, first_line

ARCHITECTURES = list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
_LEAST_IMAGE_EFFECT = 10 * GRADIENT_TOLERANCE

IMAGE_ROWS = [
    chat([None, "What is it?"], "red green", images=["0.png"]),
    chat([None, "one two three " * 40 + "How many are there?"], "black white yes", images=["0.png"]),
    chat([None, "What colour is this?"], "A grid of squares.", images=["1.png"]),
]
TEXT_ROW = chat("Say hi.", "Hi! no")


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["trains", "refused", "not built", "wrong", "crashes"]
    detail: str = ""
    parts: tuple[str, ...] = ()
    """Of the fast path."""
    trace: str = ""

    @property
    def is_fault(self):
        return self.verdict in ("wrong", "crashes")


class _Reference(Stock):
    """With no adapter, the model as it was built."""

    def __init__(self, model, adapter, frame, images, template):
        super().__init__(model, adapter, frame, images)
        self.processor.chat_template = template or self.processor.chat_template

    def _inputs(self, messages, images, **options):
        inputs = super()._inputs(messages, images, **options)
        return BatchFeature(inputs).to(torch.float32)  # Llama 4's pixels come in bf16

    @torch.no_grad()
    def answer_chances(self, row, changed=None):
        """Counted from the end, since some models put an image's states in front of the row."""
        batch = self._labelled(*as_chat(row))
        places = (batch["labels"][0] != -100).nonzero()[:, 0] - batch["labels"].shape[1]
        if changed is not None:
            batch["input_ids"][0, places[-1]] = changed
        return self.model(**batch, use_cache=False).logits[0, places - 1].softmax(-1)


def check(model_type, folder):
    """`folder` is empty."""
    model, template = folder / "model", None
    for seed in range(2):
        draw(folder / f"{seed}.png", seed)
    settings = make_settings(model, folder / "rows.jsonl", data__gbs=len(IMAGE_ROWS) + 1, data__mbs=len(IMAGE_ROWS) + 1)
    try:
        if model_type in VISION_BUILDERS:
            VISION_BUILDERS[model_type](model)
        else:
            config = building.save_description(model_type, model)
            template = (model / building.TEMPLATE_FILE).read_text(encoding="utf-8")
            settings.model.chat_template = str(model / building.TEMPLATE_FILE)
    except Exception as error:
        return _failed("not built", error)

    def reference(adapter):
        return _Reference(model, adapter, FRAMES.get(model_type, building.FRAME), folder, template)

    # A refusal counts if it needs no weights, or if stock transformers can run the model.
    if early := _refusal_without_weights(settings):
        return early
    try:
        if model_type not in VISION_BUILDERS:
            building.save_weights(config, model)
        rows = _rows_that_stock_takes(reference(None))
    except Exception as error:
        return _failed("not built", error)
    try:
        write_jsonl(folder / "rows.jsonl", rows)
        module, gradients = one_step(settings)
        module.save(folder / "adapter")
    except UserError as error:
        return _failed("refused", error)
    except Exception as error:
        return _failed("crashes", error)
    if difference := _difference(module, gradients, reference(folder / "adapter"), rows):
        return Outcome("wrong", difference, tuple(module.network.path.on))
    path = module.network.path
    return Outcome("trains", "; ".join(dict.fromkeys(path.off.values())), tuple(path.on))


def _failed(verdict, error):
    return Outcome(verdict, first_line(error), trace=traceback.format_exc())


def _refusal_without_weights(settings):
    try:
        outline_model(FinetuneDataModule(settings).encoder.spec, settings)
    except UserError as error:
        return _failed("not built" if str(error).startswith("Cannot load") else "refused", error)
    except Exception:
        return None  # the model's fault or the product's: the next steps tell which
    return None


def _rows_that_stock_takes(stock):
    probs = [stock.answer_chances(row) for row in [IMAGE_ROWS[0], IMAGE_ROWS[0] | {"images": ["1.png"]}]]
    if not relative_error(*probs) > _LEAST_IMAGE_EFFECT:
        raise ValueError("the tiny model ignores its image")
    try:
        stock.answer_chances(TEXT_ROW)
    except Exception:
        return IMAGE_ROWS
    return [*IMAGE_ROWS, TEXT_ROW]


def _difference(module, gradients, stock, rows):
    loss, tokens = stock.backward(rows)
    if module.latest_metrics["supervised_tokens"] != tokens:
        return f"it trains {module.latest_metrics['supervised_tokens']} tokens, and stock transformers {tokens}"
    if not abs(module.latest_metrics["loss"] / loss - 1) < LOSS_TOLERANCE:
        return f"its loss is {module.latest_metrics['loss']:.6f}, and the stock one {loss:.6f}"
    expected = {n: p.grad for n, p in stock.model.get_base_model().named_parameters() if p.grad is not None}
    found, wanted = (torch.cat([each[name].flatten() for name in expected]) for each in (gradients, expected))
    if not (error := relative_error(found, wanted)) < GRADIENT_TOLERANCE:
        return f"its gradients differ from the stock ones by {error:.1e}"
    # Stock transformers would have this fault too.
    other_end = stock.answer_chances(rows[0], changed=stock.tokenizer.convert_tokens_to_ids("z"))
    if not relative_error(other_end, stock.answer_chances(rows[0])) < LOSS_TOLERANCE:
        return "the model reads the tokens that it is to predict"
    return None
