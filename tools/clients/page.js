// A page that answers requests over WebSocket. tests/nats/browser.rs bundles and serves it.
import { wsconnect } from "@nats-io/nats-core";

const query = new URLSearchParams(location.search);
const client = await wsconnect({ servers: query.get("server"), token: query.get("token") });
const questions = client.subscribe("page.reverse");
client.publish("page.ready", navigator.userAgent);
for await (const question of questions) {
  question.respond(question.data.slice().reverse());
}
