#!/usr/bin/env python3
"""A libtorrent DHT node for tests and benchmarks: libtorrent_node.py IP [CONTACT_IP:PORT...]

It knows no router but the contacts. It prints its port, then answers each line of stdin with one
line of JSON (null if nothing came back in time), and runs until it is killed.
"""

import hashlib
import json
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import libtorrent

# The package's type stubs leave out much of the DHT.
lt: Any = libtorrent
PATIENCE_SECONDS = 5


def endpoint(text: str) -> tuple[str, int]:
    host, port = text.rsplit(":", 1)
    return host.strip("[]"), int(port)


def sha1(text: str) -> Any:
    return lt.sha1_hash(bytes.fromhex(text))


class Node:
    def __init__(self, ip: str) -> None:
        category = lt.alert.category_t
        self.session = lt.session(
            {
                "listen_interfaces": f"[{ip}]:0" if ":" in ip else f"{ip}:0",
                "dht_bootstrap_nodes": "",
                "enable_dht": True,
                "enable_lsd": False,
                "enable_upnp": False,
                "enable_natpmp": False,
                "dht_block_ratelimit": 1_000_000,
                "dht_upload_rate_limit": 500_000_000,
                "alert_mask": category.dht_notification
                | category.dht_operation_notification
                | category.status_notification,
            }
        )
        listening = self.alerts(lt.listen_succeeded_alert, seconds=60)
        self.port = next(
            each.port for each in listening if each.socket_type == lt.socket_type_t.udp
        )
        while not self.session.is_dht_running():
            time.sleep(0.01)

    def alerts(self, kind: type, seconds: float = PATIENCE_SECONDS) -> Iterator[Any]:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.session.wait_for_alert(50)
            yield from (
                each for each in self.session.pop_alerts() if isinstance(each, kind)
            )

    def contacts(self) -> int:
        self.session.post_dht_stats()
        stats = next(self.alerts(lt.dht_stats_alert))
        return sum(bucket["num_nodes"] for bucket in stats.routing_table)

    def announce(self, info_hash: str) -> bool:
        """Joins the torrent, which is then announced on the node's own port."""
        torrent = lt.parse_magnet_uri(f"magnet:?xt=urn:btih:{info_hash}")
        torrent.save_path = "/nonexistent"
        torrent.flags &= ~(lt.torrent_flags.paused | lt.torrent_flags.auto_managed)
        self.session.add_torrent(torrent).force_dht_announce()
        return True

    def peers(self, info_hash: str) -> list[str]:
        self.session.dht_get_peers(sha1(info_hash))
        replies = self.alerts(lt.dht_get_peers_reply_alert, seconds=1)
        reply = next(each for each in replies if str(each.info_hash) == info_hash)
        return [
            f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
            for ip, port in reply.peers()
        ]

    def put(self, text: str) -> int:
        self.session.dht_put_immutable_item(text.encode())
        return int(next(self.alerts(lt.dht_put_alert)).num_success)

    def get(self, target: str) -> str | None:
        self.session.dht_get_immutable_item(sha1(target))
        return value_of(next(self.alerts(lt.dht_immutable_item_alert)))

    def put_mutable(self, seed: str, key: str, salt: str, text: str) -> int:
        # libtorrent takes an Ed25519 key in its expanded form.
        secret = bytearray(hashlib.sha512(bytes.fromhex(seed)).digest())
        secret[0] &= 248
        secret[31] = secret[31] & 63 | 64
        self.session.dht_put_mutable_item(
            bytes(secret), bytes.fromhex(key), text.encode(), salt.encode()
        )
        return int(next(self.alerts(lt.dht_put_alert)).num_success)

    def get_mutable(self, key: str, salt: str) -> str | None:
        self.session.dht_get_mutable_item(bytes.fromhex(key), salt.encode())
        items = self.alerts(lt.dht_mutable_item_alert)
        return value_of(next(each for each in items if each.authoritative))

    def sample(self, node: str) -> list[str]:
        self.session.dht_sample_infohashes(endpoint(node), sha1("00" * 20))
        return [
            str(each)
            for each in next(self.alerts(lt.dht_sample_infohashes_alert)).samples
        ]


def value_of(alert: Any) -> str | None:
    try:
        item = alert.item
    except RuntimeError:  # Nothing was found.
        return None
    value = item["value"] if isinstance(item, dict) else item
    return value.decode() if isinstance(value, bytes) else None


def main() -> None:
    ip, *contacts = sys.argv[1:]
    node = Node(ip)
    for contact in contacts:
        node.session.add_dht_node(endpoint(contact))
    print(node.port, flush=True)
    for line in sys.stdin:
        name, *words = line.split()
        try:
            answer = getattr(node, name)(*words)
        except StopIteration:
            answer = None
        print(json.dumps(answer), flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
