// A message's images are data URLs. They are stored with the chat, and sent again with each turn.

import { element } from "./dom.js";

// Larger files are scaled down: a browser stores only about 5 MB for a page.
const MAX_BYTES = 300_000;
const MAX_SIDE = 1536;
const SERVED_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

export function picture(url) {
  return element("img", { src: url, alt: "An attached image" });
}

// A stored message, as the server takes it.
export function withImages({ role, content, images = [] }) {
  if (!images.length) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

export async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file); // It is upright, whatever the file's EXIF says.
  if (file.size <= MAX_BYTES && SERVED_TYPES.includes(file.type)) return read(file);
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG would turn a clear ground black.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}
