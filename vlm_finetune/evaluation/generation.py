"""Greedy answers, from the same tokens and pixels as training."""

from collections.abc import Sequence

from vlm_finetune.data.conversation import Row
from vlm_finetune.fast.network import Network


def generate_answers(network: Network, rows: Sequence[Row], max_new_tokens: int) -> list[str]:
    """One batch. Its images stay encoded until the next `network.images.begin_step`."""
    encoder = network.encoder
    tokenizer = encoder.spec.tokenizer
    batch = network.prompt_collator()([encoder.encode_prompt(row) for row in rows])
    with network.evaluating():
        tokens = network.generate(
            batch,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
            max_new_tokens=max_new_tokens,
            eos_token_id=tokenizer.convert_tokens_to_ids(list(encoder.chat.end_tokens)),
            pad_token_id=tokenizer.pad_token_id,
        )
    return [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]
