"""Writes generated rows with their right answers, for `sft`: demonstrations.py SOURCE FILE"""

import json
import sys
from pathlib import Path

from skyrl_gym.data import read_rows


def main(source: str, file: str) -> None:
    rows = [
        {"prompt": row.prompt, "completion": row.extras["reward_spec"]["ground_truth"]} for row in read_rows(source)
    ]
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
