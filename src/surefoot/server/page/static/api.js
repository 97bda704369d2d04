// Calls to the server. Paths are relative, so that the page works under any prefix.

let apiKey = ""; // Never stored: it lasts as long as the page.

export function setKey(key) {
  apiKey = key;
}

export async function modelCard() {
  return (await (await call("v1/models")).json()).data[0];
}

export async function parseMarkdown(text) {
  return (await call("page/markdown", { text })).json();
}

// Yields the chunks of a chat completion.
export async function* streamChat(fields, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = { ...fields, stream: true, stream_options };
  const response = await call("v1/chat/completions", body, signal);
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

// A refusal is thrown as an Error with a `status`.
async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares keys as UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(apiKey));
  if (apiKey) headers.Authorization = `Bearer ${keyBytes}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { status } = response;
  const details = await response.json().catch(() => null);
  const message = status === 401 ? keyProblem() : details?.error?.message;
  throw Object.assign(new Error(message ?? `The server answered with status ${status}.`), { status });
}

function keyProblem() {
  if (!apiKey) return "This server needs an API key.";
  if (/^["'‘’“”„«»`]/.test(apiKey)) return "That key was refused. Enter it without the quotes.";
  if (/[^!-~]/.test(apiKey)) return "That key was refused. It has a space or an unusual character.";
  return "That key was refused.";
}
