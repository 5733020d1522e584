// Connects the controls to the server.
//
// A control only notes what the user wants, and calls `refresh`. That cancels the refresh before it, and loads whatever
// is missing for the present wishes. So no order of clicks and replies can leave parts of two states on the page.

import { mayLeaveBatch, sortFiles } from "./batch.js";
import { showComparison } from "./comparison.js";
import { byId, named } from "./elements.js";
import { showMeasures } from "./measures.js";
import { clearModel, loadModel, methodFor, offerPromises, showModel } from "./model.js";
import { draw, loadView } from "./picture.js";
import { Failure, fetchJson, hasKey, useKey } from "./server.js";
import { showVerdict } from "./verdict.js";

// Calibration fits AP2's handling of pixel noise for variances from 0.0001 to 0.03.
const VARIANCES = [0, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03];
const SAMPLES = 100;

// `files` are the user's own and outlast a change of model. `sample` names one of the model's.
const wanted = { model: new URLSearchParams(location.search).get("model"), files: [], sample: null, rate: null, among: null };
const loaded = { listing: null, model: null, view: null };
let latest = new AbortController();

async function refresh() {
  latest.abort();
  const { signal } = (latest = new AbortController());
  setWaiting(true);
  try {
    await update(signal);
  } catch (error) {
    if (!signal.aborted) showFailure(error);
  }
}

async function update(signal) {
  loaded.listing ??= await loadListing(signal);
  const info = loaded.listing[byId("model").selectedIndex];
  if (loaded.model?.name !== info.name) {
    unloadModel();
    loaded.model = await loadModel(info, signal);
    showModel(loaded.model, (sample) => mayLeaveBatch() && choose({ files: [], sample }));
  }
  const { model } = loaded;
  const sample = model.samples.find(({ file }) => file.name === wanted.sample) ?? model.samples[0];
  const file = wanted.files[0] ?? sample?.file;
  model.samples.forEach((each, k) => (byId("samples").children[k].ariaPressed = each.file === file));
  if (!file) return present("empty");
  if (wanted.files.length > 1) {
    loaded.view = null;
    byId("seen").hidden = true;
    const method = methodFor(model, 0);
    await sortFiles(model, wanted.files, { method, ...promises(model, method) }, signal);
    return present("batch");
  }
  if (loaded.view?.file !== file) {
    loaded.view = null;
    byId("seen").inert = true;
    loaded.view = await loadView(model, file, signal);
  }
  await predict(model, loaded.view, signal);
}

async function loadListing(signal) {
  const reply = await fetchJson("models", {}, signal);
  const listing = reply.models.filter(({ classes }) => classes);
  if (!listing.length) throw new Failure("This page shows image models. The models here take rows of numbers: see the API.");
  const names = listing.map(({ name }) => name);
  byId("model").replaceChildren(...listing.map(({ name, version }) => new Option(`${name} v${version}`, name)));
  byId("model").value = [wanted.model, reply.default, ...names].find((name) => names.includes(name));
  showSubstitution(reply.models);
  byId("models").hidden = false;
  byId("forget").hidden = !hasKey();
  return listing;
}

// A link may name a model that is not served or takes no images, and a model may be gone after a restart.
function showSubstitution(models) {
  const shown = byId("model").value;
  byId("unknown").hidden = !wanted.model || wanted.model === shown;
  if (byId("unknown").hidden) return;
  const cause = models.some(({ name }) => name === wanted.model)
    ? ["The model ", named(wanted.model), " takes rows of numbers, not images."]
    : ["This server has no model called ", named(wanted.model), "."];
  byId("unknown").replaceChildren(...cause, " The page shows ", named(shown), " instead.");
}

function unloadModel() {
  loaded.model = loaded.view = null;
  clearModel();
  byId("seen").hidden = true;
  showOnly(null);
}

async function predict(model, view, signal) {
  const degrees = byId("rotation").valueAsNumber;
  const variance = VARIANCES[byId("noise").valueAsNumber];
  showView(view, degrees, variance);
  const { clean, noisy } = await draw(byId("view"), view, degrees, variance, model.preprocessing);
  signal.throwIfAborted();

  const method = methodFor(model, variance);
  const ask = (picture, options) => fetchJson("page/predict", { ...model.query, ...options }, signal, picture);
  // Every promise is about pictures as they come, and as they were meant to be read.
  const unpromised = variance ? "pixel noise" : degrees ? "rotation" : view.reviewReason && "a doubtful reading";
  const asked = unpromised ? {} : promises(model, method);
  // AP1 and novelty take no account of input_variance, so they are given the noisy picture itself.
  const [reply, plain] = await Promise.all([
    ask(clean, noisy ? { input_variance: variance } : { method, compare: "ap1", ...asked }),
    noisy && ask(noisy, { method: "ap1" }),
  ]);
  const [main] = reply.predictions;
  const columns = [column(reply, method)];
  const answer = { main, shown: (plain ?? reply).predictions[0], options: reply.options, columns };
  Object.assign(answer, { unpromised, reviewReason: view.reviewReason ?? main.review_reason });
  // The server gives a set unasked, and a decision too if it has a --max-error.
  if (unpromised) main.decision = main.prediction_set = null;
  const samples = Math.min(SAMPLES, model.max_samples);
  const sampling = method === "ap2" && samples > 1 && { method: `mc-${samples}` };
  if (method === "ap2") columns.push(column(plain ?? reply, "ap1"));
  if (sampling) columns.push(sampling);
  for (const show of [showVerdict, showMeasures, showComparison]) show(model, answer);
  present("verdict");
  if (!sampling) return;

  // Sampling can take seconds, or find its queue full. The answer neither waits for it nor fails with it.
  const sampled = await ask(clean, { method: sampling.method, input_variance: variance, seed: 0 }).then(
    (result) => column(result, sampling.method),
    (error) => ({ error: error.message }),
  );
  signal.throwIfAborted();
  Object.assign(sampling, sampled);
  showComparison(model, answer);
}

function column({ predictions: [main], timings_ms }, method) {
  return { method, estimate: main.comparisons[method] ?? main, milliseconds: timings_ms[method] };
}

function promises(model, method) {
  const perClass = byId("per-class").checked && model.sets_per_class.includes(method);
  return { ...offerPromises(model, method, wanted), coverage_per_class: perClass };
}

function showView({ file, bitmap }, degrees, variance) {
  byId("rotation-value").textContent = byId("rotation").ariaValueText = `${degrees}°`;
  byId("noise-value").textContent = byId("noise").ariaValueText = variance ? `variance ${variance}` : "none";
  const caption = variance
    ? " with one draw of the noise. AP1 and novelty judge this draw; AP2 and sampling average over all draws."
    : degrees
      ? ` turned by ${degrees}°, at ${bitmap.width}×${bitmap.height} pixels.`
      : ` as the model sees it, at ${bitmap.width}×${bitmap.height} pixels.`;
  byId("caption").replaceChildren(named(file.name), caption);
  byId("seen").hidden = byId("seen").inert = false;
}

function showFailure(error) {
  if (!loaded.view) byId("seen").hidden = true;
  if (error.needsKey) {
    byId("key-refused").hidden = !hasKey();
    const kept = wanted.files.length === 1 ? named(wanted.files[0].name) : `${wanted.files.length} files`;
    byId("kept").replaceChildren(...(wanted.files.length ? [kept, " will be sent once the key is accepted."] : []));
    byId("forget").hidden = true;
    useKey("");
    present("key-form");
    byId("key").focus();
  } else {
    byId("error").textContent = error.message;
    byId("retry").hidden = error.mayPass === false;
    present("failure");
  }
}

function setWaiting(waiting) {
  byId("waiting").textContent = "Waiting for the server…";
  byId("waiting").hidden = !waiting;
  document.body.classList.toggle("waiting", waiting);
}

function showOnly(part) {
  for (const id of ["key-form", "failure", "empty", "verdict", "batch"]) byId(id).hidden = id !== part;
  byId("sorted").hidden = part !== "batch";
  const afterRates = byId(part === "batch" ? "save" : "undecided");
  if (byId("rates").nextElementSibling !== afterRates) afterRates.before(byId("rates"));
  byId("comparison").hidden = byId("measures").hidden = part !== "verdict";
  if (part !== "verdict") delete byId("lead").dataset.tone;
}

function present(part) {
  showOnly(part);
  setWaiting(false);
}

function choose(wishes) {
  Object.assign(wanted, wishes);
  byId("rotation").value = byId("noise").value = 0;
  refresh();
}

function chooseFiles([...files]) {
  if (!files.length || !mayLeaveBatch()) return;
  choose({ files });
  byId("lead").scrollIntoView({ block: "nearest" });
}

// The server may have come back with other models or limits.
function startOver() {
  loaded.listing = null;
  unloadModel();
  byId("noise").value = 0;
  refresh();
}

byId("file").onchange = ({ target }) => {
  chooseFiles(target.files);
  target.value = ""; // so that choosing the same file again is a change too
};
document.addEventListener("paste", (event) => chooseFiles(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") chooseFiles(event.dataTransfer.files);
  });
}
byId("noise").max = VARIANCES.length - 1;
byId("sliders").oninput = byId("per-class").onchange = refresh;
byId("among").onchange = ({ target }) => {
  wanted.among = target.value;
  refresh();
};
byId("rate").onchange = ({ target }) => {
  wanted.rate = Number(target.value);
  refresh();
};
byId("model").onchange = ({ target }) => {
  byId("unknown").hidden = true;
  history.replaceState(null, "", `?${new URLSearchParams({ model: target.value })}`);
  choose({ model: target.value, sample: null });
};
byId("retry").onclick = startOver;
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  byId("key").value = "";
  startOver();
};
byId("forget").onclick = () => {
  useKey("");
  location.reload();
};
refresh();
