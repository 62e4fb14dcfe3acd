// Drives a three-node cluster with nats.js. tests/nats/clients.rs describes the scenario.
"use strict";

const assert = require("node:assert/strict");
const { setTimeout: sleep } = require("node:timers/promises");
const nats = require("@nats-io/transport-node");
// Version 2 has the service API built in.
const nats2 = require("nats");

const PATIENCE = 60_000;
const PAUSE = 50;

function connect(address, [caFile, token], library = nats) {
  const secure = caFile ? { tls: { caFile }, token } : {};
  return library.connect({ servers: address, reconnectTimeWait: PAUSE, ...secure });
}

// Returns a function that waits for the next message.
async function subscribe(client, pattern, options) {
  const messages = client.subscribe(pattern, options)[Symbol.asyncIterator]();
  await client.flush();
  return async () => (await messages.next()).value;
}

async function wildcards(near, far) {
  const [one, rest] = [await subscribe(far, "w.*.x"), await subscribe(far, "w.>")];
  const subjects = ["w.a", "w.a.b.x", "w.a.x"];
  subjects.forEach((subject) => near.publish(subject, subject));
  assert.equal((await one()).string(), "w.a.x");
  for (const subject of subjects) {
    assert.equal((await rest()).subject, subject);
  }
}

async function headersAndKeys(near, middle, far) {
  const next = await subscribe(far, "keyed");
  const headers = nats.headers();
  headers.set("Colour", "deep blue");
  headers.set("Nats-Msg-Id", "7");
  near.publish("keyed", "first", { headers });
  assert.ok((await next()).headers.equals(headers));
  middle.publish("keyed", "again", { headers });
  middle.publish("keyed", "last");
  assert.equal((await next()).string(), "last");
}

async function largeRequest(near, far) {
  const next = await subscribe(far, "reverse");
  const question = Uint8Array.from({ length: 1 << 20 }, (_, at) => at % 251);
  const reversed = (bytes) => Buffer.from(bytes).reverse();
  const answer = near.request("reverse", question, { timeout: PATIENCE });
  const request = await next();
  request.respond(reversed(request.data));
  assert.ok(reversed(question).equals((await answer).data));
}

// Two instances on other relays share the requests, and both are discovered.
async function services(addresses, secure) {
  const clients = await Promise.all(addresses.map((address) => connect(address, secure, nats2)));
  const [near, ...others] = clients;
  const [counts, instances] = [[0, 0], []];
  for (const [index, client] of others.entries()) {
    const service = await client.services.add({ name: "maths", version: "1.0.0" });
    service.addEndpoint("double", (_, request) => {
      counts[index] += 1;
      request.respond(request.string().repeat(2));
    });
    await client.flush();
    instances.push(service);
  }
  let count = 0;
  for (; counts.includes(0); count += 1) {
    assert.equal((await near.request("double", "ab", { timeout: PATIENCE })).string(), "abab");
  }
  const finder = near.services.client({ strategy: "count", maxMessages: 2, maxWait: PATIENCE });
  let counted = 0;
  for await (const stats of await finder.stats("maths")) {
    counted += stats.endpoints[0].num_requests;
  }
  assert.equal(counted, count);
  await Promise.all(instances.map((service) => service.stop()));
  await assert.rejects(near.request("treble", "ab", { timeout: PATIENCE }), { code: "503" });
  await Promise.all(clients.map((client) => client.close()));
}

async function mistakes(client) {
  const next = await subscribe(client, "user.>");
  ["user.", "user..b", "user.*"].forEach((subject) => client.publish(subject, "typo"));
  const headers = nats.headers();
  headers.set("Nats-Msg-Id", "k".repeat(1100));
  client.publish("user.a", "long", { headers });
  client.publish("user.a", "right");
  assert.equal((await next()).string(), "right");
}

async function slowConsumer(client) {
  await subscribe(client, "flood");
  const back = await subscribe(client, "back");
  console.log("pause the client");
  assert.equal((await back()).subject, "back");
  await client.close();
}

async function failover(near, far) {
  const subscription = near.subscribe("after");
  await near.flush();
  const first = near.info.server_id;
  console.log("kill the first node");
  // There is no `info` between connections.
  while ((near.info?.server_id ?? first) === first) {
    await sleep(PAUSE);
  }
  while (subscription.getReceived() === 0) {
    far.publish("after", "hello");
    await sleep(PAUSE);
  }
}

async function main(addresses, secure) {
  setTimeout(() => assert.fail("the scenario timed out"), PATIENCE).unref();
  const clients = await Promise.all(addresses.map((address) => connect(address, secure)));
  const [near, middle, far] = clients;
  if (clients.length === 1) {
    return slowConsumer(near);
  }
  await wildcards(near, far);
  await headersAndKeys(near, middle, far);
  await largeRequest(near, far);
  await services(addresses, secure);
  await assert.rejects(near.request("void", "", { timeout: PATIENCE }), /no responders/);
  await mistakes(middle);
  await failover(near, far);
  await Promise.all(clients.map((client) => client.close()));
}

main(process.argv.slice(2, 5), process.argv.slice(5));
