"""Writes the data of the tool-calls recipe: chats with a parcel depot's assistant, which has two tools."""

import json
import random
from collections.abc import Mapping
from pathlib import Path

from vlm_finetune.data.demo.vqa import CITIES

CHATS = 120
_PARAMETERS = {"track": {"parcel": "integer"}, "quote": {"city": "string", "kilos": "integer"}}
_TRACKING = ("Where is parcel {parcel}?", "Has {parcel} arrived yet?", "I am waiting for number {parcel}.")
_PRICING = (
    "What does {kilos} kg to {city} cost?",
    "Price for {city}, {kilos} kilos?",
    "Quote me {kilos} kg to {city}.",
)
_THANKS = ("Thanks for the news from {city}.", "Thank you, {parcel} has come.")


def depot_rows(folder: Path) -> list[dict[str, object]]:
    """Return the chats, each with the list of tools. They have no images, so the folder is not used."""
    tools = [
        {"name": name, "parameters": {"type": "object", "properties": {key: {"type": types[key]} for key in types}}}
        for name, types in _PARAMETERS.items()
    ]
    return [{"tools": tools, "messages": _chat(number)} for number in range(CHATS)]


def _chat(number: int) -> list[Mapping[str, object]]:
    """Return the turns of one chat. One chat in five needs no tool."""
    rng = random.Random(number)
    facts = {"parcel": rng.randint(1000, 9999), "city": rng.choice(CITIES), "kilos": rng.randint(2, 48)}
    price = rng.randint(5, 95)
    name, wordings, result, answer = [
        ("track", _TRACKING, {"at": facts["city"]}, f"It is in {facts['city']}."),
        ("quote", _PRICING, {"euros": price}, f"That costs {price} euros."),
        (None, _THANKS, None, "You are welcome."),
    ][number % 5 // 2]
    turns: list[Mapping[str, object]] = [{"role": "user", "content": rng.choice(wordings).format(**facts)}]
    if name:
        call = {"name": name, "arguments": {key: facts[key] for key in _PARAMETERS[name]}}
        turns += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": json.dumps(result)}]
    return [*turns, {"role": "assistant", "content": answer}]
