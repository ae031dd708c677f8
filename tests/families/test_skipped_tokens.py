import pytest

from tests.support.families import VISION_BUILDERS
from tests.support.runs import make_settings
from vlm_finetune.data.collate import skipped_token_ids
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.models.spec import load_spec


@pytest.mark.parametrize("name", [*VISION_BUILDERS, "llama"])
def test_skipped_tokens_are_padding_and_what_the_encoder_masks(model_of, name):
    spec = load_spec(make_settings(model_of(name), "unused").model)
    images = RowEncoder(spec).image_tokens
    masked = {spec.tokenizer.pad_token_id, *(images.marker_ids if images else ())}
    skipped = set(skipped_token_ids(spec.processor).tolist())
    assert masked <= skipped
    others = spec.tokenizer.convert_ids_to_tokens(sorted(skipped - masked))
    assert [token for token in others if "row_" not in token and "video" not in token] == []
