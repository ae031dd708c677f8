"""PaliGemma's prompt attends to itself both ways, so an image's states depend on the question."""

import random

import numpy as np
import pytest
import torch

from tests.families.test_every_family import IMAGE_ROWS, TEXT_ROWS, as_row, encoder_of
from tests.support.data import chat
from tests.support.runs import make_settings
from tests.support.stock import FRAMES, step_equals_stock
from vlm_finetune.commands.export.template import serving_template
from vlm_finetune.data.encoding.branches import continued
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.engine.fast_path import STOCK, FastPath
from vlm_finetune.engine.network import Network
from vlm_finetune.models.loading import load_trainable_model


@pytest.fixture
def encoder(model_of):
    return encoder_of(model_of("paligemma"), "all")


def test_only_a_whole_prompt_is_shared_and_each_row_keeps_its_own_loss(model_of, folder, encoder):
    """Some answers are one drawn token, so that a row's last node is that of its prompt."""
    settings, rng = make_settings(model_of("paligemma"), "unused"), random.Random(0)
    network = Network(load_trainable_model(encoder.spec, settings, torch.float32), encoder, torch.float32)
    asked = [[None, "one"], [None, "one two"], [None, "one\ntwo"], [None, None, "one"], ["one"], ["one two"]]
    for _ in range(8):
        rows = []
        for parts in rng.choices(asked, k=6):
            images = rng.choices(["0.png", "4.png"], k=parts.count(None))
            prompt = encoder.encode_prompt(as_row(chat(parts, "no", images=images), folder))
            rows.append(continued(prompt, [rng.randrange(270, 272) for _ in range(rng.randint(1, 9))], encoder))
        network.path = STOCK
        expected = torch.cat([network(network.collator()([row])) for row in rows])
        network.path = FastPath()
        with network.passes():
            torch.testing.assert_close(network(batch := network.collator()(rows)), expected, rtol=1e-4, atol=1e-5)
        prompts = {(row.text, *(image.digest for image in row.images)): row.prefix_length for row in rows}
        assert (batch.tree.two_way_end >= 0).sum() == sum(prompts.values())


def test_stored_features_in_padded_rows(model_of, folder):
    rows = IMAGE_ROWS[2:] + TEXT_ROWS[:1]
    module, _ = step_equals_stock(model_of("paligemma"), FRAMES["paligemma"], rows, folder, fast__packing=False)
    assert module.network.path.on == ["vision_cache", "sparse_logits"]


def test_no_trained_token_is_in_the_prefix(encoder, folder):
    """Each token there sees the next, whatever --train-on asks for."""
    chatted, plain = as_row(IMAGE_ROWS[-1], folder), Row("", (Turn.of("document", "one two"),))
    for row, trained in ((encoder.encode(chatted), "black<eos>"), (encoder.encode(plain), "one two<eos>")):
        assert encoder.spec.tokenizer.decode(row.labels()[1]) == trained
        assert np.flatnonzero(row.supervised)[0] == row.prefix_length


def test_the_stock_processor_makes_our_prompt_from_the_exported_template(encoder, folder):
    processor = encoder.spec.processor
    template = serving_template(processor.chat_template, encoder.chat, "Be brief.", reasons=False)
    content = [{"type": "text", "text": "What is it?"}, {"type": "image", "path": str(folder / "0.png")}]
    options = {"add_generation_prompt": True, "tokenize": True, "chat_template": template}
    (stock,) = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    row = as_row(IMAGE_ROWS[0], folder)
    ours = encoder.encode_prompt(Row("", (Turn.of("system", "Be brief."), *row.turns)))
    assert list(stock) == ours.input_ids.tolist()
    assert processor.decode(stock) == "<image>" * 9 + "<bos>Be brief.\nWhat is it?\n"
