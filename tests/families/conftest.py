from functools import cache

import pytest

from tests.support.data import draw
from tests.support.families import BUILDERS


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a family's tiny model. Read it, and do not change it."""
    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture
def folder(tmp_path):
    for seed in range(5):
        draw(tmp_path / f"{seed}.png", seed)
    return tmp_path
