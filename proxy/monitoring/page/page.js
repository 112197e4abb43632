// Whatever a server, a model or a client wrote goes in as a text node. Nothing here parses HTML.

const POLL_MS = 1000, LATELY_S = 30;
const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");
const count = (value) => Math.round(value).toLocaleString("en");
const time = (ms) => (ms === null ? "–" : ms >= 1000 ? `${+(ms / 1000).toPrecision(3)} s` : `${+ms.toPrecision(3)} ms`);
const STAGES = ["proxy", "queue", "prefill", "handoff", "decode"];
const FAULTS = ["lost", "unreachable", "stalled", "mismatched"]; // of events, and of workers' states
const REFUSALS = {
  400: "The request is not valid.",
  401: "It had no key, or a wrong one.",
  403: "Its key or its origin is not allowed.",
  404: "It named a model that is not served.",
  413: "Its body is too large.",
  429: "The proxy or the workers were full.",
  503: "No worker could take it, or the proxy was stopping.",
};
const DRAW_MS = 100;
const RAW_TOKENS = 256; // a base model seldom stops of itself
const opened = new Set(); // the keys of the rows whose details are shown
let undrawnText = "";
let drawTimer = null;
let key = "", asking = null, following = false, shownRequests = [], lastSeen = null;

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

function keyed(name, node) {
  node.dataset.key = name;
  return node;
}

// Makes `parent` hold what `wanted` describes, changing only what differs. A node that stays keeps its scroll position,
// its focus and its selected text. Nodes are matched by their key, and otherwise in order.
function patch(parent, wanted) {
  const spare = [...parent.childNodes];
  const nodes = wanted.map((fresh) => {
    const at = spare.findIndex((old) => old.nodeName === fresh.nodeName && old.dataset?.key === fresh.dataset?.key);
    return at < 0 ? fresh : update(spare.splice(at, 1)[0], fresh);
  });
  for (const old of spare) old.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    let same = 0;
    while (same < old.length && old.data[same] === fresh.data[same]) same++;
    if (old.data !== fresh.data) old.replaceData(same, old.length - same, fresh.data.slice(same));
    return old;
  }
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value; // the page's policy forbids setting it as an attribute
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
  return old;
}

function setText(id, text) {
  patch($(id), [new Text(text)]);
}

// A row that opens by a click, a touch or the keyboard, and the row of its details if it is open.
function openingRows(rowKey, name, cells, details) {
  const button = make("button", "");
  button.setAttribute("aria-label", `Details of ${name}`);
  button.setAttribute("aria-expanded", opened.has(rowKey));
  const row = keyed(rowKey, make("tr", "opens", make("td", "name", button, name), ...cells));
  if (!opened.has(rowKey)) return [row];
  const cell = make("td", "", make("div", "", details.filter(Boolean).join("\n")));
  cell.colSpan = cells.length + 1;
  return [row, keyed(`${rowKey} details`, make("tr", "details", cell))];
}

// Paths are relative, so that the page works under a reverse proxy's prefix.
async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw refusal(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

function refusal(message, status) {
  return Object.assign(new Error(message), { status });
}

function wantsKey(error) {
  return error.status === 401 || (error.status === 403 && key !== "");
}

function explain(error) {
  if (!error.status) return `The proxy does not answer. Check that Baton is running, and that ${location.host} can be reached.`;
  if (!wantsKey(error) || key) return error.message;
  const which = error.message.includes("admin key") ? "the admin key" : "an API key";
  return `This server has keys. Enter ${which} at the top of this page.`;
}

function showFigures(cluster, activity) {
  const lately = activity.history.filter((point) => point.at > activity.now - LATELY_S);
  const total = (name) => sum(lately.map((point) => point[name]));
  const seconds = activity.tick_s * lately.length || 1;
  const { met, requests } = cluster.bottleneck; // the requests that the banner speaks of
  const targets = `TTFT ${time(activity.targets.ttft_ms)}, TPOT ${time(activity.targets.tpot_ms)}`;
  const figures = [
    [count(cluster.in_flight), "requests in flight"],
    [count(sum(Object.values(activity.pools).map((pool) => pool.waiting))), "waiting in queues"],
    [count(total("output_tokens") / seconds), "output tokens/s"],
    [count(total("prompt_tokens") / seconds), "prompt tokens/s"],
    [percent(total("cached_tokens") / total("prompt_tokens")), "prefix cache hit rate"],
    [percent(met / requests), `${requests ? `of ${count(requests)} ` : ""}meet the targets: ${targets}`],
  ];
  patch($("figures"), figures.map(([value, name]) => make("div", "card dim", make("b", "", value), name)));
}

function workerRows(worker) {
  const usage = worker.blocks_held / worker.blocks_total;
  const link = worker.received_bytes_s ? `${(worker.received_bytes_s / 1e9).toPrecision(2)} GB/s` : "–";
  const cells = [
    make("td", FAULTS.includes(worker.state) ? "trouble" : "", worker.state),
    make("td", "n", count(worker.running)),
    make("td", "n", count(worker.waiting - worker.receiving)),
    make("td", "n", percent(usage)),
    make("td", "", bar("gauge", [["", usage]])),
    make("td", "n", link),
  ];
  const transport = worker.transport + (worker.transport_reason ? ` (${worker.transport_reason})` : "");
  const details = [`${worker.id} at ${worker.address}`, `${worker.device}, ${worker.kernels} kernels, ${transport}`];
  return openingRows(`worker ${worker.id}`, worker.id, cells, details);
}

function whyIdle(worker) {
  const why = [worker.mismatch && `Its ${worker.mismatch}.`, worker.unreachable, worker.fix].filter(Boolean);
  if (!why.length) return [];
  const text = `${worker.id} gets no requests. ${why.join(" ")}`;
  return [keyed(worker.id, make("p", FAULTS.includes(worker.state) ? "trouble" : "dim", text))];
}

function showPools(cluster, activity) {
  const cards = ["prefill", "decode", "unified"].flatMap((role) => {
    const workers = cluster.workers.filter((worker) => worker.role === role);
    if (!workers.length && !cluster.bottleneck.add.includes(role)) return [];
    const pool = activity.pools[role];
    const facts = [`${pool?.workers ?? 0} ready`];
    if (role in cluster.recommended) facts.push(`${cluster.recommended[role]} recommended`);
    if (pool) facts.push(pool.load === null ? `${percent(pool.busy)} busy` : `at ${percent(pool.load)} of capacity`);
    const names = [["worker"], ["state"], ["running", "n"], ["waiting", "n"], ["KV", "n"], [""], ["KV in", "n"]];
    const head = make("tr", "", ...names.map(([name, className = ""]) => make("th", className, name)));
    const table = make("div", "scroll", make("table", "", head, ...workers.flatMap(workerRows)));
    const title = make("h2", "", `${role} `, make("span", "dim", facts.join(" · ")));
    const isLimit = cluster.bottleneck.cause === role && cluster.bottleneck.level === "problem";
    return [keyed(role, make("div", `card ${role}${isLimit ? " limit" : ""}`, title, table, ...workers.flatMap(whyIdle)))];
  });
  patch($("pools"), cards);
}

function showEvents(events) {
  const items = events.map((event) => {
    const at = make("time", "", new Date(1000 * event.time).toLocaleTimeString());
    return keyed(`${event.time} ${event.worker}`, make("li", FAULTS.includes(event.kind) ? "trouble" : "", at, event.text));
  });
  $("history").hidden = !items.length;
  patch($("events"), items.reverse());
}

function showLegend(id, labels) {
  patch($(id), Object.entries(labels).map(([className, label]) => make("span", className, label)));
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
  patch($(name), marks);
  showLegend(`${name}-legend`, { median: "median", p95: "p95", target: `target ${time(target)}` });
}

function way({ prefill_worker, decode_worker, migrations }) {
  const workers = [prefill_worker, decode_worker].filter(Boolean).join(" → ");
  if (!migrations) return workers;
  return `${workers}, after it moved ${migrations > 1 ? `${migrations} times ` : ""}from a worker that was lost or drained`;
}

function requestKey(request) {
  return `request ${request.id} ${request.ended_at}`; // a client may use an id twice
}

function requestRows(request, longestMs) {
  const stages = Object.entries(request.stages_ms);
  const outcome = [request.outcome, request.status, request.migrations && `(moved ${request.migrations}×)`];
  const counts = [request.prompt_tokens, request.cached_tokens, request.output_tokens];
  const numbers = [...counts.map((n) => (request.prompt_tokens ? count(n) : "–")), time(request.ttft_ms), time(request.tpot_ms || null)];
  const cells = [
    make("td", request.outcome, outcome.filter(Boolean).join(" ")),
    ...numbers.map((number) => make("td", "n", number)),
    make("td", "", bar("", stages.map(([stage, ms]) => [stage, ms / longestMs]))),
  ];
  const details = [
    `${request.id}, ended at ${new Date(1000 * request.ended_at).toLocaleTimeString()}`,
    REFUSALS[request.status],
    way(request),
    stages.map(([stage, ms]) => `${stage} ${time(ms)}`).join(" · "),
  ];
  return openingRows(requestKey(request), request.id, cells, details);
}

function showRequests(latest) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode($("requests"), true);
  const paused = shownRequests.some((request) => isSelected || opened.has(requestKey(request)));
  if (!paused) shownRequests = latest;
  $("paused").hidden = !paused;
  const longestMs = Math.max(...shownRequests.map((request) => sum(Object.values(request.stages_ms))));
  patch($("requests"), shownRequests.flatMap((request) => requestRows(request, longestMs)));
}

function show({ cluster, activity }) {
  setText("model", activity.model ?? "");
  $("random").hidden = !cluster.random_weights;
  showFigures(cluster, activity);
  showPools(cluster, activity);
  showEvents(cluster.events);
  showChart("ttft", activity.targets.ttft_ms, activity);
  showChart("itl", activity.targets.tpot_ms, activity);
  showRequests(activity.requests);
}

function say(text, level, stale) {
  setText("verdict", text);
  $("verdict").className = `banner ${level}`;
  $("live").classList.toggle("stale", stale);
}

async function refresh() {
  const read = async (path) => (await call(path, { signal: AbortSignal.timeout(10000) })).json();
  try {
    const [cluster, activity] = await Promise.all([read("cluster"), read("cluster/activity")]);
    lastSeen = { cluster, activity };
  } catch (error) {
    if (wantsKey(error)) $("unlock").hidden = false;
    say(explain(error), wantsKey(error) && !key ? "locked" : "problem", true);
    return;
  }
  $("unlock").hidden = true;
  say(lastSeen.cluster.bottleneck.text, lastSeen.cluster.bottleneck.level, false);
  show(lastSeen);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

// Keeps the end of the answer in the window, until the reader scrolls elsewhere.
function follow() {
  if (!following) return;
  $("answer").scrollTop = $("answer").scrollHeight;
  $("ask").scrollIntoView({ block: "end" });
}

// Tokens can come faster than a long answer can be laid out, so they are drawn in batches.
function queueText(text) {
  undrawnText += text;
  drawTimer ??= setTimeout(drawText, DRAW_MS);
}

function drawText() {
  clearTimeout(drawTimer);
  drawTimer = null;
  $("answer").append(undrawnText);
  undrawnText = "";
  follow();
}

function notify(text) {
  $("notice").append(`${text} `);
}

async function send(text, signal) {
  const streamed = { stream: true, stream_options: { include_usage: true } };
  const post = (path, fields) => call(path, { method: "POST", signal, body: JSON.stringify({ ...fields, ...streamed }) });
  try {
    return await post("v1/chat/completions", { messages: [{ role: "user", content: text }] });
  } catch (error) {
    if (error.status !== 400 || !error.message.includes("no chat template")) throw error;
    notify("This model has no chat template, so it continues your text.");
    return post("v1/completions", { prompt: text, max_tokens: RAW_TOKENS });
  }
}

async function ask(text, signal) {
  const sentAt = performance.now();
  const response = await send(text, signal);
  const id = `Request ${response.headers.get("x-request-id")}`;
  $("route").textContent = id;
  let firstAt, finishReason;
  for await (const { error, choices, usage, baton } of events(response)) {
    if (error) throw refusal(error.message, 500);
    firstAt ??= performance.now();
    for (const { text, delta, finish_reason } of choices) {
      queueText(text ?? (delta.reasoning_content ?? "") + (delta.content ?? ""));
      finishReason = finish_reason;
    }
    if (!baton) continue;
    if (finishReason === "length") notify(`The answer was cut at its limit of ${count(usage.completion_tokens)} tokens.`);
    const stages = STAGES.slice(1).map((stage) => `${stage} ${time(baton[`${stage}_ms`])}`);
    $("route").textContent = [id, `TTFT ${time(firstAt - sentAt)}`, ...stages, way(baton)].join(" · ");
    return;
  }
  throw refusal("The connection closed before the answer's end.", 500);
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (asking) return asking.abort();
  asking = new AbortController();
  following = true;
  for (const id of ["answer", "notice", "route"]) $(id).textContent = "";
  $("send").textContent = "Stop";
  $("send").formNoValidate = true; // or an empty box would block it
  try {
    await ask($("prompt").value, asking.signal);
  } catch (error) {
    if (wantsKey(error)) $("unlock").hidden = false;
    notify(asking.signal.aborted ? "Stopped." : explain(error));
  }
  drawText();
  $("send").textContent = "Send";
  $("send").formNoValidate = false;
  asking = null;
};
for (const name of ["wheel", "touchmove", "pointerdown"]) addEventListener(name, () => (following = false), { passive: true });
addEventListener("keydown", (event) => {
  if (["PageUp", "ArrowUp", "Home", "Tab"].includes(event.key)) following = false;
});
$("live").onclick = (event) => {
  const rowKey = event.target.closest(".opens")?.dataset.key;
  const isSelecting = !getSelection().isCollapsed && !event.target.closest("button");
  if (!rowKey || isSelecting) return;
  if (!opened.delete(rowKey)) opened.add(rowKey);
  show(lastSeen);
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
showLegend("stage-legend", Object.fromEntries(STAGES.map((stage) => [stage, stage])));
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
