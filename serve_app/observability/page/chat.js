// The chat box: sends a chat, shows its answer as it comes, and says what was reused.

const MAX_TOKENS = 200, MAX_SENT = 100;
const STALLED_S = 3; // without a token, after which the page says that it is waiting

let sent = []; // the latest chats, with which a divergence is compared
let running = null; // the chat under way: {controller, began, heardAt, firstTokenS}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {done, value} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith("data: ")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

// Makes a change to the result, and keeps its end in view unless the user has scrolled away.
function following(change) {
  const output = $("output"), {top, bottom} = $("result").getBoundingClientRect();
  const inView = top < innerHeight && bottom > 0 && bottom <= innerHeight + 1;
  const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 4;
  change();
  if (atEnd) output.scrollTop = output.scrollHeight;
  if (inView) $("result").scrollIntoView({block: "nearest"});
}

function showState(kind, text) {
  $("state").className = kind;
  update($("state"), text);
}

function showProgress() {
  if (!running) return;
  if (running.firstTokenS === null) showState("busy", "Waiting for the first token");
  else showState("busy", secondsSince(running.heardAt) < STALLED_S ? "Answering" : "Waiting for more");
  update($("clock"), `${Math.floor(secondsSince(running.began))} s`);
}

function showReuse(replica, {usage, cache}, messages) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  $("share").append(bar({warm: cached / usage.prompt_tokens}));
  $("route").append(
    `Went to ${replica}. `,
    element("strong", `Reused ${number(cached)} of ${counted(usage.prompt_tokens, "prompt token")}`),
    ` (${cache.reason}: ${REASONS[cache.reason]}). First token in ${duration(running.firstTokenS)}.`,
  );
  if (cache.reason === "diverged") $("divergence").append(...describeDivergence(cache, messages, sent));
}

async function send(messages) {
  const body = {messages, max_tokens: MAX_TOKENS, stream: true, stream_options: {include_usage: true}};
  if ($("models").value) body.model = $("models").value;
  const response = await call("v1/chat/completions", running.controller.signal, body);
  sent = [...sent, messages].slice(-MAX_SENT);
  let cut = false, last;
  for await (last of chunks(response)) {
    if (last.error) throw new Error(last.error.message);
    running.firstTokenS ??= secondsSince(running.began);
    running.heardAt = performance.now();
    for (const {delta, finish_reason: finish} of last.choices) {
      cut ||= finish === "length";
      following(() => {
        if (delta.reasoning_content) $("reasoning").append(delta.reasoning_content);
        if (delta.content) $("answer").append(delta.content);
        showProgress();
      });
    }
  }
  const tokens = counted(last.usage.completion_tokens, "token");
  following(() => {
    if (cut) showState("incomplete", `Cut off at the limit of ${tokens}`);
    else showState("done", `Answered in ${tokens}`);
    showReuse(response.headers.get("x-warmroute-replica"), last, messages);
  });
}

function showFailure(error) {
  if (running.controller.signal.aborted) return showState("incomplete", "Stopped");
  showState("failed", "Failed");
  $("failure").append(error.message);
}

$("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  const system = $("system").value ? [{role: "system", content: $("system").value}] : [];
  const messages = [...system, {role: "user", content: $("message").value}];
  running = {controller: new AbortController(), began: performance.now(), heardAt: null, firstTokenS: null};
  for (const id of ["reasoning", "answer", "failure", "share", "route", "divergence"]) $(id).replaceChildren();
  $("send").disabled = true;
  $("stop").hidden = $("result").hidden = false;
  showProgress();
  $("result").scrollIntoView({block: "nearest"});

  await send(messages).catch((error) => following(() => showFailure(error)));
  running = null;
  update($("clock"));
  $("send").disabled = false;
  $("stop").hidden = true;
});
$("chat").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("chat").requestSubmit();
});
$("stop").addEventListener("click", () => running?.controller.abort());
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.controller.abort();
});
setInterval(showProgress, 250);
