"""The chat template of an export, whose prompts are by default those of training."""

import copy
import json
from functools import partial
from typing import Any

from vlm_finetune.data.encoding.chat_format import dated_processor
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.row import Turn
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
    """`template` is the one that `chat` renders. It comes back as it is where it gives those prompts already."""
    if any(chat.render_prompt(turns, reasons) != chat.render_served(turns) for turns in _CHATS):
        answer, mark = chat.placeholder_answer(reasons)
        literals = {"answer": literal(chat.message(answer)), "mark": literal(mark), "lead": literal(chat.lead)}
        unless = " and not tools" * (chat.announces_text and not reasons)
        template = _PROMPT.format(template=template.removesuffix("\n"), unless=unless, **literals)
    if system:
        template = _SYSTEM.format(turn=literal(chat.message(Turn.of("system", system)))) + template
    return template


def without_text(template: str, text: str) -> str:
    """Return a template that renders what `template` does, but leaves out `text` wherever it appears."""
    return _WITHOUT_TEXT.format(template=template.removesuffix("\n"), text=literal(text))


def literal(value: object) -> str:
    """Jinja reads JSON's strings, lists and objects, so the user's text stays text."""
    return json.dumps(value, ensure_ascii=False)


def served_processor(run: SavedRun) -> Any:
    processor, encoder = copy.copy(dated_processor(run.spec)), run.encoder
    serving = partial(
        serving_template, chat=encoder.chat, system=run.settings.data.system, reasons=bool(encoder.trained_to_reason)
    )
    if isinstance(named := processor.chat_template, dict):
        processor.chat_template = named | {"default": serving(named["default"])}
    elif named:
        processor.chat_template = serving(named)
    return processor
