#!/usr/bin/env python3
"""Times bruit off its tuned path, and prints each cell beside its floor as a Markdown table.

A relay cell's floor is measured by `bruit bench relay` in the same run. The other interfaces are
held against the relay's floor for the same payload, once for each node on the path.
Run it as root from the top of the repository, after `cargo build --release`.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A cell that costs more than this many floors is printed in bold.
LIMIT = 2.5
CELL_TIMEOUT_SECONDS = 60
MIX = "--mix=0,64,300,1KiB,5000,64KiB"

RELAY_CELLS = [
    *(
        f"--payload={size}"
        for size in (0, 16, 64, 256, 1024, 1400, 4096, 65536, 1048576)
    ),
    MIX,
    *(f"--origins={count}" for count in (10, 1000, 10000, 100000)),
    "--origins=1000 --payload=1024",
    "--broadcast=flood",
    "--broadcast=flood --payload=1024",
    "--broadcast=flood --payload=32768",
    "--broadcast=flood --origins=10000",
    "--keyed",
    "--gateways",
    "--io=epoll",
    "--io=epoll --payload=1024",
    "--veth",
    "--veth --payload=1024",
    "--veth --io=epoll",
    "--io=xdp",
    "--tcp",
    "--tcp --payload=1024",
    "--ipv6",
    "--mtu=8220 --payload=1024",
    "--mtu=9000 --payload=1024",
    "--cipher=aes-gcm --payload=1024",
    "--loss=0.01",
    "--loss=0.01 --payload=1024",
    f"--loss=0.01 {MIX}",
    "--shards=2",
]
# Payload, nodes and further flags.
CLIENT_CELLS = [
    (64, 1, ""),
    (64, 1, "--keyed"),
    (64, 1, "--subjects=100000"),
    (64, 1, "--origins=100"),
    (64, 1, "--subjects=100000 --retain"),
    (64, 1, "--tls"),
    (64, 1, "--websocket"),
    (1024, 1, ""),
    (1024, 1, "--tls"),
    (1024, 1, "--websocket"),
    (1024, 1, "--tls --websocket"),
    (16384, 1, ""),
    (1048576, 1, ""),
    (64, 2, ""),
    (1024, 2, ""),
    (1048576, 2, ""),
]
# Payload, messages for each one counted, and further flags.
JOB_CELLS = [(64, 1, ""), (4096, 1, ""), (64, 2, "--requests=1000")]
API_PAYLOADS = (64, 1024, 1048576)
COMMAND_PAYLOADS = (64, 1024, 65536)
COMMAND_INPUT_BYTES = 256 << 20


@dataclass
class Cost:
    """Nanoseconds for each message."""

    spent: float
    floor: float


def output(*command: object) -> str:
    """Runs a command and returns what it printed; a failure carries its last line of errors."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, capture_output=True, text=True, timeout=CELL_TIMEOUT_SECONDS, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return done.stdout


def bench(bruit: Path, name: str, seconds: float, *flags: str) -> dict[str, Any]:
    """Runs a benchmark, and returns its report if every message arrived once."""
    text = output(bruit, "bench", name, "--json", f"--seconds={seconds}", *flags)
    report: dict[str, Any] = json.loads(text)
    if report["lost"] or report["duplicates"]:
        raise RuntimeError(f"{report['lost']} lost, {report['duplicates']} repeated")
    return report


def cpu_ns_at_exit(process: subprocess.Popen[bytes]) -> float:
    """Waits for a process, and returns its user and system time."""
    deadline = time.monotonic() + CELL_TIMEOUT_SECONDS
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            raise RuntimeError("it did not end")
        time.sleep(0.02)
    _, process.returncode, usage = ended
    if process.returncode != 0:
        raise RuntimeError(f"it ended with status {process.returncode}")
    return (usage.ru_utime + usage.ru_stime) * 1e9


class Sweep:
    """The measurements. Those that several cells need are made once."""

    def __init__(self, bruit: Path, api_bench: Path, seconds: float) -> None:
        self.bruit, self.api_bench, self.seconds = bruit, api_bench, seconds
        self.bench = functools.cache(self._bench)
        self.pipeline = functools.cache(self._pipeline)

    def cells(self) -> Iterator[tuple[str, Callable[[], Cost]]]:
        """Each cell's name, and how to measure it."""
        for flags in RELAY_CELLS:
            yield f"`bench relay {flags}`", functools.partial(self.relay, flags)
        for size, nodes, more in CLIENT_CELLS:
            flags = f"--payload={size} --nodes={nodes} {more}".strip()
            yield (
                f"`bench client {flags}`",
                functools.partial(self.served, "client", flags, size, nodes),
            )
        for size, messages, more in JOB_CELLS:
            flags = f"--payload={size} {more}".strip()
            yield (
                f"`bench jobs {flags}`",
                functools.partial(self.served, "jobs", flags, size, 2 * messages),
            )
        for size in API_PAYLOADS:
            for nodes in (1, 2):
                name = (
                    f"Rust API, {size} B, {nodes} node{'s' * (nodes - 1)}, elapsed time"
                )
                yield name, functools.partial(self.api, size, nodes)
        for size in COMMAND_PAYLOADS:
            for command in ("pub", "sub"):
                name = f"`bruit {command}`, lines of {size} B"
                yield name, functools.partial(self.command, command, size)

    def _bench(self, name: str, flags: str) -> dict[str, Any]:
        return bench(self.bruit, name, self.seconds, *flags.split())

    def relay(self, flags: str) -> Cost:
        report = self.bench("relay", flags)
        return Cost(report["relay_cpu_ns_per_msg"], report["floor_cpu_ns_per_msg"])

    def floor(self, size: int) -> float:
        return self.relay(f"--payload={size}").floor

    def served(self, name: str, flags: str, size: int, hops: int) -> Cost:
        # The port's benchmark warms up for as long as its rounds take, which must wrap retention.
        flags += " --rounds=3" if name == "client" else ""
        return Cost(
            self.bench(name, flags)["relay_cpu_ns_per_msg"],
            hops * self.floor(size),
        )

    def api(self, size: int, nodes: int) -> Cost:
        case = f"api/{'one_node' if nodes == 1 else 'two_nodes'}/single/{size}"
        times = [
            "--warm-up-time=0.2",
            f"--measurement-time={self.seconds}",
            "--sample-size=10",
        ]
        form = ["--bench", "--exact", "--discard-baseline", "--output-format=bencher"]
        text = output(self.api_bench, *times, *form, case)
        found = re.search(r"([\d,]+) ns/iter", text)
        if not found:
            raise RuntimeError(f"no benchmark is called {case}")
        return Cost(float(found[1].replace(",", "")), nodes * self.floor(size))

    def command(self, command: str, size: int) -> Cost:
        return Cost(self.pipeline(size)[command], self.floor(size))

    def _pipeline(self, size: int) -> dict[str, float]:
        """Sends a file through `pub`, a node and `sub`, and returns each command's CPU a line."""
        count = COMMAND_INPUT_BYTES // size
        with ExitStack() as stack:

            def start(
                *words: str, until: bytes = b"", **streams: Any
            ) -> subprocess.Popen[bytes]:
                process = subprocess.Popen(
                    [self.bruit, *words], stderr=subprocess.PIPE, **streams
                )
                stack.enter_context(process)
                stack.callback(process.kill)
                if until and not any(until in line for line in process.stderr or ()):
                    raise RuntimeError(f"bruit {words[0]} did not start")
                return process

            lines = stack.enter_context(tempfile.TemporaryFile())
            lines.write((b"x" * size + b"\n") * count)
            lines.seek(0)
            start("run", "--shards=1", until=b"started")
            sub = start(
                "sub",
                "lines",
                f"--count={count}",
                until=b"subscribed",
                stdout=subprocess.DEVNULL,
            )
            pub = start("pub", "lines", stdin=lines)
            return {
                "pub": cpu_ns_at_exit(pub) / count,
                "sub": cpu_ns_at_exit(sub) / count,
            }


def build_api_bench() -> Path:
    """Has cargo build the Rust API's benchmark, and returns the program."""
    build = ["cargo", "bench", "--bench=api", "--no-run", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(build).splitlines())
    api = (
        it for it in messages if it.get("executable") and it["target"]["name"] == "api"
    )
    return Path(next(api)["executable"])


def print_table(sweep: Sweep, only: str) -> bool:
    """Prints each row as it is measured, and returns whether all could be."""
    print(
        "| Cell | CPU a message, ns | Floor, ns | Times the floor |\n|---|--:|--:|--:|"
    )
    is_complete = True
    for name, measure in sweep.cells():
        if not re.search(only, name):
            continue
        try:
            cost = measure()
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            print(f"| {name} | | | **failed:** {error} |", flush=True)
            is_complete = False
            continue
        ratio = cost.spent / cost.floor
        shown = f"**{ratio:.2f}**" if ratio > LIMIT else f"{ratio:.2f}"
        print(
            f"| {name} | {cost.spent:,.0f} | {cost.floor:,.0f} | {shown} |", flush=True
        )
    return is_complete


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bruit", type=Path, default=Path("target/release/bruit"))
    parser.add_argument(
        "--api-bench", type=Path, help="benches/api.rs, if it is built already"
    )
    parser.add_argument(
        "--seconds", type=float, default=1, help="how long to measure each cell"
    )
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="run the cells that match"
    )
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.bruit.is_file():
        parser.error(f"{args.bruit} does not exist: run `cargo build --release`")
    if not args.isolated:
        # Cargo may need the network, so it runs before the namespace is made.
        api_bench = f"--api-bench={args.api_bench or build_api_bench()}"
        os.execvp(
            "unshare",
            ["unshare", "--net", sys.executable, *sys.argv, api_bench, "--isolated"],
        )
    output("ip", "link", "set", "lo", "up")
    sweep = Sweep(args.bruit.resolve(), args.api_bench.resolve(), args.seconds)
    return 0 if print_table(sweep, args.only) else 1


if __name__ == "__main__":
    sys.exit(main())
