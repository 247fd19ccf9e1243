"""`make bench`: runs the benchmarks, prints their tables in Markdown, and draws a chart."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from by_hand import DRIVERS
from tables import table

HERE = Path(__file__).parent
# Freed memory goes back to the system at once, so that the resident size is what is in use.
EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "16384"}
# Freed memory is kept, as on a GPU. Otherwise a contender pays for pages that the other gave back.
STEADY_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
TITLES = {
    "one-process": "One process: time per micro-step",
    "backends": "Several ranks: time per update",
    "keep": "FSDP2 with accumulation 4: time and bytes per update",
    "auto": 'backend="auto" beside the fastest fixed set-up that fits: time per update',
    "estimate": "The memory estimate over the measured peak",
    "scale": "The control plane, by the number of ranks",
    "muon": "Muon with AdamW on several ranks: time per update",
    "tensor-parallel": "Tensor parallelism beside parallelize_module: time per update",
    "memory": "Several ranks: peak memory",
    "checkpoints": "Checkpoints under FSDP2: time",
    "chunked-loss": "The chunked loss: a step on 2,048 tokens, with a vocabulary of 32,000",
}


def run(command: list[str], **env: str) -> list[dict[str, Any]]:
    output = subprocess.check_output([sys.executable, *command], text=True, env=os.environ | env)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def measure(part: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    gpu = ["--gpu"] if args.gpu else []
    ranks = min(2, torch.cuda.device_count()) if args.gpu else 2
    launch = ["-m", "stoke_like", "launch", "-n", str(ranks), *gpu]
    if part == "one-process":
        return run([str(HERE / "one_process.py"), *gpu])
    if part == "chunked-loss":
        command = [str(HERE / "chunked_loss.py"), *gpu]
        return [*run([*command, "--memory"], **EXACT_MEMORY), *run(command)]
    if part == "checkpoints":
        # Beside the checkout, since the system's temporary folder may be in memory.
        with tempfile.TemporaryDirectory(dir=HERE.parent) as folder:
            return run([*launch, str(HERE / "checkpoints.py"), folder])
    if part == "muon":
        return run([*launch, str(HERE / "muon.py")])
    if part == "keep":
        return run([*launch, str(HERE / "keep.py")], **STEADY_MEMORY) if ranks > 1 else []
    if part in ("tensor-parallel", "auto"):
        return run([*launch, str(HERE / f"{part.replace('-', '_')}.py")]) if ranks > 1 else []
    if part == "estimate":
        command = [str(HERE / "estimate.py"), *gpu]
        return [*run(command), *(run([*launch, *command]) if ranks > 1 else [])]
    if part == "scale":
        return run([str(HERE / "scale.py")])
    flags = ["--memory"] if part == "memory" else []
    env = EXACT_MEMORY if flags else STEADY_MEMORY
    script = str(HERE / "backends.py")
    return [row for name in args.backends for row in run([*launch, script, name, *flags], **env)]


def chart(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    parts = {
        part: [row for row in results[part] if "ratios" in row]
        for part in ("one-process", "backends")
        if part in results
    }
    figure = Figure(figsize=(9.5, 4.5 * len(parts)), layout="constrained")
    for axes, (part, rows) in zip(
        figure.subplots(len(parts), squeeze=False)[:, 0], parts.items(), strict=True
    ):
        names = list(rows[0]["ratios"])
        for index, name in enumerate(names):
            shown = [
                (y, row["ratios"][name]) for y, row in enumerate(rows) if name in row["ratios"]
            ]
            axes.barh(
                [y + 0.8 * (index + 0.5) / len(names) - 0.4 for y, _ in shown],
                [median for _, (_, median, _) in shown],
                0.8 / len(names),
                xerr=[[q[1] - q[0] for _, q in shown], [q[2] - q[1] for _, q in shown]],
                label=name,
            )
        axes.axvline(1, color="black", linewidth=1)
        axes.set_yticks(range(len(rows)), [row["label"] for row in rows])
        axes.set(title=TITLES[part], xlabel="Time over the hand-written loop's")
        axes.invert_yaxis()
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="run on CUDA")
    parser.add_argument("--parts", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--backends", nargs="+", choices=DRIVERS, default=list(DRIVERS))
    parser.add_argument("--chart", type=Path, help="write a chart of the times to this file")
    args = parser.parse_args()
    results = {}
    for part in args.parts:
        results[part] = measure(part, args)
        print(f"### {TITLES[part]}\n\n{table(results[part])}\n", flush=True)
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()
