"""Draws the data of the quickstart: parcel labels, with four questions about each."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

LABELS = 40
CITIES = ("Lisbon", "Oslo", "Dublin", "Vienna", "Prague", "Madrid", "Turin", "Lyon", "Riga", "Porto", "Ghent", "Basel")
# A label shows only the zone. The model must learn from the data which van serves it, and not only how to answer.
VANS = {"North": "red", "South": "green", "West": "blue"}


def parcel_rows(folder: Path) -> list[dict[str, str]]:
    """Draw the labels into a folder, and return four questions about each."""
    return [row for number in range(LABELS) for row in _draw_parcel(folder, number)]


def parcel_pairs(folder: Path) -> list[dict[str, str]]:
    """Return the parcel rows as preference pairs. A rejected answer is the correct answer for another parcel."""
    rows, rng, pairs = parcel_rows(folder), random.Random(0), []
    for row in rows:
        others = sorted({other["answer"] for other in rows if other["question"] == row["question"]} - {row["answer"]})
        asked = {"image": row["image"], "question": row["question"]}
        pairs.append(asked | {"chosen": row["answer"], "rejected": rng.choice(others)})
    return pairs


def _draw_parcel(folder: Path, number: int) -> list[dict[str, str]]:
    """Save one label, and return its four rows."""
    rng = random.Random(number)
    origin, destination = rng.sample(CITIES, 2)
    weight, zone = rng.randint(2, 48), list(VANS)[number % len(VANS)]
    name = f"label-{number:02}.png"

    image = Image.new("RGB", (512, 512), (rng.randint(185, 215), rng.randint(150, 175), 115))
    draw = ImageDraw.Draw(image)
    left, top = rng.randint(15, 55), rng.randint(15, 55)
    draw.rectangle((left, top, left + 440, top + 440), fill="white", outline="black", width=3)
    draw.rectangle((left + 3, top + 3, left + 437, top + 110), fill="black")
    draw.text((left + 25, top + 20), f"Zone {zone}", fill="white", font=ImageFont.load_default(64))
    for line, text in enumerate([f"From: {origin}", f"To: {destination}", f"Weight: {weight} kg"]):
        draw.text((left + 25, top + 135 + 70 * line), text, fill="black", font=ImageFont.load_default(48))
    for x in range(left + 25, left + 410, 10):
        draw.rectangle((x, top + 360, x + rng.randint(1, 7), top + 420), fill="black")
    image.save(folder / name)

    answers = {
        "Where is this parcel going?": destination,
        "Where was it sent from?": origin,
        "How heavy is it?": f"{weight} kg",
        "Which van serves its zone?": f"{zone} is {VANS[zone]}",
    }
    return [{"image": name, "question": question, "answer": answer} for question, answer in answers.items()]
