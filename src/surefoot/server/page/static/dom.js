// Text from the user, the model or the server reaches the page only as text nodes.

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function button(label, onClick) {
  const node = element("button", { type: "button", class: "quiet" }, label);
  node.addEventListener("click", onClick);
  return node;
}

export function copyButton(label, getText) {
  const node = button(label, async () => {
    node.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    setTimeout(() => (node.textContent = label), 1500);
  });
  return node;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Browsers have no `clipboard` on plain HTTP, except on localhost.
  const field = document.body.appendChild(element("textarea", { readonly: "" }, text));
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  return copied;
}
