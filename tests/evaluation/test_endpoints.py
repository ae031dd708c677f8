"""A server's URL or a Hub id in the place of a run: our own server, and a mock that fails on purpose."""

import json
import math
import re
import shlex
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import pytest

import vlm_finetune as vf
from tests.support.clients import KEY
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.json_handler import JsonHandler
from tests.support.runs import ROOT, run_here
from vlm_finetune.runs import hub_model

SECRET = "sk-very-secret"


@contextmanager
def mock(reply):
    """`reply` gets a request's question and body, and returns an answer's text, or a status and a body."""
    asked = []

    class Handler(JsonHandler):
        def do_GET(self):
            self.send_json(200, {"object": "list", "data": [{"id": "large", "owned_by": "someone"}]})

        def do_POST(self):
            asked.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            content = body["messages"][-1]["content"]
            found = reply(content if isinstance(content, str) else content[-1]["text"], body)
            if isinstance(found, str):
                tokens = [{"token": piece, "logprob": -0.1, "bytes": None} for piece in re.findall(r"\w+|\W", found)]
                choice = {"message": {"content": found}, "finish_reason": "stop", "logprobs": {"content": tokens}}
                found = 200, {"choices": [choice]}
            self.send_json(*found)

        def end_headers(self):
            self.send_header("Location", "/elsewhere")
            self.send_header("Retry-After-Ms", "1")
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", asked
        finally:
            server.shutdown()


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    listed = [{"image": draw(tmp_path / f"{n}.png", n).name, "question": f"Q{n}", "answer": f"A{n}"} for n in range(5)]
    return write_jsonl(tmp_path / "rows.jsonl", listed)


def test_a_refusal_names_its_row_and_paid_answers_are_kept_until_the_report_is_saved(rows, tmp_path, capsys):
    refused = {"Q3"}

    def reply(question, _):
        return (400, {"error": {"message": f"Bad key {SECRET}"}}) if question in refused else "A" + question[1]

    with mock(reply) as (url, asked):
        assert run_here("evaluate", url, "--dataset", rows, "--batch-size", 1) == 2
        assert "rows.jsonl:4" in (said := capsys.readouterr().err) and SECRET not in said
        assert not list(tmp_path.glob("evaluation*"))
        refused.clear()
        found = vf.evaluate(url, rows, batch_size=1)
        questions = [body["messages"][0]["content"][-1]["text"] for body in asked]
        assert sorted(questions) == ["Q0", "Q1", "Q2", "Q3", "Q3", "Q4"]
        assert found.scores["exact_match"]["tuned"] == 1 and found.scores["exact_match"]["base"] is None
        assert repr(found).startswith("Exact match on 5 rows: 100.0%")
        assert run_here("evaluate", url, "--dataset", rows) == 0
        assert len(asked) == 11  # the server may have another model by now
    assert asked[0]["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((307, {}), "307"),
        ((200, {"choices": []}), "not in the form"),
        ((200, {"choices": [{"message": {"content": None, "refusal": "No."}}]}), "declined"),
        ((200, {"choices": [{"message": {"content": ""}, "finish_reason": "content_filter"}]}), "declined"),
        ((200, {"choices": [{"message": {"content": None}, "finish_reason": "stop"}]}), "without a whole answer"),
        ((200, {"choices": [{"message": {"content": "Half"}, "finish_reason": "abort"}]}), "without a whole answer"),
        ((200, {"choices": [{"message": None}]}), "not in the form"),
        ((200, {"error": {"message": "quota exceeded"}}), "quota exceeded"),
    ],
)
def test_what_is_no_answer_is_never_scored_and_no_redirect_is_followed(rows, reply, cause):
    with mock(lambda *_: reply) as (url, asked), pytest.raises((vf.UserError, vf.RunError), match=cause):
        vf.Predictor(url)("Q0", "0.png")
    assert len(asked) == 1


def test_an_answer_has_no_reasoning_and_no_invented_confidence(rows, monkeypatch):
    parts = [{"type": "text", "text": "<think>Hm.</think> ru"}, {"type": "text", "text": "st"}]
    with mock(lambda question, _: "" if question else (200, {"choices": [{"message": {"content": parts}}]})) as (
        url,
        _,
    ):
        answer = vf.Predictor(url)("")
        assert answer == "rust" and math.isnan(answer.confidence)
        assert vf.Predictor(url, confidence=True)("Say nothing.").confidence == 0
        monkeypatch.setenv("OPENAI_API_KEY", f"\u201c{SECRET}\u201d")
        with pytest.raises(vf.UserError, match="curly quote"):
            vf.Predictor(url)


def test_removing_a_declined_row_pays_for_no_answer_twice(rows):
    with mock(lambda question, _: (400, {}) if question == "Q2" else "A") as (url, asked):
        assert run_here("evaluate", url, "--dataset", rows, "--batch-size", 1) == 2
        write_jsonl(rows, [row for row in reversed(read_jsonl(rows)) if row["question"] != "Q2"])
        assert run_here("evaluate", url, "--dataset", rows) == 0
    assert len(asked) == 5


def test_other_answers_never_replace_a_report_and_a_failing_metric_loses_none(rows, tmp_path):
    with mock(lambda *_: "old" if len(asked) <= 10 else "new") as (url, asked):
        vf.evaluate(url, rows), vf.evaluate(url, rows)
        with pytest.raises(vf.UserError, match="All answers are saved"):
            vf.evaluate(url, rows, metrics={"mine": lambda *_: 1 / 0})
    said = {path.name: json.loads(path.read_text())["answers"][0]["tuned"] for path in tmp_path.glob("eval*.json")}
    assert said == {"evaluation.json": "new", "evaluation-earlier.json": "old"}


def test_a_server_has_room_for_long_references_and_shares_its_limit_with_a_run(rows, trained, tmp_path):
    with mock(lambda *_: "A") as (url, asked):
        vf.evaluate(url, [{"question": "Read it.", "answer": "word " * 1000}])
        found = vf.compare(trained, url, dataset=[{"question": "Say yes.", "answer": "yes"}])
    assert [body["max_completion_tokens"] for body in asked] == [2500, 512]
    assert json.loads(found.path.read_text())["max_new_tokens"] == 512


def test_a_busy_server_is_asked_again_and_fields_get_their_confidence(rows):
    def reply(_, body):
        if "temperature" in body:
            return 400, {"error": {"message": "Unsupported", "param": "temperature"}}
        return (429, {}) if len(asked) < 3 else '{"total":"12"}'

    with mock(reply) as (url, asked):
        answer = vf.Predictor(url, confidence=True, served_model="other")("Q0", "0.png")
    assert answer.field_confidence == {"total": pytest.approx(2.718281828**-0.3)}
    assert asked[-1]["model"] == "other"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["http://me:key@127.0.0.1:1/v1"], "OPENAI_API_KEY"),
        (["http://127.0.0.1:1/v1", "--use-4bit"], "--use-4bit needs a model on this machine"),
        (["http://server.invalid/v1"], "Plain HTTP would show the key"),
        (["http://127.0.0.1:1/v1"], "Pass --dataset"),
        (["http://127.0.0.1:PORT/v1"], "must be like"),
        (["http://[::1/v1"], "must be like"),
        (["127.0.0.1:1/v1"], "Write it as http://127.0.0.1:1/v1"),
        (["http://127.0.0.1:1/v1", "--dataset", "rows.jsonl", "--cache-dir", "rows.jsonl/x"], "Cannot keep replies"),
        (["http://127.0.0.1:1/v1", "--dataset", "rows.jsonl", "--monitor", "json_fields"], "does not apply"),
    ],
)
def test_wrong_arguments_are_refused_before_any_request(rows, capsys, words, cause):
    assert run_here("evaluate", *words) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("choices", [None, "red 1,two three,yes"])
def test_a_run_and_its_own_server_give_the_same_answers(trained, unseen, tmp_path, monkeypatch, choices):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    flags = {"max_new_tokens": 8, "precision": "fp32"}
    with vf.Server(trained, port=0, api_key=KEY, **flags) as server:
        found = vf.compare(f"{server.url}/v1", trained, choices=choices, output=tmp_path / "out.json", **flags)
    assert len(found.answers) == 7 and found.changed == []
    assert found.runs[0]["model"] == "run" and not found.comparison.warnings


def test_a_hub_id_is_scored_alone_or_beside_a_run_and_its_folder_stays_clean(rows, tiny_model, trained, monkeypatch):
    monkeypatch.setattr(hub_model, "snapshot_download", lambda name, **_: {"acme/tiny": tiny_model}[name])
    before = sorted(tiny_model.iterdir())
    alone = vf.evaluate("acme/tiny", rows, max_image_tokens=4)
    compared = vf.compare("acme/tiny", trained, dataset=rows, max_image_tokens=4)
    assert compared.runs[0]["run"] == "acme/tiny"
    assert compared.runs[0]["scores"]["loss"]["value"] == pytest.approx(alone.scores["loss"]["tuned"], rel=1e-2)
    assert sorted(tiny_model.iterdir()) == before and alone.path.parent.resolve() == rows.parent


def test_the_page_on_teaching_a_small_model_runs(rows, tiny_model, tmp_path, monkeypatch):
    page = (ROOT / "docs/teaching.md").read_text(encoding="utf-8").replace("\\\n", " ")
    (default_model := tmp_path / vf.Settings().model.name).parent.mkdir()
    default_model.symlink_to(tiny_model)
    for seed in range(4):
        draw(tmp_path / f"photos/{seed}.png", 20 + seed)
    write_jsonl(
        tmp_path / "test.jsonl", [{"image": "0.png", "answer": "rust"}, {"image": "1.png", "answer": "healthy"}]
    )
    with mock(lambda *_: "rust") as (url, asked):
        for command in re.findall(r"^python -m vlm_finetune (.*)$", page, re.MULTILINE):
            assert run_here(*shlex.split(command.replace("https://api.openai.com/v1", url))) == 0, command
    assert len(asked) == 4 + 2
    assert json.loads((tmp_path / "runs/small/sources.json").read_text())["model_labelled"]
    assert "model-labelled" in (tmp_path / "runs/small/adapter/README.md").read_text()
    assert [run["run"] for run in json.loads((tmp_path / "comparison.json").read_text())["runs"]] == [url, "runs/small"]


def test_predict_goes_on_where_a_server_failed(rows, tmp_path):
    with mock(lambda question, _: (500, {}) if question == "Q4" and len(asked) <= 10 else "A") as (url, asked):
        flags = "--dataset", rows, "--output", tmp_path / "out.jsonl", "--batch-size", 1
        assert run_here("predict", url, *flags) == 1
        assert run_here("predict", url, *flags) == 0
    assert len(asked) == 4 + 6 + 1 and [line["prediction"] for line in read_jsonl(tmp_path / "out.jsonl")] == ["A"] * 5
