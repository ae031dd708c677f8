"""What a run has learnt by heart, `predict` and the export both repeat, whatever the template adds to a prompt."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import vlm_finetune as vf
from tests.support.data import read_jsonl, write_jsonl
from tests.support.families import save_tiny_causal
from tests.support.runs import run_here, train_flags
from vlm_finetune.engine.generation.generator import Generator

SYSTEM = 'Say "{{ one }}".'
PAIRS = {"one": "red", "Say hi.": "green blue"}


def memorised(folder, system=None, **answer):
    model = save_tiny_causal(folder / "model", "llama", template="qwen3_5_think")
    first = [{"role": "system", "content": system}] * bool(system)
    rows = [
        {"messages": [*first, {"role": "user", "content": asked}, {"role": "assistant", "content": said, **answer}]}
        for asked, said in PAIRS.items()
    ]
    flags = ["--full", "--max-steps", 40, "--lr", 0.01, "--disable-ckpt"]
    assert run_here(*train_flags(model, write_jsonl(folder / "rows.jsonl", rows), folder / "run", *flags)) == 0
    assert run_here("export", folder / "run", "--output", folder / "merged") == 0
    return folder / "run"


def served(folder, question, **options):
    """The prompt and the answer of stock transformers."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", **options)
    tokens, length = model.generate(**inputs, max_new_tokens=30)[0], inputs["input_ids"].shape[1]
    return tokenizer.decode(tokens[:length]), tokenizer.decode(tokens[length:-1])


@pytest.fixture
def prompts(monkeypatch):
    seen, generate = [], Generator.generate

    def noted(generator, rows, limit):
        seen.extend([turn.text for turn in row.prompt] for row in rows)
        return generate(generator, rows, limit)

    monkeypatch.setattr(Generator, "generate", noted)
    return seen


def test_common_system_turn_and_closed_think_block(tmp_path, prompts):
    run = memorised(tmp_path, SYSTEM)
    prompts.clear()  # the export's check has asked the run too
    for question, answer in PAIRS.items():
        prompt, text = served(tmp_path / "merged", question)
        assert (prompt.count(SYSTEM), prompt.endswith("<think>\n\n</think>\n\n"), text) == (1, True, answer)
        assert vf.Predictor(run)(question) == answer
    assert served(tmp_path / "merged", "one", enable_thinking=True)[0].endswith("<think>\n")

    rows = write_jsonl(tmp_path / "new.jsonl", [{"question": "one"}, {"system": "Own.", "question": "one"}])
    for number, flags in enumerate([[], ["--system", "Other."], ["--system", ""]]):
        output = tmp_path / f"{number}.jsonl"
        assert run_here("predict", run, "--dataset", rows, "--output", output, "--max-new-tokens", 4, *flags) == 0
    assert read_jsonl(tmp_path / "0.jsonl")[0]["prediction"] == "red"
    assert prompts[2::2] == [[SYSTEM, "one"], ["Other.", "one"], ["one"]]
    assert prompts[3::2] == [["Own.", "one"]] * 3


def test_run_that_learnt_to_reason_is_asked_to(tmp_path):
    run = memorised(tmp_path, reasoning_content="two three")
    prompt, text = served(tmp_path / "merged", "one")
    assert (prompt.endswith("assistant\n<think>\n"), text) == (True, "two three\n</think>\n\nred")
    assert vf.Predictor(run)("one") == "red"
    report = vf.evaluate(run, dataset=[{"question": "Say hi.", "answer": "green blue"}], max_new_tokens=30)
    assert report.scores["exact_match"]["tuned"] == 1
