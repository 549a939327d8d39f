"""Evidence recall@10 on conversations, through `remember` and `recall`: `recall.py LOCOMO.JSON`.

The file is a list of {"turns": {id: text}, "questions": [{"question", "evidence": [id]}]}.
"""

import json
import statistics
import sys
from pathlib import Path

import acc_ray as acc


def main(path):
    shares = []
    with acc.testing.start([acc.Role("listener")], acc.testing.ScriptedModel()) as team:
        for number, conversation in enumerate(json.loads(Path(path).read_text())):
            memory, turns = team.memory("listener", principal=f"pair-{number}"), conversation["turns"]
            memory.remember(turns.values())
            for question in conversation["questions"]:
                found = {hit.text for hit in memory.recall(question["question"], k=10)}
                shares.append(statistics.mean(turns.get(id) in found for id in question["evidence"]))
    print(json.dumps({"questions": len(shares), "recall@10": round(statistics.mean(shares), 3)}))


if __name__ == "__main__":
    main(sys.argv[1])
