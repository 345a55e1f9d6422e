// Reserve an estimate and a slot, do the work, then settle. Node 20 or later; no packages.
//   node caller.mjs key-1 "Tell me a story"
import { randomUUID } from "node:crypto";

const url = process.env.SHARDGATE_URL ?? "http://127.0.0.1:8080";
const token = process.env.SHARDGATE_SERVE_TOKEN;
const RENEW_MS = 20_000; // a third of the cap's hold_seconds

async function post(route, body) {
  const response = await fetch(`${url}/v1/${route}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: JSON.stringify(body),
  });
  const answer = await response.json();
  if (response.ok) return answer;
  const retry = response.headers.get("Retry-After");
  throw new Error(`${response.status}: ${answer.detail}${retry ? ` Retry in ${retry} s.` : ""}`);
}

async function metered(entityId, estimate, work) {
  const lease = { entity_id: entityId, lease_id: randomUUID() };
  const consume = { tokens: estimate, streams: 1 };
  const admitted = await post("acquire", { ...lease, resource: "llm", consume });
  if (admitted.degraded) { // by --on-unavailable, so there may be no lease to settle
    await work();
    return admitted;
  }
  const renewal = setInterval(() => post("renew", lease).catch(console.error), RENEW_MS);
  try {
    return await post("settle", { ...lease, amounts: { tokens: await work() } });
  } finally {
    clearInterval(renewal);
    await post("finish", lease);
  }
}

const [entityId, prompt] = process.argv.slice(2);
try {
  const { limits } = await metered(entityId, 500, async () => prompt.split(" ").length);
  console.log(`${limits.tokens?.available ?? "unknown"} tokens left`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
