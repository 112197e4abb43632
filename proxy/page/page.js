// Whatever a server, a model or a client wrote goes in as a text node. Nothing here parses HTML.

const POLL_MS = 1000, LATELY_S = 30;
const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");
const count = (value) => Math.round(value).toLocaleString("en");
const time = (ms) => (ms === null ? "–" : ms >= 1000 ? `${+(ms / 1000).toPrecision(3)} s` : `${+ms.toPrecision(3)} ms`);
let key = "", asking = null;

function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function bar(className, parts) {
  const segments = parts.filter(([, share]) => share > 0).map(([name, share]) => {
    const segment = make("i", name);
    segment.style.width = `${100 * share}%`;
    return segment;
  });
  return make("div", `bar ${className}`, ...segments);
}

// Paths are relative, so that the page works under a reverse proxy's prefix.
async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `The server answered ${response.status}.`), { status: response.status });
}

function showFigures(cluster, activity) {
  const lately = activity.history.filter((point) => point.at > activity.now - LATELY_S);
  const total = (name) => sum(lately.map((point) => point[name]));
  const done = activity.requests.filter((r) => r.ended_at > activity.now - LATELY_S && r.outcome !== "cancelled");
  const figures = {
    "requests in flight": count(cluster.in_flight),
    "waiting in queues": count(sum(Object.values(activity.pools).map((pool) => pool.waiting))),
    "output tokens/s": count(total("output_tokens") / (activity.tick_s * lately.length || 1)),
    "prompt tokens/s": count(total("prompt_tokens") / (activity.tick_s * lately.length || 1)),
    "prefix cache hit rate": percent(total("cached_tokens") / total("prompt_tokens")),
    "meet the targets": percent(done.filter((r) => r.outcome === "met").length / done.length),
  };
  $("figures").replaceChildren(...Object.entries(figures).map(([name, value]) => make("div", "card dim", make("b", "", value), name)));
}

function workerRow(worker) {
  const usage = worker.blocks_held / worker.blocks_total, state = make("td", worker.state === "ready" ? "" : "trouble", worker.state);
  const transport = worker.transport + (worker.transport_reason ? ` (${worker.transport_reason})` : "");
  state.title = worker.mismatch ?? `${worker.device}, ${worker.kernels} kernels, ${transport}, at ${worker.address}`;
  const counts = [worker.running, worker.waiting - worker.receiving].map((value) => make("td", "n", count(value)));
  const link = worker.received_bytes_s ? `${(worker.received_bytes_s / 1e9).toPrecision(2)} GB/s` : "–";
  const kv = [make("td", "n", percent(usage)), make("td", "", bar("gauge", [["", usage]]))];
  return make("tr", "", make("td", "", worker.id), state, ...counts, ...kv, make("td", "n", link));
}

function showPools(cluster, activity) {
  const cards = ["prefill", "decode", "unified"].flatMap((role) => {
    const workers = cluster.workers.filter((worker) => worker.role === role), pool = activity.pools[role];
    if (!workers.length) return [];
    const facts = [`${pool?.workers ?? 0} ready`];
    if (role in cluster.recommended) facts.push(`${cluster.recommended[role]} recommended`);
    if (pool) facts.push(pool.load === null ? `${percent(pool.busy)} busy` : `at ${percent(pool.load)} of capacity`);
    const names = [["worker"], ["state"], ["running", "n"], ["waiting", "n"], ["KV", "n"], [""], ["KV in", "n"]];
    const head = make("tr", "", ...names.map(([name, className = ""]) => make("th", className, name)));
    const table = make("div", "scroll", make("table", "", head, ...workers.map(workerRow)));
    const title = make("h2", "", `${role} `, make("span", "dim", facts.join(" · ")));
    return [make("div", `card ${role} ${cluster.bottleneck.cause === role ? "limit" : ""}`, title, table)];
  });
  const scrolled = [...$("pools").querySelectorAll(".scroll")].map((box) => box.scrollTop);
  $("pools").replaceChildren(...cards);
  $("pools").querySelectorAll(".scroll").forEach((box, index) => (box.scrollTop = scrolled[index] ?? 0));
}

function showChart(name, target, { history, now }) {
  const { width, height } = $(name).getBoundingClientRect(), left = 52, bottom = height - 18;
  const points = history.filter((point) => point[`${name}_p50_ms`] !== null);
  const span = 60 * Math.max(1, Math.ceil((now - (history[0]?.at ?? now)) / 60 - 0.05));
  const highest = Math.max(1, ...points.map((point) => point[`${name}_p95_ms`]));
  const wanted = target < 4 * highest ? Math.max(highest, target) : highest, unit = 10 ** Math.floor(Math.log10(wanted));
  const top = unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= wanted);
  const x = (at) => left + (width - left - 2) * Math.max(0, 1 - (now - at) / span), y = (ms) => bottom - ((bottom - 8) * ms) / top;
  const across = (ms, more) => shape("line", { x1: left, x2: width, y1: y(ms), y2: y(ms), ...more });
  const marks = [0, top / 2, top].flatMap((ms) => [across(ms), shape("text", { x: left - 6, y: y(ms) + 4, "text-anchor": "end" }, time(ms))]);
  marks.push(shape("text", { x: left, y: height - 3 }, `${span / 60} min ago`), shape("text", { x: width, y: height - 3, "text-anchor": "end" }, "now"));
  if (target <= top) marks.push(across(target, { class: "target" }));
  for (const [field, className] of [[`${name}_p95_ms`, "p95"], [`${name}_p50_ms`, "median"]]) {
    // A pause breaks the line, and a point that stands alone is a dot.
    const steps = points.map((p, i) => `${i && p.at - points[i - 1].at < 15 ? "L" : "M"}${x(p.at)},${y(p[field])}h0.01`);
    marks.push(shape("path", { class: className, d: steps.join("") }));
  }
  $(name).replaceChildren(...marks);
}

function showRequests(requests) {
  const longest = Math.max(...requests.map((request) => sum(Object.values(request.stages_ms))));
  const rows = requests.map((request) => {
    const stages = Object.entries(request.stages_ms), moved = request.migrations ? `, moved ${request.migrations}×` : "";
    const numbers = [request.prompt_tokens, request.cached_tokens, request.output_tokens].map(count);
    numbers.push(time(request.ttft_ms), time(request.tpot_ms || null));
    const cells = [make("td", "", request.id), make("td", request.outcome, request.outcome + moved), ...numbers.map((n) => make("td", "n", n))];
    const row = make("tr", "", ...cells, make("td", "", bar("", stages.map(([stage, ms]) => [stage, ms / longest]))));
    const way = [request.prefill_worker, request.decode_worker].filter(Boolean).join(" → ");
    row.title = [request.id, way, ...stages.map(([stage, ms]) => `${stage}: ${time(ms)}`)].join("\n");
    return row;
  });
  $("requests").replaceChildren(...rows);
}

function say(text, bad, stale) {
  if ($("verdict").textContent !== text) $("verdict").textContent = text;
  $("verdict").classList.toggle("bad", bad);
  $("live").classList.toggle("stale", stale);
}

async function refresh() {
  try {
    const read = async (path) => (await call(path, { signal: AbortSignal.timeout(10000) })).json();
    const [cluster, activity] = await Promise.all([read("cluster"), read("cluster/activity")]);
    $("unlock").hidden = true;
    $("model").textContent = activity.model ?? "";
    say(cluster.bottleneck.text, cluster.bottleneck.cause !== "none", false);
    showFigures(cluster, activity);
    showPools(cluster, activity);
    showChart("ttft", activity.targets.ttft_ms, activity);
    showChart("itl", activity.targets.tpot_ms, activity);
    showRequests(activity.requests);
  } catch (error) {
    const locked = [401, 403].includes(error.status);
    if (locked) $("unlock").hidden = false;
    const lockedText = key ? error.message : "This server has keys. Enter the admin key above.";
    say(locked ? lockedText : `The proxy does not answer (${error.message}).`, true, true);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

async function ask(text, signal) {
  const post = (path, fields) => call(path, { method: "POST", signal, body: JSON.stringify({ ...fields, stream: true, max_tokens: 256 }) });
  const sentAt = performance.now();
  const response = await post("v1/chat/completions", { messages: [{ role: "user", content: text }] }).catch((error) => {
    if (error.status === 400) return post("v1/completions", { prompt: text }); // a base model has no chat template
    throw error;
  });
  let firstAt;
  for await (const { error, choices, baton } of events(response)) {
    if (error) throw new Error(error.message);
    firstAt ??= performance.now();
    $("answer").append(choices[0].text ?? (choices[0].delta.reasoning_content ?? "") + (choices[0].delta.content ?? ""));
    if (!baton) continue;
    const stages = ["queue", "prefill", "handoff", "decode"].map((stage) => `${stage} ${time(baton[`${stage}_ms`])}`);
    const way = [baton.prefill_worker, baton.decode_worker].filter(Boolean).join(" → ");
    return [`TTFT ${time(firstAt - sentAt)}`, ...stages, way].join(" · ");
  }
  throw new Error("The answer was cut off.");
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (asking) return asking.abort();
  asking = new AbortController();
  $("answer").textContent = $("route").textContent = "";
  $("send").textContent = "Stop";
  $("route").textContent = await ask($("prompt").value, asking.signal).catch((error) => (asking.signal.aborted ? "Stopped." : error.message));
  $("send").textContent = "Send";
  asking = null;
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!asking) $("ask").requestSubmit();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim().replace(/[^!-~]/g, "?"); // it is kept in this page's memory alone
  refresh();
};
for (const legend of document.querySelectorAll(".legend")) {
  legend.append(...legend.dataset.keys.split(" ").map((name) => make("span", name, name)));
}
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
