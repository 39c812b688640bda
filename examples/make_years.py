"""Writes years.jsonl: years in words, each with its number."""

import json
from pathlib import Path

CENTURIES = {1700: "seventeen", 1800: "eighteen", 1900: "nineteen"}
TENS = {20: "twenty", 30: "thirty", 40: "forty", 50: "fifty", 60: "sixty", 70: "seventy", 80: "eighty", 90: "ninety"}
ONES = ["", "-one", "-two", "-three", "-four", "-five", "-six", "-seven", "-eight", "-nine"]

if __name__ == "__main__":
    rows = [
        {"text": f"It was built in {CENTURIES[century]} {TENS[tens]}{word}.", "label": century + tens + ones}
        for century in CENTURIES
        for tens in TENS
        for ones, word in enumerate(ONES)
    ]
    Path(__file__).with_name("years.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
