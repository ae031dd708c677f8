import math
import os
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from tests.support.browser import chromium, watched_tab
from tests.support.data import mixed_dataset
from tests.support.pretend_gpu import take_gpu_shortcuts
from tests.support.runs import own_cache
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.utils import terminal


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Indexes and features go to a folder of the tests' own. Downloaded models stay where they are."""
    with own_cache(tmp_path_factory):
        os.environ["HF_HOME"] = constants.HF_HOME
        os.environ["TORCH_EXTENSIONS_DIR"] = str(tmp_path_factory.mktemp("extensions"))  # built once for all files
        yield


@pytest.fixture(scope="module", autouse=True)
def cache_of_this_file(tmp_path_factory):
    """A file's tests find the same cache and variables, whichever files ran before them in this process."""
    with own_cache(tmp_path_factory):
        yield


@pytest.fixture(autouse=True)
def restored_environment():
    """The command line and Lightning both leave variables behind for the processes that they start."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def no_lines_by_the_clock(monkeypatch):
    """What a test's own process prints does not depend on the machine's speed."""
    monkeypatch.setattr(terminal, "LOG_LINE_SECONDS", math.inf)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_idefics(tmp_path_factory.mktemp("tiny-idefics"))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Read it, and do not change it."""
    return mixed_dataset(tmp_path_factory.mktemp("mixed"))


@pytest.fixture(autouse=True)
def no_heartbeat(monkeypatch):
    """Whether a command says that it is still working depends on how busy the machine is."""
    monkeypatch.setattr("vlm_finetune.commands.cli.main.heartbeat", Mock())


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """How often each of the shortcuts that only a GPU takes was called."""
    return take_gpu_shortcuts(monkeypatch)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running in this thread, which `asyncio.run` refuses."""
    with chromium() as launched:
        yield launched


@pytest.fixture
def tab(browser):
    """A Playwright page."""
    with watched_tab(browser) as opened:
        yield opened
