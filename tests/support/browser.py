"""A real browser: Playwright, driving the chromium that is on the PATH."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def drawn_box(picture, box, width):
    """Where a box's outline is drawn: its left, top, width and height, in the pixels of an image of this width."""
    picture.locator("img").evaluate("image => image.decode()")
    image, strip = picture.locator("img").bounding_box(), box.bounding_box()
    left, across = box.evaluate(
        "box => ['left', 'width'].map(key => parseFloat(getComputedStyle(box, '::after')[key]))"
    )
    drawn = [strip["x"] + left - image["x"], strip["y"] - image["y"], across, strip["height"]]
    return [each * width / image["width"] for each in drawn]


def assert_fits_a_phone(tab):
    """At 400 px, nothing needs scrolling sideways except a confusion matrix, and the text of charts keeps its size."""
    tab.set_viewport_size({"width": 400, "height": 800})
    assert not any(
        tab.locator("html, .wide:has(.stacking)").evaluate_all(
            "boxes => boxes.map(box => box.scrollWidth > box.clientWidth)"
        )
    )
    for text in tab.locator("svg text").all():
        box = text.bounding_box()
        assert box["height"] >= 12 and 0 <= box["x"] <= 400 - box["width"]


@contextmanager
def watched_tab(browser):
    """Fails afterwards if a script threw, or if the page's own policy refused something."""
    tab, errors = browser.new_page(), []
    tab.on("pageerror", lambda error: errors.append(str(error)))
    tab.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    yield tab
    tab.close()
    assert errors == []
