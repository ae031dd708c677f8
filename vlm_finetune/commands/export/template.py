"""Builds an export's chat template, so that other servers give the model the same prompts as training did."""

import copy
import json
from dataclasses import replace
from functools import partial
from typing import Any

from vlm_finetune.data.encoding.chat_format import dated_processor
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.fitted_images import FittedImages
from vlm_finetune.data.row import Turn
from vlm_finetune.models.image_processing import with_longest_edge
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.runs.saved_run import SavedRun

_SYSTEM = """\
{{%- if messages[0]['role'] not in ['system', 'developer'] %}}{{%- set messages = [{turn}] + messages %}}{{%- endif %}}
"""
# As in training: an answer is rendered too, and cut off. A caller who sets enable_thinking gets the model's own prompt.
_PROMPT = """\
{{%- set as_trained = add_generation_prompt and enable_thinking is not defined{unless} %}}
{{%- set messages = messages + ([{answer}] if as_trained else []) %}}
{{%- set add_generation_prompt = add_generation_prompt and not as_trained %}}
{{%- set whole_chat %}}
{template}{{% endset %}}
{{{{- whole_chat.split({lead} + {mark})[0].split({mark})[0] if as_trained else whole_chat }}}}"""
_WITHOUT_TEXT = """\
{{%- set unfiltered %}}
{template}{{% endset %}}
{{{{- unfiltered.replace({text}, "") }}}}"""
_CHATS = ([Turn.of("user", "one")], [Turn.of("user", "one"), Turn.of("assistant", "two"), Turn.of("user", "three")])


def serving_template(template: str, chat: ToolChatFormat, system: str | None, reasons: bool) -> str:
    """Return a template whose generation prompt is training's, and which adds the run's system turn.

    `template` is the one that `chat` renders. It is returned unchanged if it gives those prompts already.
    """
    if any(chat.render_prompt(turns, reasons) != chat.render_served(turns) for turns in _CHATS):
        answer, mark = chat.placeholder_answer(reasons)
        literals = {"answer": literal(chat.message(answer)), "mark": literal(mark), "lead": literal(chat.lead)}
        unless = " and not tools" if chat.announces_text and not reasons else ""
        template = _PROMPT.format(template=template.removesuffix("\n"), unless=unless, **literals)
    if system:
        template = _SYSTEM.format(turn=literal(chat.message(Turn.of("system", system)))) + template
    return template


def without_text(template: str, text: str) -> str:
    """Return a template that renders what `template` does, but leaves out `text` wherever it appears."""
    return _WITHOUT_TEXT.format(template=template.removesuffix("\n"), text=literal(text))


def literal(value: object) -> str:
    """Return a value as a Jinja literal, so that the user's text is never run as code. Jinja reads JSON's syntax."""
    return json.dumps(value, ensure_ascii=False)


def exported_spec(run: SavedRun) -> ModelSpec:
    """Return the run's spec with the processor that an export gets.

    Other servers keep one `longest_edge` for all images, so it has the one that most training images had.
    """
    counts = FittedImages.stored_in(run.spec.processor)
    return replace(run.spec, processor=with_longest_edge(run.spec.processor, counts.usual_edge if counts else None))


def served_processor(run: SavedRun) -> Any:
    """Return a copy of the exported processor that has the `serving_template`."""
    processor, encoder = copy.copy(dated_processor(exported_spec(run))), run.encoder
    serving = partial(
        serving_template, chat=encoder.chat, system=run.settings.data.system, reasons=bool(encoder.trained_to_reason)
    )
    template = processor.chat_template
    if isinstance(template, dict):
        processor.chat_template = template | {"default": serving(template["default"])}
    elif template:
        processor.chat_template = serving(template)
    return processor
