// Polls /dashboard/data, draws it, and asks for the API key if that is refused. A tenant gets only the chat.

const POLL_MS = 2000, POLL_TIMEOUT_MS = 8000, STALE_S = 5;
const GONE_SHOWN_S = 30; // for which a replica that has left stays in the list
const BARS = 60;

const lastSeen = new Map(); // by replica
let freshAt = null, pollFailed = false, pollTimer = null;

function describeSize({replicas: {length}, min_replicas: min, max_replicas: max}) {
  if (min < max) return `${length} ready, scales from ${min} to ${max}`;
  return length === min ? `${length} ready` : `${length} ready, ${min} wanted`;
}

function replicaCard({blocks, host_blocks: host, store, ...replica}, blockSize) {
  const tokens = (count) => number(count * blockSize);
  const legend = (colour, text) => element("span", element(`span.key.${colour}`), text);
  return keyed(replica.id, element(
    "li",
    element("p", element("code", replica.id), element("span.faint", replica.hardware)),
    element("p", ...[
      `${replica.running} running`, `${replica.waiting} waiting`, `${duration(replica.backlog_s)} of backlog`,
    ].map((text) => element("span", text))),
    bar({cool: blocks.in_use / blocks.total, warm: blocks.cached / blocks.total}),
    element(
      "p.faint",
      legend("cool", `${tokens(blocks.in_use)} in use`),
      legend("warm", `${tokens(blocks.cached)} cached`),
      element("span", `of ${tokens(blocks.total)} tokens`),
    ),
    element("p.faint", ...(host.total ? [`Host tier: ${tokens(host.cached)} of ${tokens(host.total)} tokens`] : [])),
    element("p.faint", ...(store ? describeStoreUse(store, tokens) : [])),
  ));
}

function describeStoreUse({read_blocks: read, written_blocks: written, errors, failing}, tokens) {
  return [
    element("span", `Store: ${tokens(read)} tokens read, ${tokens(written)} written`),
    ...(errors ? [element("span.notice", counted(errors, "error"))] : []),
    ...(failing ? [element("strong.failing", "failing")] : []),
  ];
}

function showStore(store) {
  $("store").hidden = !store;
  if (!store) return;
  const {size_bytes: size, max_bytes: max} = store;
  update($("store-size"), size === null ? `up to ${bytes(max)}` : `${bytes(size)} of ${bytes(max)}`);
  update($("store-bar"), bar({warm: Math.min(1, (size ?? 0) / max)}));
}

function showReplicas(data) {
  const cards = data.replicas.map((replica) => replicaCard(replica, data.block_size));
  if (data.error) cards.push(element("li.error", `This model cannot start: ${data.error}`));
  else if (!cards.length) {
    cards.push(element("li.faint", `None is running. ${data.min_replicas ? "Requests wait for one." : "A request starts one."}`));
  }
  const present = new Set(data.replicas.map(({id}) => id));
  for (const id of present) lastSeen.set(id, performance.now());
  for (const [id, time] of lastSeen) {
    if (secondsSince(time) > GONE_SHOWN_S) lastSeen.delete(id);
    else if (!present.has(id)) {
      cards.push(keyed(id, element("li.gone", element("p", element("code", id), element("span", "has left the fleet")))));
    }
  }
  update($("size"), describeSize(data));
  update($("replicas"), ...cards);
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 10].find((step) => step * power >= value);
}

// Moments hold running totals. A bar is the growth of `part` over that of `whole`.
function chart(id, moments, {part, whole, colour, format, ceiling}) {
  const end = moments.at(-1).time, span = Math.max(120, end - moments[0].time);
  const sums = Array.from({length: BARS}, () => [0, 0]);
  moments.slice(1).forEach((moment, index) => {
    const sum = sums[Math.max(0, BARS - 1 - Math.floor(BARS * (end - moment.time) / span))];
    [part, whole].forEach((name, side) => { sum[side] += (moment[name] ?? 0) - (moments[index][name] ?? 0); });
  });
  const values = sums.map(([above, below]) => (below > 0 ? above / below : null));
  const top = ceiling ?? roundUp(Math.max(0, ...values) || 1), width = 100 / BARS;
  update(
    $(id),
    ...[0, .5, 1].flatMap((share) => [
      shape("line", {x1: 0, x2: "100%", y1: 110 - 100 * share, y2: 110 - 100 * share}),
      shape("text", {x: -6, y: 114 - 100 * share, "text-anchor": "end"}, format(top * share)),
    ]),
    shape("text", {x: 0, y: 127}, `${duration(span)} ago`),
    shape("text", {x: "100%", y: 127, "text-anchor": "end"}, "now"),
    ...values.flatMap((value, index) => {
      if (value === null) return [];
      const height = Math.max(1.5, 100 * value / top);
      const box = {class: colour, x: `${index * width}%`, y: 110 - height, width: `${.8 * width}%`, height};
      return [shape("rect", box, shape("title", {}, format(value)))];
    }),
  );
  const [above, below] = [0, 1].map((side) => sums.reduce((total, sum) => total + sum[side], 0));
  update($(`${id}-now`), below ? `${format(above / below)} overall` : "no requests");
}

function showReasons(moments) {
  const [first, last] = [moments[0], moments.at(-1)];
  const counts = Object.keys(REASONS).map((name) => [name, (last[name] ?? 0) - (first[name] ?? 0)]);
  const most = Math.max(1, ...counts.map(([, count]) => count));
  update($("reasons"), ...counts.map(([name, count]) => element(
    "li",
    element("code", name),
    element("span.count", number(count)),
    bar({[name === "hit" ? "warm" : "cool"]: count / most}),
    element("span.faint", REASONS[name]),
  )));
  update($("span"), `last ${duration(Math.max(1, last.time - first.time))}`);
}

function showPrefixes(prefixes) {
  const rows = prefixes.map(({hash, tokens, uses, replicas, stored, owner}) => {
    const holders = Object.entries(replicas).map(([id, tier]) => (tier === "host" ? `${id} (host)` : id));
    if (stored) holders.push("the store");
    const name = element("span", element("code", hash), ...(owner ? [element("span.faint", ` of ${owner}`)] : []));
    const cells = [name, number(tokens), uses, holders.length ? element("code", holders.join(", ")) : "none"];
    return keyed(hash, element("tr", ...cells.map((cell) => element("td", cell))));
  });
  const none = Object.assign(element("td.faint", "Nothing has been reused yet."), {colSpan: 4});
  update($("prefixes"), ...(rows.length ? rows : [element("tr", none)]));
}

function showTenants({tenants, tenants_file_error: problem}) {
  $("usage").hidden = !tenants;
  update($("tenants-problem"), ...(problem ? [`The last edit is not in force: ${problem}`] : []));
  update($("tenants"), ...(tenants ?? []).map(({name, requests, refused, ...usage}) => {
    const {prompt_tokens: prompt, cached_tokens: cached, generated_tokens: generated} = usage;
    const reused = prompt ? `${number(cached)} (${percent(cached / prompt)})` : "0";
    const cells = [name, number(requests), number(refused), number(prompt), reused, number(generated)];
    return keyed(name, element("tr", ...cells.map((cell) => element("td", cell))));
  }));
}

// The choice applies to the chat and to the figures.
async function listModels(signal) {
  const {data} = await (await call("v1/models", signal)).json();
  $("models").replaceChildren(...data.map(({id}) => new Option(id, id)));
}

function show(data) {
  update($("model"), data.model);
  showReplicas(data);
  showStore(data.store);
  chart("reuse", data.moments, {part: "cached_tokens", whole: "prompt_tokens", colour: "warm", format: percent, ceiling: 1});
  chart("wait", data.moments, {part: "first_token_s", whole: "requests", colour: "cool", format: duration});
  showReasons(data.moments);
  showTenants(data);
  showPrefixes(data.prefixes);
}

// This has a timer of its own, because a poll that hangs reports nothing.
function showFreshness() {
  const shown = freshAt !== null, isTenant = !$("own").hidden, age = Math.max(1, Math.round(secondsSince(freshAt)));
  const stale = shown && (pollFailed || age >= STALE_S);
  $("live").hidden = !shown;
  document.querySelector("main").hidden = !shown && !isTenant;
  document.body.classList.toggle("tenant", isTenant);
  document.body.classList.toggle("stale", stale);
  update($("live"), stale ? `Not live: ${duration(age)} old` : "Live");
}

async function poll() {
  let locked = false, isTenant = false, problem = "";
  try {
    const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
    if (!$("models").length) await listModels(signal);
    const query = $("models").selectedIndex > 0 ? `?model=${encodeURIComponent($("models").value)}` : "";
    const response = await call(`dashboard/data${query}`, signal);
    show(await response.json().catch(() => { throw new Error("The server's reply cannot be read."); }));
    freshAt = performance.now();
  } catch (error) {
    isTenant = error.status === 403 && $("models").length > 0;
    locked = !isTenant && [401, 403].includes(error.status);
    if (locked || isTenant) freshAt = null;
    else problem = `No fresh figures. ${error.message}`;
    if (locked && sessionStorage.getItem(KEY_ITEM)) problem = error.status === 401 ? "That key is wrong." : error.message;
    // Another key may have other models, and so may the server after an update.
    if (locked || error.status === 404) $("models").replaceChildren();
  }
  $("own").hidden = !isTenant;
  $("models").hidden = $("models").length < 2;
  pollFailed = Boolean(problem);
  update($("problem"), ...(problem ? [problem] : []));
  showFreshness();
  $("login").hidden = !locked;
  clearTimeout(pollTimer); // the form may have started a second poll
  if (locked) $("key").select();
  else if (!isTenant) pollTimer = setTimeout(poll, POLL_MS);
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header can hold nothing else, and neither can a key.
  sessionStorage.setItem(KEY_ITEM, $("key").value.trim().replace(/[^ -~]/g, "?"));
  poll();
});
$("logout").addEventListener("click", () => {
  sessionStorage.removeItem(KEY_ITEM);
  location.reload();
});
$("models").addEventListener("change", () => {
  lastSeen.clear();
  poll();
});
setInterval(showFreshness, 1000);
poll();
