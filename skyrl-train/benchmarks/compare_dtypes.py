"""Times a GRPO step in bfloat16 beside float32, on a CPU: `compare_dtypes.py [WORKLOAD]...`."""

import sys

from compare_trl import summarise, take_turns
from workloads import WORKLOADS

ROUNDS = 5

if __name__ == "__main__":
    print("| Workload | Seconds in float32 | In bfloat16 | Ratio | By round | Peak GB |\n|---|---|---|---|---|---|")
    for name in sys.argv[1:] or WORKLOADS:
        runs = take_turns(name, 1 + ROUNDS, 0, {"ours": [], "ours in bfloat16": ["trainer.dtype=bfloat16"]}).values()
        full, half = (summarise([run])["seconds a step"] for run in runs)
        pairs = zip(*(run["steps"][1:] for run in runs), strict=True)
        rounds = ", ".join(f"{a['seconds'] / b['seconds']:.2f}" for a, b in pairs)
        peaks = " and ".join(f"{run['peak_gb']:.1f}" for run in runs)
        print(f"| {name} | {full:.1f} | {half:.1f} | {full / half:.2f} | {rounds} | {peaks} |")
