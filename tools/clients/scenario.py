"""Drives a three-node cluster with nats-py. tests/nats/clients.rs describes the scenario."""

import asyncio
import ssl
import sys

import nats
import nats.micro
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import NoRespondersError
from nats.js.errors import ServiceUnavailableError
from nats.micro.request import Request

PATIENCE = 60
PAUSE = 0.05

errors: list[str] = []


async def note_error(error: Exception) -> None:
    errors.append(str(error))


async def connect(address: str, secure: list[str]) -> Client:
    return await nats.connect(
        f"nats://{address}",
        tls=ssl.create_default_context(cafile=secure[0]) if secure else None,
        token=secure[1] if secure else None,
        connect_timeout=PATIENCE,
        reconnect_time_wait=PAUSE,
        error_cb=note_error,
    )


async def subscribe(client: Client, pattern: str, queue: str = "") -> Subscription:
    subscription = await client.subscribe(pattern, queue)
    # The first ping can overtake commands that the client has buffered.
    await client.flush(PATIENCE)
    await client.flush(PATIENCE)
    return subscription


async def wildcards(near: Client, far: Client) -> None:
    one, rest = await subscribe(far, "w.*.x"), await subscribe(far, "w.>")
    subjects = ["w.a", "w.a.b.x", "w.a.x"]
    for subject in subjects:
        await near.publish(subject, subject.encode())
    assert (await one.next_msg(PATIENCE)).data == b"w.a.x"
    assert [(await rest.next_msg(PATIENCE)).subject for _ in subjects] == subjects


async def headers_and_keys(near: Client, middle: Client, far: Client) -> None:
    subscription = await subscribe(far, "keyed")
    headers = {"Colour": "deep blue", "Nats-Msg-Id": "7"}
    await near.publish("keyed", b"first", headers=headers)
    assert (await subscription.next_msg(PATIENCE)).headers == headers
    await middle.publish("keyed", b"again", headers=headers)
    await middle.publish("keyed", b"last")
    assert (await subscription.next_msg(PATIENCE)).data == b"last"


async def keyed_requests(clients: list[Client]) -> None:
    """Responders copy a request's headers, and a retry has the same key."""

    async def echo(request: Msg) -> None:
        await request.respond(b"here")

    for client in clients:
        await client.subscribe("roll.call", cb=echo)
        await subscribe(client, "unused")
    headers = {"Nats-Msg-Id": "7"}
    for inbox in ("_INBOX.roll", "own.prefix"):
        answers = await subscribe(clients[0], inbox)
        for _ in range(2):
            await clients[0].publish("roll.call", reply=inbox, headers=headers)
            for _ in clients:
                assert (await answers.next_msg(PATIENCE)).headers == headers


async def large_request(near: Client, far: Client) -> None:
    service = await subscribe(far, "reverse")
    question = (bytes(range(251)) * 5000)[: 1 << 20]
    answer = asyncio.create_task(near.request("reverse", question, PATIENCE))
    request: Msg = await service.next_msg(PATIENCE)
    await request.respond(request.data[::-1])
    assert (await answer).data == question[::-1]


async def services(near: Client, others: list[Client]) -> None:
    """Two instances on other relays share the requests, and both are discovered."""

    async def double(request: Request) -> None:
        await request.respond(request.data * 2)

    instances = []
    for client in others:
        service = await nats.micro.add_service(client, name="maths", version="1.0.0")
        await service.add_endpoint(name="double", handler=double)
        await subscribe(client, "unused")
        instances.append(service)
    count = 0
    while not all(each.stats().endpoints[0].num_requests for each in instances):
        assert (await near.request("double", b"ab", PATIENCE)).data == b"abab"
        count += 1
    pongs = await subscribe(near, "pongs")
    await near.publish("$SRV.PING.maths", reply="pongs")
    assert len({(await pongs.next_msg(PATIENCE)).data for _ in instances}) == 2
    assert sum(each.stats().endpoints[0].num_requests for each in instances) == count
    for service in instances:
        await service.stop()
    try:
        await near.request("treble", b"ab", PATIENCE)
    except NoRespondersError:
        return
    raise AssertionError("a request that nobody heard was answered")


async def refusals(client: Client) -> None:
    try:
        await client.jetstream(timeout=PATIENCE).account_info()
    except ServiceUnavailableError as error:
        assert "JetStream not enabled" in str(error)
    else:
        raise AssertionError("JetStream was not refused")


async def mistakes(client: Client) -> None:
    subscription = await subscribe(client, "user.>")
    errors.clear()
    for subject in ("user.", "user..b", "user.*"):
        await client.publish(subject, b"typo")
    await client.publish("user.a", b"long", headers={"Nats-Msg-Id": "k" * 1100})
    await client.publish("user.a", b"right")
    assert (await subscription.next_msg(PATIENCE)).data == b"right"
    assert len(errors) == 4 and client.stats["reconnects"] == 0, errors


async def slow_consumer(client: Client) -> None:
    await subscribe(client, "flood")
    back = await subscribe(client, "back")
    print("pause the client", flush=True)
    await back.next_msg(PATIENCE)
    assert client.stats["reconnects"] == 1


async def failover(near: Client, far: Client) -> None:
    subscription = await subscribe(near, "after")
    print("kill the first node", flush=True)
    while near.stats["reconnects"] == 0:
        await asyncio.sleep(PAUSE)
    while subscription.pending_msgs == 0:
        await far.publish("after", b"hello")
        await asyncio.sleep(PAUSE)


async def main(addresses: list[str], secure: list[str]) -> None:
    if len(addresses) == 1:
        return await slow_consumer(await connect(addresses[0], secure))
    near, middle, far = [await connect(address, secure) for address in addresses]
    await wildcards(near, far)
    await headers_and_keys(near, middle, far)
    await keyed_requests([near, middle, far])
    await large_request(near, far)
    await asyncio.wait_for(services(near, [middle, far]), PATIENCE)
    await refusals(middle)
    await mistakes(middle)
    await asyncio.wait_for(failover(near, far), PATIENCE)
    for client in (near, middle, far):
        # Under TLS this waits for the server's closing alert, or for 30 s without one.
        await asyncio.wait_for(client.close(), 20)


asyncio.run(main(sys.argv[1:4], sys.argv[4:]))
