// Logs in with nats.js in each way. tests/nats/logins.rs gives it a directory, an address and a seed.
"use strict";

const assert = require("node:assert/strict");
const nats = require("@nats-io/transport-node");

async function main(directory, servers, seed) {
  const showing = (name) => ({
    caFile: `${directory}/root.crt`,
    certFile: `${directory}/${name}.crt`,
    keyFile: `${directory}/${name}.key`,
    handshakeFirst: true,
  });
  const connect = (options) =>
    nats.connect({ servers, tls: showing("stranger"), reconnect: false, ...options });
  const bytes = new TextEncoder().encode(seed);
  const logins = {
    mapped: { tls: showing("mapped") },
    hashed: { user: "hashed", pass: "hunter2" },
    keyed: { authenticator: nats.nkeyAuthenticator(bytes) },
  };
  for (const [user, options] of Object.entries(logins)) {
    const client = await connect(options);
    // Each user may publish on its own name only.
    const echo = client.subscribe(">", { max: 1 });
    Object.keys(logins).forEach((name) => client.publish(name, name));
    for await (const message of echo) {
      assert.equal(message.subject, user);
    }
    assert.equal(echo.getReceived(), 1);
    await client.close();
  }
  await assert.rejects(connect({}), /Authorization Violation/i);
  await assert.rejects(connect({ authenticator: nats.jwtAuthenticator("e30.e30.x", bytes) }), /JWT/i);
}

main(...process.argv.slice(2));
