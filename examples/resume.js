// Reads a subject from a cursor with nats.js. Run it as: resume.js SERVER SUBJECT COUNT [CURSOR]
"use strict";

const { connect, createInbox } = require("@nats-io/transport-node");

const WINDOW = 100_000; // The most messages that may wait in this process.

// Yields each batch of messages and gap notices, with the cursor that follows it.
async function* resume(client, subject, { cursor, since } = {}) {
  let inbox;
  (async () => {
    for await (const status of client.status()) if (status.type === "reconnect") inbox?.unsubscribe();
  })();
  while (!client.isClosed()) {
    inbox = client.subscribe(createInbox());
    const request = JSON.stringify({ subject, cursor, since, max: WINDOW });
    client.publish("$BRUIT.resume", request, { reply: inbox.getSubject() });
    let [left, batch] = [WINDOW, []];
    try {
      for await (const message of inbox) {
        if (["$BRUIT.refused", inbox.getSubject()].includes(message.subject)) {
          throw new Error(message.string() || "the server cannot resume");
        } else if (message.subject === "$BRUIT.cursor") {
          cursor = message.string();
          yield [batch, cursor];
          batch = [];
          if (left <= 0) break;
        } else {
          batch.push(message);
          left -= message.subject !== "$BRUIT.gap";
        }
      }
    } finally {
      inbox.unsubscribe();
    }
  }
}

async function main(servers, subject, count, cursor) {
  const client = await connect({ servers });
  for await (const [batch, after] of resume(client, subject, { cursor })) {
    for (const message of batch) console.log(message.subject, message.string());
    console.log("cursor", after);
    if ((count -= batch.length) <= 0) break;
  }
  await client.close();
}

module.exports = { resume };
if (require.main === module) main(...process.argv.slice(2));
