// The page's controls. The address's fragment names the open chat, so a reload returns to it.

import { modelCard, setKey, streamChat } from "./api.js";
import { button, element } from "./dom.js";
import { asDataUrl, picture, withImages } from "./images.js";
import { newReply, receive, ReplyView } from "./reply.js";
import { listChats, load, loadChat, save, saveChat, watchChats } from "./storage.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const touchScreen = matchMedia("(pointer: coarse)");

let chat;
let running = null; // The AbortController of the reply that is streaming.
let attached = []; // The data URLs of the next message's images.
let following = true; // Whether the view stays at the end of the chat as it grows.

// The conversation

function openChat() {
  running?.abort();
  chat = loadChat(location.hash.slice(1) || Math.random().toString(36).slice(2));
  following = true;
  showChat();
}

function showChat() {
  ui.messages.replaceChildren();
  for (const message of chat.messages) {
    if (message.role === "user") showQuestion(message);
    else showReply(message).update(true);
  }
}

function showQuestion({ content, images = [] }) {
  ui.messages.append(element("li", { class: "user plain" }, ...images.map(picture), content));
}

function showReply(reply) {
  const view = new ReplyView(reply, retry);
  ui.messages.append(view.node);
  return view;
}

function removeLast() {
  ui.messages.lastChild.remove();
  return chat.messages.pop();
}

async function ask(content, images) {
  const question = { role: "user", content, images };
  chat.messages.push(question);
  showQuestion(question);
  history.replaceState(null, "", `#${chat.id}`);
  await answer(() => {
    removeLast();
    setDraft([content, ui.text.value].filter(Boolean).join("\n"));
    setAttached([...images, ...attached]);
  });
}

async function retry() {
  if (running) return;
  const earlier = removeLast();
  await answer(() => {
    chat.messages.push(earlier);
    showReply(earlier).update(true);
  });
}

// Streams a reply to the last message. If nothing comes back, `undo` runs, so no text is lost.
async function answer(undo) {
  const answered = chat; // Another chat may be opened meanwhile.
  const controller = new AbortController();
  const chunks = streamChat(requestFields(), controller.signal);
  const reply = newReply();
  const view = showReply(reply);
  chat.messages.push(reply);
  following = true;
  showError("");
  setRunning(controller);
  view.update(false);
  store(chat);
  try {
    await receive(reply, chunks, () => view.update(false));
  } catch (failure) {
    if (controller.signal.aborted) reply.ending = "Stopped.";
    else showFailure(failure);
  }
  setRunning(null);
  view.update(true);
  if (reply.ending && !reply.content && !reply.reasoning && answered === chat) {
    removeLast();
    undo();
  }
  store(answered);
}

function requestFields() {
  const { system, temperature, max_tokens, reasoning_effort } = readSettings();
  const turns = chat.messages.map(withImages);
  return {
    messages: system.trim() ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: temperature ? Number(temperature) : null,
    max_tokens: max_tokens ? Number(max_tokens) : null,
    reasoning_effort: reasoning_effort || null,
  };
}

function store(changed) {
  if (saveChat(changed) || !ui.error.hidden) return;
  showError("This chat will not survive a reload: the browser's storage is full or turned off.");
}

function setRunning(controller) {
  running = controller;
  ui.send.disabled = Boolean(controller);
  ui.stop.hidden = !controller;
}

addEventListener("hashchange", () => {
  showError("");
  openChat();
});

// A phone may end a hidden page without any further event.
for (const event of ["visibilitychange", "pagehide"]) {
  addEventListener(event, () => running && saveChat(chat));
}

watchChats((id) => {
  if (id === chat.id && !running) openChat();
});

ui.newChat.addEventListener("click", () => {
  location.hash = "";
  focusText();
});

// The message box

function setDraft(text) {
  ui.text.value = text;
  save("draft", text || null);
}

function focusText() {
  if (!touchScreen.matches) ui.text.focus(); // There, the keyboard would cover the reply.
}

ui.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = ui.text.value.replace(/^\s*\n/, "").trimEnd(); // Indentation stays.
  const images = attached;
  if (!(question || images.length) || running) return;
  setDraft("");
  setAttached([]);
  focusText();
  ask(question, images);
});

ui.text.addEventListener("input", () => save("draft", ui.text.value || null));

ui.text.addEventListener("keydown", (event) => {
  // Safari reports the Enter that confirms an input method's text only by the code 229.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  // A phone's keyboard has no Shift-Enter, so there Enter starts a new line.
  if (event.ctrlKey || event.metaKey || !(event.shiftKey || touchScreen.matches)) {
    event.preventDefault();
    ui.composer.requestSubmit();
  }
});

ui.stop.addEventListener("click", () => {
  running?.abort();
  focusText();
});

// Images: chosen, pasted or dropped

function setAttached(images) {
  attached = images;
  const item = (url, index) => {
    const remove = button("Remove", () => setAttached(attached.toSpliced(index, 1)));
    return element("span", {}, picture(url), remove);
  };
  ui.attached.replaceChildren(...images.map(item));
}

async function attach(files) {
  showError(ui.attach.hidden ? "This model takes only text." : "");
  for (const file of ui.attach.hidden ? [] : files) {
    const url = await asDataUrl(file).catch(() => null);
    if (url) setAttached([...attached, url]);
    else showError(`${file.name} is not an image that this browser can read.`);
  }
}

ui.attach.addEventListener("click", () => ui.files.click());
ui.files.addEventListener("change", () => {
  attach([...ui.files.files]);
  ui.files.value = ""; // Or the same file could not be chosen again.
});

// Cells that are copied from a spreadsheet come as text and as a picture. The text is meant.
ui.text.addEventListener("paste", ({ clipboardData }) => {
  const { files, types } = clipboardData;
  if (files.length && !types.includes("text/plain")) attach([...files]);
});

for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // Or the browser would leave the page to show the file.
    if (name === "drop") attach([...event.dataTransfer.files]);
  });
}

// Scrolling

let lastScrollTop = 0;
ui.scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = ui.scroller;
  if (scrollHeight - scrollTop - clientHeight < 4) following = true;
  else if (scrollTop < lastScrollTop) following = false;
  lastScrollTop = scrollTop;
});

// Whoever opens a reply's reasoning wants to read it from its start.
ui.messages.addEventListener("click", ({ target }) => {
  if (target.matches("details:not([open]) > summary")) following = false;
});

const follower = new ResizeObserver(() => {
  if (following) ui.scroller.scrollTop = ui.scroller.scrollHeight;
  lastScrollTop = ui.scroller.scrollTop;
});
follower.observe(ui.scroller);
follower.observe(ui.messages);

// Errors and the key

function showError(message) {
  ui.error.textContent = message;
  ui.error.hidden = !message;
}

function showFailure({ status, message }) {
  const hasEarlierTurns = chat.messages.length > 2;
  if (status === 400 && message.includes("context length") && hasEarlierTurns) {
    showError("This chat has outgrown the model's context length. Start a new chat to go on.");
  } else {
    showError(message);
  }
  if (status === 401) {
    ui.login.hidden = false;
    ui.key.focus();
  }
}

async function connect() {
  try {
    const { id, input_modalities } = await modelCard();
    ui.model.textContent = id;
    ui.attach.hidden = !input_modalities.includes("image");
    return true;
  } catch (failure) {
    showFailure(failure);
    return false;
  }
}

ui.login.addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(ui.key.value.trim());
  ui.key.value = "";
  if (!(await connect())) return;
  ui.login.hidden = true;
  showError("");
  focusText();
  if (!running) showChat(); // Without the key, replies were shown as plain text.
});

// Settings, and the list of chats

function readSettings() {
  return Object.fromEntries(new FormData(ui.settings));
}

function chatItem({ id, messages }) {
  const title = messages[0].content.trim().slice(0, 100) || "An image";
  const link = element("a", { href: `#${id}` }, title);
  link.addEventListener("click", () => ui.chatsDialog.close());
  const remove = button("Delete", () => {
    if (!confirm("Delete this chat for good?")) return;
    if (id === chat.id) {
      chat.messages = []; // Or a reply that is streaming would store it again.
      location.hash = "";
    }
    saveChat({ id, messages: [] });
    item.remove();
  });
  const item = element("li", {}, link, remove);
  return item;
}

ui.settings.addEventListener("input", () => save("settings", readSettings()));
ui.openSettings.addEventListener("click", () => ui.settingsDialog.showModal());
ui.openChats.addEventListener("click", () => {
  ui.chats.replaceChildren(...listChats().map(chatItem));
  ui.chatsDialog.showModal();
});

for (const [name, value] of Object.entries(load("settings") ?? {})) {
  ui.settings.elements[name].value = value;
}
ui.text.value = load("draft") ?? "";
openChat();
connect();
