"""Builds the chat template of a GGUF file, so that llama-server gives the model the same prompts as training."""

import re

from vlm_finetune.commands.export.template import literal, served_processor
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.image_tokens import PROBE_SIZES
from vlm_finetune.runs.saved_run import SavedRun

# llama-server always sets enable_thinking, and takes eos_token from the file, where it is the end-of-turn token.
_AS_TRAINED = """\
{{%- set enable_thinking = left_undefined %}}
{{%- set eos_token = {eos} %}}
"""
# llama-server gives the template an image as a marker inside the text, `<__media_ANYTHING__>`. But a template may space
# or order text and images differently. So this code splits each turn into parts again, and in the end puts the marker
# in place of the text that the template renders for an image.
_WITH_IMAGES = """\
{{%- set as_given = namespace(marker='', turns=[], parts=[], words='') %}}
{{%- for given in messages %}}
  {{%- set as_given.parts = [] %}}
  {{%- set as_given.words = '' %}}
  {{%- for part in ([{{'text': given['content']}}] if given['content'] is string else given['content'] or []) %}}
    {{%- for piece in part['text'].split('<__media') %}}
      {{%- set words = piece if loop.first else piece.split('__>')[1:] | join('__>') %}}
      {{%- if not loop.first %}}
        {{%- set as_given.marker = '<__media' + piece.split('__>')[0] + '__>' %}}
        {{%- set as_given.parts = as_given.parts + [{{'type': 'image'}}] %}}
      {{%- endif %}}
      {{%- set as_given.parts = as_given.parts + ([{{'type': 'text', 'text': words}}] if words else []) %}}
      {{%- set as_given.words = as_given.words + words %}}
    {{%- endfor %}}
  {{%- endfor %}}
  {{%- set prompt = {prompt} if given['role'] == 'user' and not as_given.words.strip() else [] %}}
  {{%- set parts = ({ordered}) or [{{'type': 'text', 'text': ''}}] %}}
  {{%- set is_plain = given['role'] != 'tool' and not given['tool_calls'] and not given['reasoning_content'] %}}
  {{%- set as_given.turns = as_given.turns + [{{'role': given['role'], 'content': parts}} if is_plain else given] %}}
{{%- endfor %}}
{{%- set messages = as_given.turns %}}
{{%- set with_images %}}
{template}{{% endset %}}
{{{{- with_images.replace({image}, {before} + as_given.marker + {after}) if as_given.marker else with_images }}}}"""


def gguf_template(run: SavedRun) -> str:
    """Return the run's serving template, wrapped in the code that adapts it to llama-server."""
    template, data = served_processor(run).chat_template, run.settings.data
    template = template["default"] if isinstance(template, dict) else template
    if run.spec.reads_images:
        image, before, after = map(literal, image_text(run.encoder))
        template = _WITH_IMAGES.format(
            template=template.removesuffix("\n"),
            prompt=literal([{"type": "text", "text": data.prompt}] if data.prompt else []),
            ordered="prompt + as_given.parts" if data.prompt_first else "as_given.parts + prompt",
            image=image,
            before=before,
            after=after,
        )
    return _AS_TRAINED.format(eos=literal(run.spec.tokenizer.eos_token or "")) + template


def image_text(encoder: RowEncoder) -> tuple[str, str, str]:
    """Return the template's text for an image, and the white space that the processor puts before and after it.

    llama.cpp adds an image's control tokens itself, but not that white space.
    """
    images = encoder.image_tokens
    assert images
    markers = encoder.spec.tokenizer.convert_ids_to_tokens(sorted(images.marker_ids))
    around = f"(?:{'|'.join(map(re.escape, [images.placeholder, *markers]))})*"
    rendered = re.search(around + re.escape(images.placeholder) + around, encoder.chat.without_and_with_image()[1])
    expansion = images.expansion(*PROBE_SIZES[0])
    before, _, after = expansion.partition(expansion.strip())
    return rendered[0] if rendered else images.placeholder, before, after
