// Chats and settings, in the browser's localStorage. Each chat has an entry of its own, so that
// tabs do not overwrite each other's.

const PREFIX = `surefoot:${location.pathname}:`;
const CHAT = "chat:";

export function load(name) {
  try {
    return JSON.parse(localStorage.getItem(PREFIX + name));
  } catch {
    return null; // The browser forbids storage.
  }
}

// Returns whether the browser kept it. A null value deletes the entry.
export function save(name, value) {
  try {
    if (value === null) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function loadChat(id) {
  return load(CHAT + id) ?? { id, messages: [] };
}

// A chat without messages is deleted.
export function saveChat(chat) {
  return save(CHAT + chat.id, chat.messages.length ? { ...chat, time: Date.now() } : null);
}

// The latest first.
export function listChats() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX + CHAT));
    return keys.map((key) => load(key.slice(PREFIX.length))).sort((a, b) => b.time - a.time);
  } catch {
    return [];
  }
}

// Calls `listener` with the id of each chat that another tab changes.
export function watchChats(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX + CHAT)) listener(key.slice((PREFIX + CHAT).length));
  });
}
