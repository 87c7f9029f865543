// The gateway's API key.

import { byId } from "./dom.js";

const NAME = "triton-omni-key";
let key = "";
try {
  key = sessionStorage.getItem(NAME) ?? "";
} catch {
  // Where storage is blocked, the key lasts until the page is loaded again.
}

export const authorization = () => (key ? { Authorization: `Bearer ${key}` } : {});

/** Resolves to whether the user gave one. */
export async function askForKey() {
  const dialog = byId("key");
  const form = dialog.querySelector("form");
  form.reset();
  byId("key-refused").textContent = key ? "The server refused that key." : "";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue !== "use") return false;
  key = form.elements.key.value.trim();
  try {
    sessionStorage.setItem(NAME, key);
  } catch {
    // As above.
  }
  return true;
}
