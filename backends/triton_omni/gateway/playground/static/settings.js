// The settings dialog. It shows only the fields that the pipeline has a use for.

import { byId, element } from "./dom.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");

export function offerSettings({ modalities, voices, limits }) {
  const has = {
    voices: voices.length,
    text: modalities.includes("text"),
    pixels: modalities.includes("image") || modalities.includes("video"),
    steps: Object.values(limits).some((stage) => stage.max_steps),
  };
  for (const label of form.querySelectorAll("[data-needs]")) label.hidden = !has[label.dataset.needs];
  const options = voices.map((voice) => element("option", {}, voice));
  form.elements.voice.replaceChildren(element("option", { value: "" }, "Default"), ...options);
  byId("open-settings").hidden = false;
  byId("open-settings").onclick = () => dialog.showModal();
}

/** By name. An empty field is left out. */
export function settings() {
  const filled = [...form.elements].filter((field) => field.name && field.value);
  return Object.fromEntries(filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}
