// Text from the user, the model or the server reaches the page only as text nodes.

const { model, clear, scroller, messages, error, login, key, composer, text, send, stop } =
  Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

let history = [];
let apiKey = ""; // Never stored: it lasts as long as the page.
let running = null; // The AbortController of the reply that is streaming.

async function call(path, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (apiKey) headers.set("Authorization", `Bearer ${apiKey}`);
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    login.hidden = false;
    key.focus();
    throw new Error(apiKey ? "That key was refused." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the reply had ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function add(parent, tag, className, content = "") {
  const node = Object.assign(document.createElement(tag), { className, textContent: content });
  return parent.appendChild(node);
}

function showError(message) {
  error.textContent = message;
  error.hidden = !message;
}

function setRunning(controller) {
  running = controller;
  send.hidden = Boolean(controller);
  stop.hidden = !controller;
}

// Returns a function that describes a reply's speed, from each usage report in turn.
function speedometer() {
  let first = null;
  return (usage) => {
    const tokens = usage.completion_tokens;
    const facts = [tokens === 1 ? "1 token" : `${tokens} tokens`];
    first ??= { tokens, time: performance.now() };
    const seconds = (performance.now() - first.time) / 1000;
    if (tokens > first.tokens && seconds > 0) {
      facts.push(`${((tokens - first.tokens) / seconds).toFixed(1)} tokens/s`);
    }
    // Each step gives one token of its own, and those of the draft that it accepts.
    const steps = tokens - (usage.completion_tokens_details?.accepted_prediction_tokens ?? 0);
    if (steps > 0) facts.push(`${(tokens / steps).toFixed(2)} tokens/step`);
    return facts.join(" · ");
  };
}

async function streamReply(conversation, view, signal) {
  const body = JSON.stringify({
    messages: conversation,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const describe = speedometer();
  let finish = null;
  for await (const { choices, usage } of chunksOf(response)) {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    const { delta, finish_reason } = choices[0] ?? {};
    if (delta?.reasoning_content) view.reasoning.append(delta.reasoning_content);
    if (delta?.content) view.content.append(delta.content);
    if (usage?.completion_tokens) view.figures.textContent = describe(usage);
    finish = finish_reason ?? finish;
    if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }
  if (finish === "length") view.figures.append(" · cut at the length limit");
}

async function ask(question) {
  const controller = new AbortController();
  const chat = history; // "New chat" may replace it meanwhile.
  const asked = add(messages, "li", "user");
  add(asked, "p", "", question);
  const answer = add(messages, "li", "assistant");
  const view = {
    reasoning: add(answer, "p", "reasoning"),
    content: add(answer, "p", "content"),
    figures: add(answer, "p", "figures"),
  };
  answer.ariaBusy = "true";
  scroller.scrollTop = scroller.scrollHeight;
  showError("");
  setRunning(controller);

  const message = { role: "user", content: question };
  try {
    await streamReply([...chat, message], view, controller.signal);
  } catch (failure) {
    if (!controller.signal.aborted) showError(failure.message);
    else if (answer.textContent) view.figures.append(" · stopped");
  }
  answer.ariaBusy = "false";
  setRunning(null);
  if (answer.textContent) {
    chat.push(message, { role: "assistant", content: view.content.textContent });
  } else if (chat === history) {
    // Nothing came back, so the question returns to the box, ready for another try.
    asked.remove();
    answer.remove();
    text.value = [question, text.value].filter(Boolean).join("\n");
  }
}

async function showModel() {
  try {
    model.textContent = (await (await call("v1/models")).json()).data[0].id;
    login.hidden = true;
    showError("");
    text.focus();
  } catch (failure) {
    showError(failure.message);
  }
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = text.value.trim();
  if (!question || running) return;
  text.value = "";
  text.focus();
  ask(question);
});

text.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    composer.requestSubmit();
  }
});

stop.addEventListener("click", () => {
  running?.abort();
  text.focus();
});

clear.addEventListener("click", () => {
  running?.abort();
  history = [];
  messages.replaceChildren();
  showError("");
  text.focus();
});

login.addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = key.value.trim();
  key.value = "";
  showModel();
});

showModel();
