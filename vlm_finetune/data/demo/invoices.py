"""Draws the data of the documents recipe: invoices of two pages, saved as PDFs."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

INVOICES = 32
SELLERS = ("Alder Mills", "Brook Paper", "Cedar Glass", "Dune Metals", "Elm Textiles", "Fjord Timber")
GOODS = ("Bolts", "Canvas", "Hinges", "Labels", "Panels", "Rope", "Tiles", "Varnish")


def invoice_rows(folder: Path) -> list[dict[str, object]]:
    """Draw the invoices into a folder, and return three questions about each."""
    return [row for number in range(INVOICES) for row in _draw_invoice(folder, number)]


def _draw_invoice(folder: Path, number: int) -> list[dict[str, object]]:
    """Save one invoice, and return a row about each page and a row about both."""
    rng, name = random.Random(number), f"invoice-{number:02}.pdf"
    seller, code = rng.choice(SELLERS), rng.randint(1000, 9999)
    prices = {goods: rng.randint(5, 95) for goods in rng.sample(GOODS, 3)}
    total = sum(prices.values())
    first = _page(["INVOICE", f"No. {code}", f"From: {seller}", "Items overleaf"])
    second = _page([*(f"{goods}: {price}" for goods, price in prices.items()), f"Total: {total} EUR"])
    first.save(folder / name, save_all=True, append_images=[second], resolution=144)
    return [
        {"image": name, "page": 1, "question": "Who sent this invoice?", "answer": seller},
        {"image": name, "page": 2, "question": "What is the total?", "answer": f"{total} EUR"},
        {"image": name, "question": "Give the invoice's number and total.", "answer": f"{code}: {total} EUR"},
    ]


def _page(lines: list[str]) -> Image.Image:
    """Return an A5 page that shows these lines."""
    page = Image.new("RGB", (840, 1190), "white")
    draw = ImageDraw.Draw(page)
    for line_number, text in enumerate(lines):
        draw.text((70, 120 + 170 * line_number), text, fill="black", font=ImageFont.load_default(76))
    return page
