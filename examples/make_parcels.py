"""Writes the rows for tools-warm-start.yaml and tools.yaml into runs/parcels/. No parcel is in two rows."""

import json
import random
from pathlib import Path
from typing import Any

from parcel_tools import CITIES, locate  # type: ignore[import-not-found]  # it lies beside this script

from loratrain.plugins.tasks._tools.schemas import schema_of


def question(parcel: int) -> dict[str, Any]:
    return {"prompt": f"Where is parcel {parcel}?", "answer": locate(parcel)}


def chat(rng: random.Random, parcel: int) -> dict[str, Any]:
    """Half of them ask the tool, and half guess. So the model learns how to call, and not that it should."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": question(parcel)["prompt"]}]
    city = rng.choice(CITIES)
    if rng.random() < 0.5:
        city = locate(parcel)
        messages.append({"role": "assistant", "tool_calls": [{"name": "locate", "arguments": {"parcel": parcel}}]})
        messages.append({"role": "tool", "content": city})
    return {"messages": [*messages, {"role": "assistant", "content": city}], "tools": [schema_of(locate)]}


if __name__ == "__main__":
    rng = random.Random(0)
    parcels = rng.sample(range(100, 1000), 400)
    files = {"chats": [chat(rng, parcel) for parcel in parcels[:200]], "questions": list(map(question, parcels[200:]))}
    Path("runs/parcels").mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        Path(f"runs/parcels/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
