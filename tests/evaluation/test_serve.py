"""`serve`: a real server on loopback, and OpenAI's own client."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import Literal

import openai
import pydantic
import pytest
import torch

import vlm_finetune as vf
from tests.support.answers import stock_answers
from tests.support.clients import KEY, asker, client, health, image, post, text, until, user, video
from tests.support.clips import write_clip
from tests.support.data import draw, read_jsonl
from tests.support.families import save_tiny_internvl
from tests.support.runs import COMMAND, environment, run_here, train_flags, without_heartbeat
from vlm_finetune.commands.serve import completions, models
from vlm_finetune.commands.serve import server as serving
from vlm_finetune.commands.serve.models import RecentFeatures
from vlm_finetune.engine.generation.generator import Event, Generator
from vlm_finetune.runs import answerer

PROMPT = "What is it?"
FLAGS = {"max_new_tokens": 6, "prompt": PROMPT}


@contextmanager
def stalled(monkeypatch):
    """The model makes no progress, and requests still come and go. Yields the generators that were asked."""
    asked = set()
    with monkeypatch.context() as patch:
        patch.setattr(Generator, "advance", lambda generator: asked.add(generator) or time.sleep(0.01) or [])
        yield asked


def calls_of(name, monkeypatch):
    """A list that gets the arguments and the result of each call of this method of `Generator`."""
    calls, method = [], getattr(Generator, name)

    def noted(generator, *given):
        calls.append(SimpleNamespace(given=given, result=(result := method(generator, *given))))
        return result

    monkeypatch.setattr(Generator, name, noted)
    return calls


@pytest.fixture(scope="module")
def server(trained):
    with vf.Server(trained, port=0, api_key=KEY, max_body_mb=1, max_queue=16, confidence=True, **FLAGS) as started:
        yield started


@pytest.fixture(scope="module")
def ask(server):
    return asker(server)


@pytest.fixture(scope="module")
def predictor(trained):
    return vf.Predictor(trained, confidence=True, **FLAGS)


def test_32_at_once_share_batches_and_are_answered_as_predict_answers(server, ask, predictor, dataset, monkeypatch):
    rows = [row for row in read_jsonl(dataset) if "question" in row]
    asked = [(row["question"], row.get("image") and dataset.parent / row["image"]) for row in rows]
    expected = [predictor(*each) for each in asked]
    assert len(set(expected)) > 3

    def one(number):
        question, path = asked[number % len(asked)]
        return text(ask(messages=user(*[image(path)] if path else [], question), stream=bool(number % 2)))

    submitted, steps = calls_of("submit", monkeypatch), calls_of("advance", monkeypatch)
    with ThreadPoolExecutor(32) as threads, stalled(monkeypatch):
        replies = threads.map(one, range(32))
        until(lambda: len(submitted) == 32)
        with pytest.raises(openai.RateLimitError, match="--max-queue") as busy:
            ask()
        assert busy.value.response.headers["retry-after"] == "1"
    assert list(replies) == [expected[number % len(asked)] for number in range(32)]
    assert max(len({event.ticket for event in step.result}) for step in steps) > 8
    assert health(server)["requests"] == 0


def test_usage_finish_reason_and_confidence_whole_or_streamed(ask, predictor):
    expected = predictor("Say hi.")
    whole = ask(messages=[{"role": "user", "content": "Say hi."}])
    assert (text(whole), whole.choices[0].finish_reason, whole.model) == (expected, "stop", "run")
    assert whole.choices[0].confidence == pytest.approx(expected.confidence, rel=1e-4)
    *chunks, last = ask(messages=user("Say hi."), stream=True, stream_options={"include_usage": True})
    assert (last.usage, last.choices) == (whole.usage, [])
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    cut = ask(messages=user("Say hi."), max_completion_tokens=1)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 1)
    assert [*ask(messages=user("Say hi."), max_tokens=1, stream=True)][-1].choices[0].finish_reason == "length"
    assert cut.usage.total_tokens - 1 == whole.usage.prompt_tokens > ask(messages=user("S")).usage.prompt_tokens


def test_an_image_alone_gets_the_runs_prompt_and_is_encoded_once(server, ask, predictor, tmp_path):
    path, before = draw(tmp_path / "new.png", 77), health(server)["images_encoded"]
    alone, asked = ask(messages=user(image(path))), ask(messages=user(image(path), PROMPT))
    assert (text(alone), alone.usage) == (predictor(image=path), asked.usage)
    assert text(ask(messages=user(image(path), "How many?"))) == predictor("How many?", path)
    ask(messages=user(image(path)), model="base")
    assert health(server)["images_encoded"] == before + 1


def test_text_before_the_image_gets_the_prompt_of_training(ask, predictor, dataset):
    messages = user("How many?", image(path := dataset.parent / "0.png"))
    expected, (as_sent,) = predictor("How many?", path), predictor.predict([{"messages": messages}])
    assert ask(messages=messages).choices[0].confidence == pytest.approx(expected.confidence, rel=1e-4, abs=0)
    assert as_sent.confidence != pytest.approx(expected.confidence, rel=1e-4, abs=0)


def test_a_clip(ask, predictor, tmp_path):
    write_clip(path := tmp_path / "clip.mp4", frames=2)
    (expected,) = predictor.predict([{"video": str(path)}])
    (reply,) = ask(messages=user(video(path))).choices
    assert (reply.message.content, reply.confidence) == (expected, pytest.approx(expected.confidence, rel=1e-4, abs=0))


def test_a_conversation_goes_on_from_the_clients_own_message(ask, predictor):
    turns = [{"role": "developer", "content": "one"}, *user("two")]
    turns += [ask(messages=turns).choices[0].message.model_dump(), *user("three")]
    assert text(ask(messages=turns, user="me", n=1, stop=None)) == predictor.predict([{"messages": turns}])[0]


def train_briefly(model, dataset, run, *more):
    flags = [*more, "--max-steps", 2, "--lr", 0.02, "--system", "one", "--split", "train[:2]", "--fetch-urls"]
    assert run_here(*train_flags(model, dataset, run, *flags)) == 0
    return run


@pytest.fixture(scope="module")
def fully_tuned(tiny_model, dataset, tmp_path_factory):
    return train_briefly(tiny_model, dataset, tmp_path_factory.mktemp("full") / "run", "--full")


@pytest.mark.parametrize("more", [None, "--train-vision", "--train-vision-layers=1", "--full"])
def test_base_and_tuned_at_once(server, trained, fully_tuned, tiny_model, dataset, tmp_path, more):
    run, row = fully_tuned if more == "--full" else trained, read_jsonl(dataset)[0]
    if more not in (None, "--full"):
        run = train_briefly(tiny_model, dataset, tmp_path / "run", more)
    path = dataset.parent / row["image"]
    tuned = vf.Predictor(run, confidence=True, **FLAGS)(row["question"], path)
    with vf.Server(run, port=0, confidence=True, **FLAGS) if more else nullcontext(server) as own:
        assert [model.id for model in client(own).models.list()] == ["run", "base"]
        ask = partial(asker(own), messages=user(image(path), row["question"]))
        with pytest.raises(openai.BadRequestError, match="--fetch-urls"):  # even where training had it
            ask(messages=user(image(url=own.url)))
        with ThreadPoolExecutor(4) as threads:
            replies = [each.choices[0] for each in threads.map(lambda name: ask(model=name), ["base", "run"] * 2)]
    assert [reply.confidence for reply in replies[1::2]] == pytest.approx([tuned.confidence] * 2, rel=1e-4)
    if more:
        base = vf.Predictor(tiny_model, precision="fp32", confidence=True, system="one", **FLAGS)(row["question"], path)
        assert [reply.confidence for reply in replies[::2]] == pytest.approx([base.confidence] * 2, rel=1e-4, abs=0)
    else:
        (base,) = stock_answers(tiny_model, run / "adapter", [row], dataset.parent, 6, tuned=False)
    assert [reply.message.content for reply in replies] == [base, tuned] * 2
    assert base != tuned


def test_two_full_models_take_turns_in_memory(fully_tuned, tmp_path, monkeypatch):
    def noting(open_network):
        def opened(run):
            held_at_loading.append(sum(weight.numel() for network in networks for weight in network.parameters()))
            networks.append(open_network(run))
            return networks[-1]

        return opened

    networks, held_at_loading = [], []
    for module, name in ((answerer, "open_network"), (models, "open_network"), (models, "open_base_network")):
        monkeypatch.setattr(module, name, noting(getattr(module, name)))
    run = shutil.copytree(fully_tuned, tmp_path / "run")
    with vf.Server(run, port=0, confidence=True, **FLAGS) as server:
        ask = asker(server)
        tuned, base, tuned_again = (ask(model=name).choices[0].confidence for name in ("run", "base", "run"))
        assert held_at_loading == [0, 0, 0]
        assert tuned_again == tuned != base

        next(run.glob("*/model.safetensors")).touch()
        with pytest.raises(openai.InternalServerError, match="base model could not be loaded"):
            ask(model="base")
        assert ask(model="run").choices[0].confidence == tuned


def test_response_format(server, ask):
    class Colour(pydantic.BaseModel):
        name: Literal["red", "blue"]

    reply = client(server).chat.completions.parse(
        model="run", messages=user("Hi"), response_format=Colour, max_tokens=300
    )
    assert reply.choices[0].message.parsed.name in ("red", "blue")
    assert text(ask(response_format={"type": "json_object"})).startswith("{")


def test_a_seed_repeats_a_draw(ask):
    draws = [text(ask(temperature=2, seed=seed)) for seed in (1, 1, 2, 3)]
    assert draws[0] == draws[1]
    assert len(set(draws)) > 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n": 2}, "does not support n"),
        ({"stop": [""]}, "stop.0"),
        ({"logprobs": True}, "does not support logprobs"),
        ({"presence_penalty": 1}, "does not support presence_penalty"),
        ({"extra_body": {"top_k": 1}}, "does not support top_k"),
        ({"tool_choice": "required"}, "exactly one of the tools"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "no place for tools"),
        ({"messages": [{"role": "user"}]}, "no content"),
        ({"max_tokens": 0}, "max_tokens: Input should be greater"),
        ({"messages": []}, "at least 1 item"),
        ({"messages": [*user("Hi"), {"role": "assistant", "content": "H"}]}, "cannot be continued"),
        ({"messages": user({"type": "input_audio", "input_audio": {}})}, "input_audio"),
        ({"messages": user("#" * 600), "stream": True}, "the model reads 512 at most"),
        ({"messages": user(image(url="data:image/png;base64,AAAA"))}, "not an image, a PDF or a video"),
        ({"messages": user(*[image(url="data:,")] * 65)}, "the limit is 64"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "cannot guide"),
    ],
)
def test_what_is_not_honoured_is_refused(ask, given, message):
    with pytest.raises(openai.BadRequestError, match=message) as refused:
        ask(**given)
    assert refused.value.type == "invalid_request_error"


def test_a_damaged_image_is_refused_without_a_path(ask, tmp_path):
    (path := draw(tmp_path / "a.png", 0)).write_bytes(path.read_bytes()[:-60])
    with pytest.raises(openai.BadRequestError, match="the image that was sent cannot be read"):
        ask(messages=user(image(path)))


def test_no_file_is_opened_and_no_url_fetched_unless_told(server, ask, predictor, trained, tmp_path):
    path, seen = draw(tmp_path / "a.png", 0), []
    for part in (image(url=str(path)), image(url=path.as_uri()), video(url=str(tmp_path))):
        with pytest.raises(openai.BadRequestError, match="opens no files"):
            ask(messages=user(part))
    ask(messages=user(image(path), "Hi"))
    encoded, tag = health(server)["images_encoded"], f"<img>{draw(tmp_path / 'b.png', 77)}</img> Hi"
    ask(messages=user(tag))  # a tag is only text
    ask(messages=user(image(path), tag))
    assert health(server)["images_encoded"] == encoded

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            seen.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as files:
        threading.Thread(target=files.serve_forever, args=[0.01], daemon=True).start()
        messages = user(image(url=f"http://127.0.0.1:{files.server_port}/a.png"))
        with pytest.raises(openai.BadRequestError, match="--fetch-urls"):
            ask(messages=messages)
        for address in (messages[0]["content"][0]["image_url"]["url"], (tmp_path / "schema.json").as_uri()):
            (tmp_path / "schema.json").write_text('{"type": "object"}')
            with pytest.raises(openai.BadRequestError, match="cannot guide"):
                ask(response_format={"type": "json_schema", "json_schema": {"schema": {"$ref": address}}})
        assert seen == []
        with vf.Server(trained, port=0, fetch_urls=True, plain=True, **FLAGS) as fetching:
            assert text(asker(fetching)(messages=messages)) == predictor(image=path)
        assert seen == ["/a.png"]
        files.shutdown()


def test_key_routes_and_other_sites(server):
    for call in (asker(server, "wrong"), client(server, "wrong").models.list):
        with pytest.raises(openai.AuthenticationError) as refused:
            call()
        assert refused.value.code == "invalid_api_key"
    with pytest.raises(openai.NotFoundError, match="Use POST /v1/chat/completions"):
        client(server).embeddings.create(model="run", input="Hi")
    assert client(server).models.retrieve("base").id == "base"
    assert post(server, "{}", **{"Sec-Fetch-Site": "cross-site"}).getresponse().status == 403
    for body in (b"{", b"[]", b"\xff", b'{"messages": [{"role": "user", "content": "\\ud83d"}]}'):
        assert (reply := post(server, body).getresponse()).status == 400
        assert json.load(reply)["error"].keys() == {"message", "type", "param", "code"}


def test_a_large_body_is_refused_unread_and_a_stalled_one_times_out(server, ask, monkeypatch):
    with pytest.raises(openai.APIStatusError, match="limit of 1 MB") as refused:
        ask(messages=user("a" * 10**7))
    assert refused.value.status_code == 413
    assert post(server, None, **{"Content-Length": "2000000"}).getresponse().status == 413
    assert post(server, iter([b" " * 600_000] * 2)).getresponse().status == 413  # chunked, so of no stated length
    monkeypatch.setattr(completions, "BODY_SECONDS", 0.01)
    assert post(server, None, **{"Content-Length": "10"}).getresponse().status == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_frees_its_place(server, monkeypatch, caplog, stream):
    def endless(generator):
        asked.add(generator)
        return time.sleep(0.01) or [Event(ticket, "a") for ticket in range(1000)]

    asked, submitted, cancelled = set(), calls_of("submit", monkeypatch), calls_of("cancel", monkeypatch)
    monkeypatch.setattr(Generator, "advance", endless)
    connection = post(server, json.dumps({"messages": user("Hi"), "stream": stream}))
    until(lambda: asked)
    if stream:
        with connection.getresponse() as reply:
            assert reply.readline().startswith(b"data: ")
    assert health(server)["requests"] == 1
    connection.close()
    until(lambda: health(server)["requests"] == 0)
    assert [call.given for call in cancelled] == [(submitted[0].result,)]
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_failed_batch_leaves_the_server_working(ask, monkeypatch):
    def fail(_):
        raise vf.RunError("Out of memory")

    expected = text(ask())
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="Out of memory"):
        patch.setattr(Generator, "advance", fail)
        ask(stream=True)
    assert text(ask()) == expected


def test_answers_that_outlast_a_stop_get_a_503(trained, monkeypatch):
    monkeypatch.setattr(serving, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(serving, "_LAST_SECONDS", 120)  # in which the 503 goes out, however busy the machine is
    with ThreadPoolExecutor(1) as threads, stalled(monkeypatch) as generators:
        with vf.Server(trained, port=0, plain=True) as server:
            with pytest.raises(openai.BadRequestError, match="the run has no --prompt"):
                asker(server)(messages=user(""))
            reply = threads.submit(asker(server))
            until(lambda: generators)
        assert reply.exception().status_code == 503
    with pytest.raises(OSError, match="refused"):
        health(server)


def test_sigterm_lets_an_answer_finish(trained, predictor):
    words = [*COMMAND, "serve", trained, "--port", "0", "--max-new-tokens", "6"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=environment(VLM_FINETUNE_API_KEY=KEY), **pipes) as process:
        try:
            server = SimpleNamespace(url=re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0])
            with pytest.raises(openai.AuthenticationError):
                asker(server, "wrong")()
            body = json.dumps({"messages": user("Say no.")}).encode()
            connection = post(server, body[:9], **{"Content-Length": str(len(body))})
            until(lambda: health(server)["requests"])
            process.send_signal(signal.SIGTERM)
            with pytest.raises(OSError):
                until(lambda: not health(server))
            connection.send(body[9:])
            assert json.load(connection.getresponse())["choices"][0]["message"]["content"] == predictor("Say no.")
            assert (without_heartbeat(process.communicate(timeout=60)[1]), process.returncode) == ("", 0)
        finally:
            process.kill()


def test_wrong_flags(trained, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run_here("serve", trained, "--port", taken.getsockname()[1]) == 2
    assert "Choose another --host or --port" in capsys.readouterr().err
    assert run_here("serve", trained, "--port", 0, "--api-key", "") == 2
    assert "is empty" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert run_here("serve", trained, "--port", 0) == 2
    assert "pip install '.[serve]'" in capsys.readouterr().err


def test_the_features_that_were_used_longest_ago_make_room():
    store = RecentFeatures(cap_bytes=8)
    for digest in "abac":
        store.put(digest, {"values": torch.zeros(1)})
    assert [digest for digest in "abc" if store.get(digest)] == ["a", "c"]
    awaited = store.get("a")  # by a request that waits for its place
    for digest in "de":
        store.put(digest, {"values": torch.zeros(1)})
    assert (store.get("a"), store.get("c")) == (awaited, None)


def test_a_server_starts_with_a_template_that_has_no_place_for_a_clip(tmp_path):
    template = save_tiny_internvl(tmp_path / "model") / "chat_template.jinja"
    template.write_text(template.read_text().replace("'video'", "'unused'"))
    with vf.Server(template.parent, port=0, api_key=KEY, max_new_tokens=1) as server:
        assert asker(server)(model="model").usage.completion_tokens == 1


def test_the_page_shows_both_answers_to_a_dropped_image(server, ask, dataset, tab):
    from playwright.sync_api import expect

    tab.goto(server.url)
    tab.get_by_label("API key").fill(KEY)
    tab.keyboard.press("Tab")
    expect(tab.get_by_label("Question")).to_have_value(PROMPT, timeout=60_000)
    script = (
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], '<b>.png')); return d }"
    )
    dropped = tab.evaluate_handle(script, list((path := dataset.parent / "0.png").read_bytes()))
    tab.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    for side, model in (("#tuned", "run"), ("#base", "base")):
        expect(tab.locator(f"{side} small")).to_contain_text("Confidence", timeout=60_000)
        assert tab.text_content(f"{side} output") == text(ask(model=model, messages=user(image(path))))
    assert tab.text_content("#name") == "<b>.png"
    assert tab.locator("#base").bounding_box()["y"] == tab.locator("#tuned").bounding_box()["y"]


def test_the_page_never_shows_a_stale_answer_and_explains_failures(server, dataset, tab):
    from playwright.sync_api import expect

    tab.set_viewport_size({"width": 1366, "height": 650})
    tab.goto(server.url)
    tab.get_by_label("API key").fill(KEY)
    tab.keyboard.press("Tab")
    question, note = tab.get_by_label("Question"), tab.locator("#tuned small")
    expect(question).to_have_value(PROMPT, timeout=60_000)
    question.press("Enter")
    expect(tab.get_by_role("alert")).to_contain_text("No image is chosen")
    tab.set_input_files("#file", dataset.parent / "0.png")
    expect(tab.get_by_role("alert")).to_be_hidden()
    expect(note).to_contain_text("Confidence", timeout=60_000)
    expect(note).to_be_in_viewport(ratio=1)
    assert tab.input_value("#file") == ""  # so the same file can be chosen again

    question.fill("")
    tab.set_input_files("#file", {"name": "notes.png", "mimeType": "image/png", "buffer": b"Some notes"})
    expect(tab.locator("output")).to_have_text(["", ""])
    question.press("Enter")
    expect(note).to_contain_text("not an image, a PDF or a video", timeout=60_000)
    tab.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    question.press("Enter")
    expect(note).to_have_text("The request failed with HTTP status 502.")
    tab.route("**/completions", lambda route: route.abort())
    question.press("Enter")
    expect(note).to_contain_text("The server does not answer")


def test_the_page_marks_cut_answers_and_loads_no_second_model_unasked(fully_tuned, tab, monkeypatch):
    from playwright.sync_api import expect

    def out_of_memory(*given):
        loads.append(given)
        raise torch.OutOfMemoryError

    loads = []
    monkeypatch.setattr(models, "open_base_network", out_of_memory)
    with vf.Server(fully_tuned, port=0, plain=True, max_new_tokens=1, prompt=PROMPT) as server:
        tab.goto(server.url)
        expect(tab.get_by_label("Question")).to_have_value(PROMPT, timeout=60_000)
        tab.get_by_role("button", name="Ask").click()
        expect(tab.locator("#tuned small")).to_contain_text("Cut at the token limit", timeout=60_000)
        assert loads == []
        tab.get_by_role("button", name="Load the base model").click()
        expect(tab.locator("#base small")).to_contain_text("could not be loaded", timeout=60_000)
        with pytest.raises(openai.InternalServerError, match="could not be loaded"):
            asker(server)(model="base")
        assert len(loads) == 1

        def broken(generator):
            steps.append(generator)
            if len(steps) > 1:
                raise vf.RunError("Out of memory")
            return [Event(ticket, "half") for ticket in range(10)]

        steps = []
        until(lambda: health(server)["requests"] == 0)
        monkeypatch.setattr(Generator, "advance", broken)
        tab.get_by_role("button", name="Ask").click()
        expect(tab.locator("#tuned small")).to_have_text("Cut before its end. Out of memory.", timeout=60_000)
