"""An answer does not depend on its batch or its path, and nothing is computed twice."""

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from tests.support.families import save_tiny_causal
from tests.support.generating import answering, passes_of
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.engine.generation.generator import Generator, Sampling
from vlm_finetune.engine.tree import decoding
from vlm_finetune.engine.tree.prefix_tree import build_tree

HOT = Sampling(6, temperature=1.5)


def tokens(groups):
    return [[(answer.token_ids, answer.end_token, answer.redrawn) for answer in group] for group in groups]


def test_draw_depends_on_its_seed_and_number_alone(fast, plain, rows):
    together = Generator(fast).sample(rows, HOT, 9, range(5))  # more than a block holds
    assert len({tuple(answer.token_ids) for group in together for answer in group}) == 45
    assert sum(answer.redrawn for group in together for answer in group)
    assert (
        not {t for group in together for each in group for t in each.token_ids} & fast.encoder.image_tokens.marker_ids
    )

    backwards = Generator(fast, batch_size=2).sample(rows[:2:-1], HOT, 3, [4, 3])
    stock = Generator(plain).sample(rows[3:], HOT, 3, [3, 4])
    assert tokens(backwards[::-1]) == tokens(stock) == [group[:3] for group in tokens(together[3:])]
    assert stock[0][0].confidence == pytest.approx(together[3][0].confidence, rel=1e-3, abs=0)
    assert tokens(Generator(fast).sample(rows[3:4], HOT, 3, [5])) != tokens(stock[:1])


def test_each_prefix_and_each_image_is_computed_once(fast, rows):
    fast.images.store, store, encoded = None, fast.images.store, fast.images.encoded
    fast.images.begin_step(())
    with passes_of(fast) as sizes:
        groups = Generator(fast).sample(rows, HOT, 4, range(5))
    fast.images.store = store
    prefixes = set()
    for prompt in map(fast.encoder.encode_prompt, rows):
        ids = prompt.input_ids.tolist()
        marks = [prompt.images[0].digest if each == fast.encoder.spec.image_token_id else each for each in ids]
        prefixes |= {tuple(marks[: end + 1]) for end in range(len(marks))}
    assert (sizes[0], fast.images.encoded - encoded) == (len(prefixes), 2)
    assert sum(sizes[1:]) == sum(len(each.token_ids) + each.finished - 1 for group in groups for each in group)


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_scored_rows_and_confidence_have_the_stock_probabilities(path, plain, rows, request):
    scored = list(map(plain.encoder.encode, rows))
    answers, found = Generator(request.getfixturevalue(path), batch_size=3).generate_and_score(rows[:4], 3, scored)
    for row, own in zip(scored, found, strict=True):
        torch.testing.assert_close(own[:, 0], plain(plain.collator()([row])), atol=1e-4, rtol=0)
    prompt, written = plain.encoder.encode_prompt(rows[2]).input_ids.tolist(), answers[2].token_ids
    logits = plain.base(input_ids=torch.tensor([prompt + written])).logits[0, len(prompt) - 1 : -1]
    assert answers[2].confidence == pytest.approx(logits.softmax(-1)[range(3), written].prod().item(), rel=1e-4)
    assert answers[2].prompt_tokens == len(prompt)


@pytest.mark.parametrize("seed", range(4))
def test_cache_shows_each_answer_its_own_tokens_as_others_come_and_go(seed, monkeypatch):
    """A token's value is a one-hot of its number, and attention is uniform, so the output names what was seen."""
    monkeypatch.setattr(decoding, "_SPARE_SLOTS", 1)
    rng, cache, live, window = np.random.default_rng(seed), decoding.DecodingCache(), {}, [None, 4][seed % 2]
    attend = torch.nn.functional.scaled_dot_product_attention

    def states(numbers):
        values = torch.eye(8)[torch.as_tensor(numbers)][:, None]
        return torch.zeros_like(values), values

    for _ in range(40):
        if not live or rng.random() < 0.3:
            prompts = [np.append([0] * rng.integers(6), rng.integers(8, size=2)).astype(int) for _ in range(4)]
            tree = build_tree(prompts)
            prefixes = decoding.Prefixes(tree.paths, tree.depth[None], [states(tree.flatten(prompts))])
            live |= zip(cache.admit(prefixes, range(4)), map(list, prompts), strict=True)
        new, step = rng.integers(8, size=len(live)), cache.step(list(live))
        key, value = (each.transpose(0, 1)[None] for each in states(new))
        output = step.attend(attend, key.repeat(1, 2, 1, 1), key, value, window)
        for (cursor, own), token, seen in zip(list(live.items()), new, output[0, :, 1], strict=True):
            own.append(token)
            torch.testing.assert_close(seen, torch.eye(8)[own[-(window or 0) :]].mean(0))
            assert cursor.position == len(own) - 1
            if rng.random() < 0.2:
                cache.release(cursor)
                del live[cursor]


def test_wrong_step_is_caught_at_start_up(tiny_model, plain, rows, monkeypatch):
    step = decoding.DecodingCache.step

    def skipping(cache, cursors):
        for cursor in cursors:
            cursor.position = cursor.position + 1
        return step(cache, cursors)

    monkeypatch.setattr(decoding.DecodingCache, "step", skipping)
    network = answering(tiny_model)
    assert "logits differ" in network.path.dropped["shared_decoding"]
    assert tokens([Generator(network).generate(rows, 4)]) == tokens([Generator(plain).generate(rows, 4)])


def test_positions_that_depend_on_the_batch_are_left_to_stock_generate(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = save_tiny_causal(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=128)
    assert "LongRoPE" in answering(model).path.dropped["shared_decoding"]


def test_adapter_that_is_switched_off_leaves_no_trace(fast, plain, rows):
    generator = Generator(fast)
    tuned = tokens([generator.generate(rows, 6)])
    with fast.model.disable_adapter(), plain.model.disable_adapter():
        assert tuned != tokens([generator.generate(rows, 6)]) == tokens([Generator(plain).generate(rows, 6)])


def test_rules_of_the_generation_config_are_kept(tmp_path, plain, rows):
    (first,) = Generator(plain).generate(rows[:1], 1)[0].token_ids
    GenerationConfig(suppress_tokens=[first]).save_pretrained(save_tiny_idefics(tmp_path))
    network = answering(tmp_path)
    assert "suppress_tokens" in network.path.dropped["shared_decoding"]
    assert Generator(network).generate(rows[:1], 1)[0].token_ids != [first]
