// What the pipeline is and what it can do, from its description.

import { byId, element } from "./dom.js";

/** The ways to reply that it has, those whose stages are up and the fullest first. A mode's `inputs` are the kinds of file that it takes. */
export function modesOf(pipeline) {
  const gives = (modality) => pipeline.modalities.includes(modality);
  const inputs = ["audio", "image", "video"].filter((kind) => pipeline.inputs.includes(kind));
  const edits = pipeline.limits[giverOf(pipeline, "image")]?.max_images;
  const conversation = { inputs, converses: true, hint: "Type a message" };
  const modes = [
    { name: "Text, speech and picture", modalities: ["text", "audio", "image"], ...conversation },
    { name: "Text and speech", modalities: ["text", "audio"], ...conversation },
    { name: "Picture", modalities: ["image"], inputs: edits ? ["image"] : [], draws: true, hint: "Describe a picture" },
    { name: "Video", modalities: ["video"], inputs, hint: "Describe a video" },
    { name: "Text", modalities: ["text"], ...conversation },
    gives("text")
      ? { name: "Read aloud", modalities: ["text", "audio"], inputs: [], reads: true, hint: "Type what it should say" }
      : { name: "Sound", modalities: ["audio"], inputs, hint: "Describe a sound" },
  ];
  const served = (mode) => mode.modalities.every((each) => pipeline.available_modalities.includes(each));
  return modes.filter((mode) => mode.modalities.every(gives)).sort((a, b) => served(b) - served(a));
}

/** How many previews of a picture to ask for, and the steps between them. Each costs a decode. */
export function previews(pipeline, steps) {
  const { max_previews: count = 4, default_steps: usual } = pipeline.limits[giverOf(pipeline, "image")];
  return { count, interval: count && Math.ceil((steps ?? usual) / (count + 1)) };
}

export const giverOf = ({ stages }, modality) => Object.keys(stages).find((name) => stages[name].gives.includes(modality));

/** A stage has the same colour everywhere. */
export function colour(node, stage, { stages }) {
  node.style.setProperty("--stage", `var(--stage-${(Object.keys(stages).indexOf(stage) % 5) + 1})`);
  return node;
}

export function introduce(pipeline) {
  const names = Object.keys(pipeline.stages);
  byId("stages").textContent = names.join(" → ");
  const cards = names.map((name) => {
    const model = pipeline.models[name];
    const short = element("small", { title: model }, model.split("/").findLast(Boolean));
    return colour(element("li", {}, element("b", {}, name), short), name, pipeline);
  });
  byId("pipeline").replaceChildren(...cards);
}
