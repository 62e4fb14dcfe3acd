#!/usr/bin/env python3
"""Checks AF_XDP on a real driver: Debian's kernel and `igb`, on the 82576 that QEMU emulates.

A node runs with `--io xdp` in the guest, and another on sockets beside QEMU, joined by a tap device
in a network namespace of their own. Run it as root, on x86-64. See docs/xdp.md.
"""

import argparse
import itertools
import json
import lzma
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

OUTSIDE, GUEST = "10.9.0.1", "10.9.0.2"
GOSSIP_PORT, ECHO_PORT = 7740, 7
MODULES = ["dca", "i2c-algo-bit", "igb"]
PATIENCE_SECONDS = 60
# Well over the frames that a queue has.
FLOOD_DATAGRAMS = 6000
NODE_FLAGS = f"--io xdp --interface eth0 --listen {GUEST}:{GOSSIP_PORT} --key-file /key"
INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
for module in {" ".join(MODULES)}; do insmod /$module.ko; done
ip link set lo up; ip address add {GUEST}/24 dev eth0; ip link set eth0 up
ip route add default via {OUTSIDE}
nc -ll -p {ECHO_PORT} -e cat &
stty -echo; echo booted
while read -r line; do eval "$line"; echo "=done="; done
"""


def run(*command: str | Path) -> str:
    done = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE)
    return done.stdout


def soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.3)
    return True


def is_peer_ready() -> bool:
    with socket.socket() as status:
        if status.connect_ex(("127.0.0.1", 7741)):
            return False
        status.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
        return b" 200 " in status.recv(64)


@contextmanager
def spawned(*command: str | Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def build_guest(scratch: Path, package: Path, bruit: Path) -> tuple[Path, Path]:
    """Returns the kernel, and a root file system with busybox, ethtool, bruit and the key."""
    unpacked, root = scratch / "package", scratch / "root"
    for folder in [unpacked, *(root / name for name in ["bin", "dev", "proc", "sys"])]:
        folder.mkdir(parents=True)
    wanted = ["*/vmlinuz-*", *(f"*/{name}.ko.xz" for name in MODULES)]
    with spawned("dpkg-deb", "--fsys-tarfile", package, stdout=subprocess.PIPE) as deb:
        tar = ["tar", "-x", "-C", str(unpacked), "--wildcards", *wanted]
        subprocess.run(tar, stdin=deb.stdout, check=True)
    for module in unpacked.rglob("*.ko.xz"):
        (root / module.stem).write_bytes(lzma.decompress(module.read_bytes()))
    for name in ["busybox", "ethtool", str(bruit)]:
        program = shutil.which(name) or sys.exit(f"{name} is not installed")
        run("strip", "-o", root / "bin" / Path(name).name, program)
        linked = subprocess.run(["ldd", program], capture_output=True, check=False)
        for library in re.findall(r"(/\S+) \(0x", linked.stdout.decode()):
            run("install", "-D", library, f"{root}{library}")
    shutil.copy(scratch / "key", root)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    run("sh", "-c", 'cd "$0" && find . | cpio --quiet -o -H newc >../initrd', root)
    return next(unpacked.rglob("vmlinuz-*")), scratch / "initrd"


class Guest:
    """A shell on the guest's serial port, which works whatever happens to its network."""

    def __init__(self, qemu: subprocess.Popen[bytes]) -> None:
        assert qemu.stdin and qemu.stdout
        self.input: IO[bytes] = qemu.stdin
        self.output = qemu.stdout.fileno()
        self.read_until("booted")

    def read_until(self, mark: str) -> str:
        text, deadline = "", time.monotonic() + PATIENCE_SECONDS
        while mark not in text:
            left = max(0.0, deadline - time.monotonic())
            is_ready = select.select([self.output], [], [], left)[0]
            if not is_ready or not (more := os.read(self.output, 65536)):
                raise TimeoutError(f"the guest has gone quiet after:\n{text}")
            text += more.decode(errors="replace")
        return text.split(mark)[0].strip()

    def sh(self, line: str) -> str:
        self.input.write(f"{line}\n".encode())
        self.input.flush()
        return self.read_until("=done=")

    def status(self) -> Any:
        return json.loads(self.sh("bruit status --json"))

    def wait_text(self, path: str, text: str) -> None:
        if not soon(lambda: text in self.sh(f"cat {path}")):
            raise TimeoutError(f"no {text!r} in {path}: {self.sh(f'cat {path}')}")

    def wait_link(self) -> None:
        self.wait_text("/sys/class/net/eth0/operstate", "up")

    @contextmanager
    def node(self, flags: str) -> Iterator[None]:
        self.sh(f": >/log; bruit run {NODE_FLAGS} {flags} 2>/log & node=$!")
        self.wait_text("/log", " started ")
        self.wait_link()
        try:
            yield
        finally:
            self.sh("kill -9 $node; wait $node")


def passes_full_size_tcp() -> bool:
    sent = os.urandom(1 << 20)
    try:
        with (
            socket.create_connection((GUEST, ECHO_PORT), timeout=20) as stream,
            ThreadPoolExecutor() as pool,
        ):
            pool.submit(stream.sendall, sent)
            return stream.makefile("rb").read(len(sent)) == sent
    except OSError:
        return False


def answers_full_size_ping(mtu: int) -> bool:
    ping = ["ping", "-c", "1", "-w", "10", "-M", "do", "-s", str(mtu - 28), GUEST]
    return subprocess.run(ping, capture_output=True, check=False).returncode == 0


def passes_gossip(guest: Guest, bruit: Path) -> bool:
    """Sends lines of many lengths each way, and compares what the subscribers print."""
    lines = b"".join(b"%0*d\n" % (length, length) for length in range(1, 12_000, 97))
    count = lines.count(b"\n")
    if not soon(is_peer_ready):
        return False
    # The guest publishes each line again, so one subscriber sees both directions.
    guest.sh(f": >/sub; (bruit sub there -n {count} 2>/sub | bruit pub back) &")
    guest.wait_text("/sub", "subscribed")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with spawned(bruit, "sub", "back", "-n", str(count), **pipes) as subscriber:
        assert subscriber.stderr
        subscriber.stderr.readline()
        try:
            subprocess.run([bruit, "pub", "there"], input=lines, timeout=30, check=True)
            return subscriber.communicate(timeout=30)[0] == lines
        except subprocess.SubprocessError:
            return False


def flood() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for _ in range(FLOOD_DATAGRAMS):
            sender.sendto(bytes(200), (GUEST, GOSSIP_PORT))
            # Any faster, and the tap device drops them before they reach the guest.
            time.sleep(0.0005)


def counted(status: Any, prefix: str) -> int:
    return sum(n for name, n in status["counters"].items() if prefix in name)


def check_node(
    guest: Guest, bruit: Path, key: Path, mtu: int, zero_copy: bool
) -> Iterator[tuple[str, bool]]:
    flags = f"--max-datagram={mtu - 28}"
    peer = [f"--listen={OUTSIDE}:0", f"--seed={GUEST}:{GOSSIP_PORT}", flags]
    quiet = ["--shards=1", "--log-level=error", f"--key-file={key}"]
    with guest.node(flags):
        mode = guest.status()["shards"][0]["io"]["xdp"]
        yield (
            f"zero-copy is {'on' if zero_copy else 'off'}",
            mode["zero_copy"] == zero_copy,
        )
        yield "a full-size ping is answered", answers_full_size_ping(mtu)
        yield "full-size TCP passes", passes_full_size_tcp()
        with spawned(bruit, "run", *peer, *quiet):
            yield "gossip passes both ways", passes_gossip(guest, bruit)
            status = guest.status()
            moved = [
                counted(status, f"xdp_datagrams_{it}") for it in ["received", "sent"]
            ]
            yield f"AF_XDP received and sent {moved}", min(moved) > 0
        guest.sh("kill -STOP $node")
        flood()
        yield "stopped and flooded: ping", answers_full_size_ping(mtu)
        yield "stopped and flooded: TCP", passes_full_size_tcp()
        guest.sh("kill -CONT $node")
        dropped = counted(guest.status(), "receive_buffer_full")
        yield f"the flood overran the node, by {dropped}", dropped > 0
        with spawned(bruit, "run", *peer, *quiet):
            yield "gossip passes again", passes_gossip(guest, bruit)
    guest.wait_link()
    yield "killed: TCP", passes_full_size_tcp()


def check_all(guest: Guest, bruit: Path, key: Path) -> bool:
    is_good = True
    # The MTU, the device's receive ring, and whether the gateway answers pings.
    for mtu, ring, echoes in [
        (1500, 256, True),
        (3000, 4096, True),
        (9000, 256, True),
        (1500, 256, False),
    ]:
        print(f"MTU {mtu}, a ring of {ring}, a gateway that echoes: {echoes}")
        run("ip", "link", "set", "tap0", "mtu", str(mtu))
        Path("/proc/sys/net/ipv4/icmp_echo_ignore_all").write_text(str(int(not echoes)))
        guest.sh(f"ip link set eth0 mtu {mtu}; ethtool -G eth0 rx {ring}")
        guest.wait_link()
        zero_copy = echoes and mtu <= 3000
        findings = json.loads(guest.sh(f"bruit doctor --json {NODE_FLAGS}"))
        finding = next(it for it in findings if it["check"] == "AF_XDP")
        doctor = (
            f"doctor: {finding['detail']}",
            (finding["verdict"] == "ok") == zero_copy,
        )
        for name, passed in itertools.chain(
            [doctor], check_node(guest, bruit, key, mtu, zero_copy)
        ):
            print(f"  {'ok  ' if passed else 'FAIL'}  {name}", flush=True)
            is_good &= passed
        if not is_good:
            print(guest.sh("cat /log; dmesg | tail"))
            break
    return is_good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", type=Path, help="a linux-image .deb, 6.14 or later")
    parser.add_argument("--bruit", type=Path, default=Path("target/release/bruit"))
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        os.execvp(
            "unshare", ["unshare", "--net", sys.executable, *sys.argv, "--isolated"]
        )
    bruit = args.bruit.resolve()
    for command in [
        "link set lo up",
        "tuntap add tap0 mode tap",
        f"address add {OUTSIDE}/24 dev tap0",
        "link set tap0 up",
    ]:
        run("ip", *command.split())
    with tempfile.TemporaryDirectory() as folder:
        key = Path(folder) / "key"
        key.touch(0o600)
        key.write_text(run(bruit, "keygen"))
        kernel, initrd = build_guest(Path(folder), args.kernel, bruit)
        machine = (
            "qemu-system-x86_64 -accel tcg -machine q35 -cpu max -smp 1 -m 1024 -no-reboot "
            "-nodefaults -display none -serial stdio -device igb,netdev=wire "
            "-netdev tap,id=wire,ifname=tap0,script=no,downscript=no"
        )
        boot = ["-kernel", str(kernel), "-initrd", str(initrd)]
        boot += ["-append", "console=ttyS0 loglevel=1 mitigations=off panic=-1"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with spawned(*machine.split(), *boot, **pipes) as qemu:
            guest = Guest(qemu)
            print(guest.sh("uname -sr"))
            return 0 if check_all(guest, bruit, key) else 1


if __name__ == "__main__":
    sys.exit(main())
