"""Defines the family of text models with an encoder and a decoder, such as T5 and BART."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from vlm_finetune.models.families.base import Family


class Seq2Seq(Family):
    """A seq2seq model reads the prompt with its encoder and writes the answer with its decoder, so it cannot pack."""

    def why_no_packing(self, config: PreTrainedConfig) -> str | None:
        return "the model has an encoder and a decoder"

    def final_states(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
        mask = inputs["attention_mask"]
        source = model.get_encoder()(input_ids=inputs["input_ids"], attention_mask=mask).last_hidden_state
        states: Tensor = model.get_decoder()(
            input_ids=inputs["decoder_input_ids"],
            attention_mask=inputs["decoder_attention_mask"],
            encoder_hidden_states=source,
            encoder_attention_mask=mask,
            use_cache=False,
        ).last_hidden_state
        return states * states.shape[-1] ** -0.5 if getattr(model.config, "scale_decoder_outputs", False) else states
