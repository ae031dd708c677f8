"""Gives a chat template the run's date in place of today's, so that a prompt has the same tokens on every day."""

import copy
import json
import re
from datetime import date
from typing import Any

from vlm_finetune.models.spec import ModelSpec

_ASKS_FOR_TODAY = re.compile(r"""\bstrftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


def dated_processor(spec: ModelSpec) -> Any:
    """Return the model's processor, or a copy whose chat template has `spec.template_date` written into it.

    The date goes into the template's text, and not into an argument, so that an export keeps it in any program.
    """
    templates = spec.processor.chat_template
    if not (spec.template_date and templates):
        return spec.processor
    day = date.fromisoformat(spec.template_date)
    if isinstance(templates, dict):
        dated: str | dict[str, str] = {name: _with_date(template, day) for name, template in templates.items()}
    else:
        dated = _with_date(templates, day)
    if dated == templates:
        return spec.processor
    processor = copy.copy(spec.processor)
    processor.chat_template = dated
    return processor


def _with_date(template: str, day: date) -> str:
    return _ASKS_FOR_TODAY.sub(lambda call: json.dumps(day.strftime(call["format"]), ensure_ascii=False), template)
