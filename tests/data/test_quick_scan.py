"""The scan's shortcuts give the index that the layouts and `RowEncoder` give."""

import copy
import json
import random
from dataclasses import replace

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from tests.support.data import draw, write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import make_settings
from tests.support.templates import encoder_of, plain_tokenizer
from vlm_finetune.data.encoding import words
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.plain_rows import PlainCounter
from vlm_finetune.data.index import forms, scan, scanner
from vlm_finetune.data.index.reading import open_reader
from vlm_finetune.data.media import images
from vlm_finetune.data.row import BadRow
from vlm_finetune.models.spec import load_spec

USUAL = ["What", "is", "it?", "red", "no", "the", "don't", "12", "3.50", "Привет", "猫", "é", "e\u0301", "(a)", "🙂"]
ODD = [
    *(" ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "\x1f", "\u3000", "\u0301", '"', "\\", "'s", "\ud83d", "\x00"),
    *("<image>", "<image>\n", "\n<image>", "<image 1>", "<video>\n", "<think>", "</think>", "</s>", "<s>", "<b>"),
    *("<|im_end|>", "<end_of_utterance>", "<global-img>", "<tool_response>", "/no_think", "\ue000answer\ue000"),
    *("[1, 2]", '["a"]', '{"gt_parse": 1}', "a.png", "data:image/png;base64,AA", "false", "A. red", "\ufdd0"),
]
EXTRAS = [
    *({"id": 7}, {"id": "x1"}, {"id": "b.png"}, {"source": "web"}, {"hint": "red"}, {"label": False}, {"weight": 0}),
    *({"prediction": "red"}, {"choices": ["red", "no"]}, {"system": "Be brief."}, {"history": [["no", "red"]]}),
    *({"answers": ["red", "no"]}, {"reasoning": "the"}, {"image_root": "."}, {"input": "is"}, {"text": "no"}),
]


def odd_rows(seed, count, with_images=True):
    rng = random.Random(seed)

    def text():
        pieces = " ".join(rng.choices(USUAL, k=rng.choice([1, 1, 3, 12]))).split(" ")
        pieces = [piece for word in pieces for piece in (" ", word)][1:]
        while rng.random() < 0.13:
            pieces.insert(rng.choice([0, len(pieces), rng.randrange(len(pieces))]), rng.choice(ODD))
        return "".join(pieces)

    def row():
        names = ["a.png", "b.png", "c.jpg"] * 5 + ["gone.png", " a.png", "a"]
        shown = rng.choices(names, k=rng.choice([0, 1, 1, 1, 2]) * with_images)
        turns, kind = [text() for _ in range(rng.choice([2, 2, 2, 2, 3, 4]))], rng.randrange(4)
        if kind < 2:
            return {"image": shown[0] if shown else None, "question": turns[0], "answer": turns[1]}
        if kind == 2:
            turns[0] = rng.choice(["<image>\n{}", "{}\n<image>"]).format(turns[0]) if shown else turns[0]
            said = [{"from": ("human", "gpt")[n % 2], "value": turn} for n, turn in enumerate(turns)]
            return {"image": shown[:1], "conversations": said}
        said = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
        said[0]["content"] = [*({"type": "image", "image": name} for name in shown), {"type": "text", "text": turns[0]}]
        said[1] |= {"weight": 0} if rng.random() < 0.2 else {}
        return {"messages": said}

    return [row() | (rng.choice(EXTRAS) if rng.random() < 0.2 else {}) for _ in range(count)]


def contents(index):
    files = ("rows.jsonl", "bad_rows.jsonl", "summary.json", "facts.npy", "images.npy", "digests.npy")
    return {name: (index.folder / name).read_bytes().split(b"\n") for name in files}


@pytest.fixture
def compare(folder, tmp_path, monkeypatch):
    """Asserts that both ways give one index. Returns the share of its rows that were never encoded in full."""
    draw(folder / "c.jpg", 2)

    def compare(encoder, rows, **values):
        settings = make_settings("unused", path := write_jsonl(folder / "rows.jsonl", rows), **values)
        in_full, fit = set(), scanner.fit
        with monkeypatch.context() as patch:
            patch.setattr(scanner, "fit", lambda row, *rest: in_full.add(row.location) or fit(row, *rest))
            quick = scan.scan(open_reader(str(path), None, settings), encoder, tmp_path / "quick")
        with monkeypatch.context() as patch:
            patch.setattr(scan, "Forms", lambda _: None)
            slow = scan.scan(open_reader(str(path), None, settings), encoder, tmp_path / "slow")
        assert contents(quick) == contents(slow)
        return sum(quick.row(number).location not in in_full for number in range(len(quick))) / max(len(quick), 1)

    return compare


@pytest.mark.parametrize("name", ["gemma", "glm4moe", "gptoss", "llama3_1", "phi3", "qwen2_5", "qwen3", "qwen3_vl"])
def test_published_templates(name, compare):
    assert compare(encoder_of(name), odd_rows(name, 70, with_images=False)) > 0.5


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_vl", "llava_onevision", "mistral3"])
def test_families(family, tmp_path, compare):
    spec = load_spec(make_settings(BUILDERS[family](tmp_path / "model"), "").model)
    assert compare(RowEncoder(spec), odd_rows(family, 120)) > 0.5


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"data__train_on": "all", "data__system": "Look.", "data__prompt_first": True},
        {"data__max_length": 70, "data__truncate": True, "data__skip_bad_rows": True},
        {"data__question_column": "source,question", "data__ignore_keys": "label,hint"},
    ],
)
def test_settings(values, tiny_model, compare):
    encoder = RowEncoder(load_spec(make_settings(tiny_model, "").model), values.get("data__train_on", "answers"))
    assert compare(encoder, odd_rows(str(values), 350), **values) > 0.3


def test_the_real_processor(compare):
    settings = make_settings("HuggingFaceTB/SmolVLM-256M-Instruct", "", model__max_image_tokens=320)
    assert compare(RowEncoder(load_spec(settings.model)), odd_rows(0, 300)) > 0.8


def test_a_template_may_depend_on_any_text(tiny_model, compare):
    spec = load_spec(make_settings(tiny_model, "").model)
    spec.processor.chat_template = (
        "{% for turn in messages %}{% set text = turn.content[-1].text | default('') %}{{ turn.role }}"
        "{{ '!' if 'red' in messages[0].content[-1].text | default('') }}: "
        "{{ '<image>' * (turn.content | length - 1) }}"
        "{{ raise_exception('No cats') if text[0] == '猫' }}{{ text | upper if text | length == 2 else text | trim }}"
        "<end_of_utterance>{% endfor %}"
    )
    assert compare(RowEncoder(spec), odd_rows(1, 300)) > 0.5


def test_a_shortcut_that_differs_is_given_up(tiny_model, compare, monkeypatch):
    count = PlainCounter.count
    monkeypatch.setattr(PlainCounter, "count", lambda *given: (found := count(*given)) and found._replace(labels=1))
    assert compare(RowEncoder(load_spec(make_settings(tiny_model, "").model)), odd_rows(2, 30)) == 0


def test_a_processor_with_its_own_rendering_is_asked(tiny_model, compare):
    spec = load_spec(make_settings(tiny_model, "").model)

    class Own(type(spec.processor)):
        def apply_chat_template(self, *arguments, **options):
            return super().apply_chat_template(*arguments, **options).replace("🙂", "a smiling face")

    spec.processor.__class__ = Own
    rows = [{"question": "Is it?", "answer": answer} for answer in ("no", "red", "🙂")]
    assert compare(RowEncoder(replace(spec)), rows) > 0.5


def test_most_records_are_read_by_their_form(folder):
    settings = make_settings("unused", path := write_jsonl(folder / "rows.jsonl", odd_rows(3, 1000)))
    known = forms.Forms(reader := open_reader(str(path), None, settings))
    assert sum(known.read(record) is not None for record in reader.source.records()) > 400


def split_by(pattern):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return {"pre_tokenizer": pre_tokenizers.Sequence(steps), "normalizer": normalizers.NFC()}


@pytest.mark.parametrize(
    ("cuts", "parts"),
    [
        (True, {}),
        (True, {"added": AddedToken("red", lstrip=True)}),
        *((True, split_by(pattern)) for pattern in sorted(words.PATTERNS)),
        (False, split_by(r"\S+ ?")),
        (False, {"added": AddedToken("red", rstrip=True)}),
        (False, {"added": AddedToken("is it?")}),
        (False, {"normalizer": normalizers.Replace("no no", "yes")}),
        (False, {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}),
        (False, {"pre_tokenizer": pre_tokenizers.Metaspace()}),
        (False, {"post_processor": processors.ByteLevel(trim_offsets=True)}),
    ],
)
def test_words_have_the_tokens_of_the_whole_text(cuts, parts):
    backend, rng = copy.deepcopy(plain_tokenizer().backend_tokenizer), random.Random(0)
    for name, part in parts.items():
        backend.add_tokens([part]) if name == "added" else setattr(backend, name, part)
    known, pieces = words.Words(backend), [*USUAL * 3, *[" "] * 50, *(piece for piece in ODD if piece != "\ud83d")]
    assert known.cuts == cuts
    for _ in range(150):
        text = "a" + "".join(rng.choices(pieces, k=20))
        whole, found = backend.encode(text), known.tokenize(text, True)
        start, end = sorted(rng.sample(range(len(text) + 1), 2))
        assert found.ids == whole.ids
        assert [*found.touching(start, end)] == [n for n, (a, b) in enumerate(whole.offsets) if b > start and a < end]


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_a_shrunk_jpeg_fails_where_the_whole_one_does(options, folder):
    images.Image.effect_noise((64, 48), 60).convert("RGB").save(path := folder / "noise.jpg", **options)
    sound, rng, outcomes = path.read_bytes(), random.Random(0), set()

    def outcome(may_shrink):
        try:
            return bool(images.load_image(images.inspect_image(path), may_shrink))
        except BadRow as problem:
            return json.dumps(str(problem))

    for _ in range(150):
        at = rng.randrange(len(sound))
        path.write_bytes(sound[:at] + rng.choice([b"", rng.randbytes(4) + sound[at:], b"\xff\xc4" + sound[at:]]))
        assert outcome(True) == outcome(False)
        outcomes.add(outcome(True))
    assert True in outcomes
    assert len(outcomes) > 2
