"""Draws have the model's distribution, and a schema's answers fit it."""

import json

import jsonschema
import pytest
import torch

from tests.support.families import save_tiny_causal
from tests.support.generating import asking, encoder_of
from vlm_finetune import UserError
from vlm_finetune.engine.generation.decode_state import DecodeState, Vocabulary, extend
from vlm_finetune.engine.generation.generator import Generator, Sampling
from vlm_finetune.engine.generation.sampling import draw, rng_for_answer
from vlm_finetune.engine.generation.schema import load_schema

DRAWS = 4000
SCHEMA = {
    "type": "object",
    "properties": {"shade": {"enum": ["red", "grün"]}, "count": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["shade", "count"],
    "additionalProperties": False,
}


def assert_drawn_from(tokens, weights):
    expected = weights / weights.sum()
    shares = torch.as_tensor(tokens).bincount(minlength=len(weights)) / len(tokens)
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / len(tokens)).sqrt()).all()


@pytest.mark.parametrize(
    ("temperature", "top_p", "kept"), [(1, 1, 7), (0.5, 1, 7), (1, 0.6, 2), (1, 0, 1), (1e-50, 1, 1)]
)
def test_draws_follow_the_temperature_and_the_nucleus(temperature, top_p, kept):
    probs = torch.tensor([0.05, 0.4, 0.02, 0.1, 0.03, 0.15, 0.25])
    rngs = [rng_for_answer(-1, number) for number in range(DRAWS)]
    tokens = draw(probs.log().expand(DRAWS, -1), [Sampling(1, temperature, top_p)] * DRAWS, rngs)
    assert_drawn_from(tokens, probs ** (1 / max(temperature, 0.1)) * (probs >= probs.topk(kept).values[-1]))


def test_rounding_moves_no_draw_in_a_large_flat_vocabulary():
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(100, 50_000, generator=rng)
    first, second = (
        draw(each, [Sampling(1, 1.0)] * 100, [rng_for_answer(0, number) for number in range(100)])
        for each in (logits, logits + 1e-5 * torch.randn(logits.shape, generator=rng))
    )
    assert first.tolist() == second.tolist()


def test_image_tokens_are_counted_and_never_drawn(fast, rows):
    vocabulary, prompt = Vocabulary(fast.encoder, False), fast.encoder.encode_prompt(rows[2])
    states = [DecodeState(prompt, Sampling(1, 1.0), vocabulary, number) for number in range(1000)]
    probs = torch.zeros(len(fast.encoder.spec.tokenizer))
    probs[[100, 200, image := fast.encoder.spec.image_token_id]] = torch.tensor([0.1, 0.3, 0.6])
    extend(states, probs.log().expand(1000, -1))
    assert_drawn_from([state.redrawn for state in states], torch.tensor([0.4, 0.6]))
    assert_drawn_from([state.tokens[0] for state in states], probs.index_fill(0, torch.tensor(image), 0))


@pytest.mark.parametrize("values", [(0,), (1, -1.0), (1, float("nan")), (1, 1.0, 1.5)])
def test_senseless_sampling_is_refused(values):
    with pytest.raises(UserError):
        Sampling(*values)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_random_model_fits_the_schema_or_is_cut(fast, plain, rows, temperature):
    answers = Generator(fast).generate(rows, sampling := Sampling(300, temperature, schema=SCHEMA))
    for answer in answers:
        assert answer.finished
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert Generator(plain).generate(rows[:1], sampling)[0].token_ids == answers[0].token_ids
    assert not Generator(fast).generate(rows[:1], Sampling(3, schema=SCHEMA))[0].finished


def test_string_ends_at_its_greatest_length(fast, rows):
    for answer in Generator(fast).generate(rows, Sampling(80, schema={"type": "string", "maxLength": 5})):
        assert answer.finished
        assert len(json.loads(answer.text)) <= 5


def written(encoder, wanted, reasons=False):
    """By a model that would like to write `wanted` and end, and gives each of those tokens a chance of a half."""
    vocabulary, size = Vocabulary(encoder, reasons), len(encoder.spec.tokenizer)
    state, pieces = DecodeState(encoder.encode_prompt(asking("one")), Sampling(99, schema=SCHEMA), vocabulary), []
    for token in [*encoder.spec.tokenizer.encode(wanted, add_special_tokens=False), vocabulary.ends[0]]:
        extend([state], torch.zeros(1, size).index_fill(1, torch.tensor(token), torch.tensor(size - 1).log()))
        pieces.append(state.text_delta())
    return state.generation(), "".join(pieces)


@pytest.mark.parametrize("layout", [{}, {"indent": 4}, {"separators": (",", ":")}])
def test_schema_leaves_an_answer_that_fits_as_the_model_writes_it(fast, layout):
    text = json.dumps({"shade": "grün", "count": 7}, ensure_ascii=False, **layout)
    answer, streamed = written(fast.encoder, " " + text)
    assert (answer.text, streamed, answer.finished) == (text, text, True)
    assert answer.confidence == pytest.approx(0.5 ** (len(answer.token_ids) + 1), rel=1e-3, abs=0)


def test_schema_and_streaming_begin_after_the_reasoning(tmp_path):
    encoder = encoder_of(save_tiny_causal(tmp_path, "qwen3", template="qwen3"))
    answer, streamed = written(encoder, "It is red.\n</think>\n\n" + (text := '{"shade": "red", "count": 1}'), True)
    assert (answer.text, streamed, answer.finished) == (text, text, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_schema_file_is_read_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding)
    assert load_schema(path) == SCHEMA


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        ('{"type": "object",\n}', "not JSON.*line"),
        ("[]", "must be an object"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"$ref": "#/$defs/missing"}', "missing"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ('{"total": "9.00", "date": "today"}', "has no keyword"),
    ],
)
def test_schema_that_cannot_be_followed_is_refused_with_its_cause(tmp_path, content, message):
    if content:
        (tmp_path / "schema.json").write_text(content)
    with pytest.raises(UserError, match=f"schema.json .*{message}"):
        load_schema(tmp_path / "schema.json")
