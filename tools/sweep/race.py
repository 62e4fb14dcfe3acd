#!/usr/bin/env python3
"""Races bruit's client port against nats-server, and prints Markdown tables.

Both get the same protocol, generator and subscribers, in turns, from `bruit bench client`.
The first table is at full speed, and the second is a curve of CPU and latency against rate.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from sweep import bench

CASES = [
    "--payload=64",
    "--mix",
    "--subjects=100000",
    "--payload=1024",
    "--payload=16384",
    "--keyed",
    "--nodes=2",
    "--tls",
    "--tls --mix",
    "--tls --payload=1024",
    "--websocket",
    "--websocket --payload=1024",
]
CURVE = [f"--rate={rate}" for rate in (1000, 10_000, 100_000, 1_000_000)]
CPU = "{relay_cpu_ns_per_msg:,.0f} | {nats_cpu_ns_per_msg:,.0f} | {cpu_share:.2f}"
LATENCY = "{p50_us:,.0f} / {p99_us:,.0f} | {nats_p50_us:,.0f} / {nats_p99_us:,.0f}"


def race(args: argparse.Namespace, flags: str) -> dict[str, Any]:
    """One case. A run in which either side loses a message fails."""
    rival = f"--nats-server={args.nats_server}"
    rounds = f"--rounds={args.rounds}"
    report = bench(args.bruit, "client", args.seconds, rival, rounds, *flags.split())
    if report["nats_lost"]:
        raise RuntimeError(f"nats-server lost {report['nats_lost']} messages")
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nats_server", type=Path, help="the program to race")
    parser.add_argument("--bruit", type=Path, default=Path("target/release/bruit"))
    parser.add_argument("--seconds", type=float, default=1, help="for each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="run the cases that match"
    )
    args = parser.parse_args()
    heads = "bruit, ns | nats-server, ns | Share"
    tables = [
        (CASES, heads, CPU),
        (CURVE, f"{heads} | p50 / p99, µs | nats-server's", f"{CPU} | {LATENCY}"),
    ]
    for cases, head, row in tables:
        if chosen := [flags for flags in cases if re.search(args.only, flags)]:
            print(f"\n| Flags | {head} |\n|---|{'--:|' * (head.count('|') + 1)}")
        for flags in chosen:
            print(f"| `{flags}` | {row.format(**race(args, flags))} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
