"""`auto` between a bank's role and a hotel's: `routing.py BANK.CSV HOTELS.TXT LOCOMO.JSON`. The last fit neither."""

import csv
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

import acc_ray as acc

ROLES = [
    acc.Role("cards", purpose="You help with bank cards, payments and transfers.", memory=False),
    acc.Role("hotel", purpose="You book hotel rooms and answer guests' questions.", memory=False),
]


def main(bank, hotels, locomo):
    with Path(bank).open(newline="") as file:
        inputs = {"cards": [row["text"] for row in csv.DictReader(file)]}
    inputs["hotel"] = [line for line in Path(hotels).read_text().splitlines() if line.strip()]
    inputs["none"] = [each["question"] for talk in json.loads(Path(locomo).read_text()) for each in talk["questions"]]
    with acc.testing.start(ROLES, acc.testing.ScriptedModel(lambda prompt: "Done.")) as team:
        for meant, texts in inputs.items():
            chosen, began = Counter(), time.perf_counter()
            for text in random.Random(1).sample(texts, 300):
                try:
                    chosen[team.run("auto", text).role] += 1
                except acc.NoRoleFits:
                    chosen["none"] += 1
            print(json.dumps({"meant for": meant, **chosen, "ms each": round((time.perf_counter() - began) / 0.3, 1)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
