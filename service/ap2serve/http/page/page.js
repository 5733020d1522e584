// Connects the controls to the server.

import { addNoise, drawRotated } from "./picture.js";
import { byId, element, showReply } from "./results.js";

let models = [];
let picture = null; // the file as the user gave it
let view = null; // what the model sees of it
let latest = new AbortController();

const model = () => models[byId("model").selectedIndex];

async function call(path, query, init) {
  const key = byId("key").value.trim();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { ...init, headers });
  if (response.ok) return response;
  if (response.status === 401) byId("key-form").hidden = false;
  const reply = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  throw new Error(reply.error);
}

// Each action cancels the one before, and the server then drops that work.
async function act(action) {
  latest.abort();
  const { signal } = (latest = new AbortController());
  byId("result").ariaBusy = "true";
  try {
    await action(signal);
    byId("error").hidden = true;
  } catch (error) {
    if (signal.aborted) return;
    byId("error").textContent = error.message;
    byId("error").hidden = false;
    byId("result").hidden = true;
  }
  if (!signal.aborted) byId("result").ariaBusy = "false";
}

async function loadModels(signal) {
  const listing = await (await call("models", {}, { signal })).json();
  models = listing.models.filter(({ task }) => task === "classification");
  byId("key-form").hidden = true;
  if (!models.length) throw new Error("This page shows classifiers. The models here take rows of numbers: see /docs.");
  byId("model").replaceChildren(
    ...models.map(({ name, version }) => new Option(`${name} v${version}`, name, false, name === listing.default)),
  );
  await loadSamples(signal);
}

async function loadSamples(signal) {
  const samples = await (await call("page/samples", { model: model().name }, { signal })).json();
  const files = Object.entries(samples).map(
    ([name, text]) => new File([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))], name),
  );
  byId("samples").replaceChildren(
    ...files.map((file) => {
      const image = element("img", { src: `data:image/png;base64,${samples[file.name]}`, alt: file.name });
      return element("button", { type: "button", title: file.name, onclick: () => choose(file) }, image);
    }),
  );
  if (picture ?? files[0]) await loadView(picture ?? files[0], signal);
}

async function loadView(file, signal) {
  byId("sliders").disabled = true;
  const body = new FormData();
  body.append("file", file);
  try {
    const response = await call("page/view", { model: model().name }, { method: "POST", body, signal });
    const bitmap = await createImageBitmap(await response.blob());
    signal.throwIfAborted();
    view = bitmap;
  } catch (error) {
    if (!signal.aborted) byId("seen").hidden = true;
    throw error;
  }
  byId("caption").textContent = `${file.name} as the model sees it, ${view.width}×${view.height}`;
  byId("rotation").value = byId("noise").value = 0;
  byId("noise").disabled = !model().capabilities.input_noise;
  byId("seen").hidden = byId("sliders").disabled = false;
  await predict(signal);
}

async function predict(signal) {
  const { name, preprocessing, capabilities } = model();
  const [degrees, deviation] = [byId("rotation").valueAsNumber, byId("noise").valueAsNumber];
  const variance = Number((deviation ** 2).toFixed(4));
  byId("rotation-value").textContent = byId("rotation").ariaValueText = `${degrees}°`;
  byId("noise-value").textContent = byId("noise").ariaValueText = variance ? `variance ${variance}` : "none";

  const canvas = byId("view");
  drawRotated(canvas, view, degrees, preprocessing.background);
  const clean = new Promise((resolve) => canvas.toBlob(resolve));
  if (deviation) addNoise(canvas, deviation, preprocessing.input_shape[0]);

  const methods = capabilities.dropout || variance ? { compare: "ap1,mc-100" } : { method: "ap1" };
  const query = { model: name, input_variance: variance, ...methods };
  showReply(await (await call("page/predict", query, { method: "POST", body: await clean, signal })).json());
}

function choose(file) {
  if (!file || !model()) return;
  picture = file;
  act((signal) => loadView(file, signal));
}

byId("file").onchange = ({ target }) => {
  choose(target.files[0]);
  target.value = ""; // so that choosing the same file again is a change too
};
document.addEventListener("paste", (event) => choose(event.clipboardData.files[0]));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") choose(event.dataTransfer.files[0]);
  });
}
byId("sliders").oninput = () => act(predict);
byId("model").onchange = () => act(loadSamples);
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  act(loadModels);
};
act(loadModels);
