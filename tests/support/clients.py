"""OpenAI's own client, for a server that a test has started."""

import base64
import json
import time
from functools import partial
from http.client import HTTPConnection
from urllib.request import urlopen

import openai
import pytest

KEY = "secret"


def image(path=None, url=None):
    url = url or "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def video(path=None, url=None):
    url = url or "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
    return {"type": "video_url", "video_url": {"url": url}}


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def client(server, key=KEY):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=120)


def asker(server, key=KEY):
    return partial(client(server, key).chat.completions.create, model="run", messages=user("Say no."))


def text(reply):
    """Of a whole reply, or of a stream."""
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def health(server):
    with urlopen(f"{server.url}/health") as reply:
        return json.load(reply)


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def connect(server):
    return HTTPConnection(server.url.removeprefix("http://"), timeout=120)


def post(server, body, **headers):
    (connection := connect(server)).request(
        "POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {KEY}"} | headers
    )
    return connection
