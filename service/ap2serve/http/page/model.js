// The chosen model: what it knows, its samples, and what it can be asked.

import { byId, chips, counted, element, rate } from "./elements.js";
import { fromBase64 } from "./picture.js";
import { fetchJson } from "./server.js";

const RATES = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2];
const USUAL_RATE = 0.02;

// `info` is its entry in /models. The version is pinned, so that a reload cannot mix two of them on the page.
export async function loadModel(info, signal) {
  const query = { model: info.name, version: info.version };
  const [about, encoded] = await Promise.all(["about", "samples"].map((part) => fetchJson(`page/${part}`, query, signal)));
  signal.throwIfAborted();
  const samples = Object.entries(encoded)
    .sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }))
    .map(([name, text]) => ({
      file: new File([fromBase64(text)], name),
      url: `data:image/png;base64,${text}`,
    }));
  return { ...info, ...about, query, samples, multilabel: info.task === "multilabel" };
}

// A model with no noise of its own has nothing for AP2 to carry, until the pixels have some.
export const methodFor = (model, variance) => (model.capabilities.dropout || variance ? "ap2" : "ap1");

// Offers the promises that the model can keep, and gives the option that asks for the wanted one or the nearest to it.
// `wanted.among` is a class for max_miss, and empty for max_error.
export function offerPromises(model, method, wanted) {
  const [usualClass = "", usualMiss] = model.max_error ? [] : (Object.entries(model.max_miss ?? {})[0] ?? []);
  const lowestFor = new Map(Object.entries(model.lowest_max_miss).filter(([, lowest]) => lowest <= RATES.at(-1)));
  const among = lowestFor.has(wanted.among ?? usualClass) ? (wanted.among ?? usualClass) : "";
  const lowest = lowestFor.get(among) ?? model.lowest_max_error[method] ?? Infinity;
  const usual = (among ? usualMiss : model.max_error) ?? USUAL_RATE;
  const rates = [...new Set([...RATES, usual])].filter((each) => each >= lowest).sort((a, b) => a - b);
  const chosen = rates.find((each) => each >= (wanted.rate ?? usual)) ?? rates.at(-1);
  byId("rate").replaceChildren(...rates.map((each) => new Option(rate(each), each, false, each === chosen)));
  byId("rate").hidden = !chosen;
  const classes = [...lowestFor.keys()].map((name) => new Option(`of all ${name} images`, name, false, name === among));
  byId("among").replaceChildren(new Option("of accepted answers", ""), ...classes);
  byId("rates").hidden = !chosen && !classes.length;
  return among ? { max_miss: `${among}:${chosen}` } : { max_error: chosen ?? "" };
}

export function showModel(model, chooseSample) {
  const { classes, expects, samples, multilabel } = model;
  const [channels, height, width] = model.preprocessing.input_shape;
  const colours = channels === 1 ? "in greyscale" : "in colour";
  byId("expects").textContent = expects ?? `This model sees each image ${colours}, at ${width}×${height} pixels.`;
  byId("known-title").textContent = multilabel
    ? `It looks for ${counted(classes.length, "label", "labels")}`
    : `It chooses among ${counted(classes.length, "class", "classes")}`;
  byId("known-classes").replaceChildren(chips(classes, 10));
  byId("known").hidden = false;
  byId("review").hidden = !model.has_store;
  byId("noise-slider").hidden = !model.capabilities.input_noise;
  byId("samples").replaceChildren(
    ...samples.map(({ file, url }) => {
      const image = element("img", { src: url, alt: file.name, draggable: false });
      return element("button", { type: "button", title: file.name, onclick: () => chooseSample(file.name) }, image);
    }),
  );
}

export function clearModel() {
  byId("expects").replaceChildren();
  byId("samples").replaceChildren();
  byId("known").hidden = true;
}
