"""Resumes with nats-py. To try it: resume.py SERVER SUBJECT COUNT [CURSOR]"""

import asyncio
import sys
from collections.abc import AsyncIterator
from json import dumps
from typing import Any

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg

WINDOW = 100_000  # The most messages that may wait in this process.
# With a limit, nats-py would drop messages that the next cursor covers.
NO_LIMITS: dict[str, Any] = {"pending_msgs_limit": 0, "pending_bytes_limit": 0}


async def resume(
    client: Client, subject: str, cursor: str | None = None, since: str | None = None
) -> AsyncIterator[tuple[list[Msg], str]]:
    """Yields each batch of messages and gaps, with the cursor that follows it."""
    while True:
        inbox = await client.subscribe(client.new_inbox(), **NO_LIMITS)
        request = {"subject": subject, "cursor": cursor, "since": since, "max": WINDOW}
        await client.publish("$BRUIT.resume", dumps(request).encode(), inbox.subject)
        reconnects, left, batch = client.stats["reconnects"], WINDOW, list[Msg]()
        try:
            while client.stats["reconnects"] == reconnects and (left or batch):
                try:
                    message = await inbox.next_msg(timeout=0.2)
                except TimeoutError:
                    continue
                if message.subject in ("$BRUIT.refused", inbox.subject):
                    raise RuntimeError(message.data.decode() or "cannot resume")
                if message.subject == "$BRUIT.cursor":
                    cursor = message.data.decode()
                    yield batch, cursor
                    batch = []
                else:
                    batch.append(message)
                    left -= message.subject != "$BRUIT.gap"
        finally:
            await inbox.unsubscribe()


async def main(
    server: str, subject: str, count: str, cursor: str | None = None
) -> None:
    client, left = await nats.connect(server, reconnect_time_wait=1), int(count)
    async for batch, after in resume(client, subject, cursor):
        for message in batch:
            print(message.subject, message.data.decode())
        print("cursor", after, flush=True)
        if (left := left - len(batch)) <= 0:
            break


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
