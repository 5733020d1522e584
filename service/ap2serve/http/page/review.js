// The review page: one stored picture at a time, and a person's label for it.
//
// One step runs at a time, and keys do nothing meanwhile. A step ends when the server has kept the label and the next
// picture is on the screen, so no label is lost unseen, or given to a picture that nobody saw.

import { showAudits } from "./audits.js";
import { byId, element, named, number } from "./elements.js";
import { showLabels } from "./labels.js";
import { fetchBlob, fetchJson, hasKey, stored, useKey } from "./server.js";

const LOOK_AGAIN_MS = 15_000;
// The server holds a picture for one reviewer for ten minutes.
const HELD_MS = 9 * 60_000;
const { signal } = new AbortController();

// A reload keeps the name, and so the pictures that are held under it. A copy of the tab must not.
const reviewer = stored((storage) => storage.getItem("reviewer")) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
addEventListener("pageshow", () => stored((storage) => storage.removeItem("reviewer")));
addEventListener("pagehide", () => stored((storage) => storage.setItem("reviewer", reviewer)));

const past = []; // what was labelled or skipped, for Undo
let pictures = new Map(); // by id: the one shown, and the next
let models = [];
let current = null;
let heldUntil = 0;

const isBusy = () => byId("desk").ariaBusy === "true";
const send = (method, path, json) => fetchBlob(`review/${path}`, {}, signal, json && JSON.stringify(json), method);

async function step(action) {
  if (isBusy()) return;
  byId("desk").ariaBusy = true;
  try {
    await action();
    byId("trouble").hidden = true;
  } catch (error) {
    showFailure(error);
  }
  byId("undo").disabled = !past.length;
  byId("desk").ariaBusy = false;
}

async function loadStatus() {
  const status = await fetchJson("review/status", {}, signal);
  if (status.models.length !== models.length) {
    const chosen = byId("model").value;
    const options = status.models.map(({ model }) => new Option(model, model, false, model === chosen));
    byId("model").replaceChildren(new Option("All models", ""), ...options);
  }
  ({ models } = status);
  byId("models").hidden = models.length < 2;
  byId("left").textContent = `${number(left())} left`;
  byId("key-form").hidden = true;
  byId("forget").hidden = !hasKey();
  showAudits(status);
}

function left() {
  const chosen = models.filter(({ model }) => [model, ""].includes(byId("model").value));
  return chosen.reduce((sum, each) => sum + each.waiting_audits + each.waiting_reviews, 0);
}

// Shows `first` if it is given, and otherwise what the server holds for us.
async function advance(first) {
  current = null;
  const asked = JSON.stringify({ reviewer, limit: 2, model: byId("model").value || undefined });
  const [{ items }] = await Promise.all([fetchJson("review/lease", {}, signal, asked), loadStatus()]);
  heldUntil = Date.now() + HELD_MS;
  const queue = first ? [first, ...items] : items;
  const fetched = (id) => pictures.get(id) ?? send("GET", `${id}/image`).catch((error) => error);
  pictures = new Map(queue.map(({ id }) => [id, fetched(id)]));
  await show(queue[0]);
}

async function show(item) {
  const picture = byId("picture");
  URL.revokeObjectURL(picture.src);
  picture.removeAttribute("src");
  let failure = null;
  if (item) {
    const content = await pictures.get(item.id);
    if (content instanceof Error) failure = content;
    else picture.src = URL.createObjectURL(content);
    await picture.decode().catch(() => (failure ??= new Error("This browser cannot show the picture. Skip it.")));
    picture.classList.toggle("coarse", picture.naturalWidth <= 96);
    const why = item.reason === "audit" ? "Audit, so the model's answer is hidden · " : "";
    byId("about").replaceChildren(why, named(item.name), element("span", {}, item.review_reason ?? ""));
  }
  current = item;
  byId("done").textContent = left() ? "What is left was skipped, or is with other reviewers." : "Nothing is left to review.";
  byId("search").value = "";
  showDesk(Boolean(item) && !failure);
  byId("done").hidden = Boolean(item);
  if (!failure) return;
  pictures.delete(item.id);
  throw failure;
}

function showDesk(isSeen) {
  byId("desk").hidden = false;
  byId("shown").hidden = byId("labels").hidden = byId("others").hidden = byId("none").disabled = !isSeen;
  byId("skip").disabled = !current;
  if (isSeen) showChoices();
  else byId("search").hidden = true;
}

function showChoices() {
  const classes = models.find(({ model }) => model === current.model)?.classes ?? [];
  showLabels(classes, current.short_list, (label) => settle("PUT", "", { label }, "Saved as ", named(label), "."));
}

// Labels the picture or skips it.
function settle(method, path, json, ...outcome) {
  const item = current;
  if (!item || hasLapsed()) return;
  step(async () => {
    try {
      await send(method, item.id + path, json);
    } catch (error) {
      error.message = `That was not saved. ${error.message}`;
      throw error;
    }
    past.push({ item, isLabelled: Boolean(json) });
    byId("last").replaceChildren(named(item.name), ": ", ...outcome);
    await advance();
  });
}

async function undo() {
  const { item, isLabelled } = past.at(-1);
  if (isLabelled) await send("DELETE", `${item.id}/label`);
  past.pop();
  byId("last").replaceChildren(named(item.name), ": Taken back.");
  await advance(item);
}

// Someone else may have the picture by now.
function hasLapsed() {
  if (!current || isBusy() || Date.now() < heldUntil) return false;
  current = null;
  showFailure(new Error("You were away, so your pictures went back to the queue."));
  return true;
}

function showFailure(error) {
  byId("error").textContent = error.message;
  byId("trouble").hidden = Boolean(error.needsKey);
  if (!current || error.needsKey) byId("desk").hidden = true;
  if (!error.needsKey) return;
  current = null;
  byId("key-refused").hidden = !hasKey();
  useKey("");
  byId("key-form").hidden = false;
  byId("key").focus();
}

byId("none").onclick = () => settle("PUT", "", { label: null }, "Saved as none of these.");
byId("skip").onclick = () => settle("POST", "/skip", undefined, "Skipped.");
byId("undo").onclick = () => step(undo);
byId("retry").onclick = byId("model").onchange = () => step(advance);
byId("search").oninput = () => current && showChoices();
byId("search").onkeydown = (event) => {
  if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
  if (event.key === "Enter" && event.target.value.trim()) byId("labels").firstElementChild?.click();
  if (byId("labels").firstElementChild) event.target.blur();
};
document.addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  const key = event.key.toLowerCase();
  const shortcut = { n: byId("none"), s: byId("skip"), u: byId("undo"), "/": byId("search") }[key];
  const control = shortcut ?? [...byId("labels").children].find((button) => button.ariaKeyShortcuts === key);
  if (!control?.offsetParent) return;
  event.preventDefault();
  if (key === "/") control.focus();
  else control.click();
});
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  byId("key").value = "";
  byId("key").blur();
  step(advance);
};
byId("forget").onclick = () => {
  useKey("");
  location.reload();
};
setInterval(() => {
  if (document.hidden || byId("desk").hidden || hasLapsed()) return;
  if (current) loadStatus().catch(() => {}); // the next step will say what is wrong
  else step(advance);
}, LOOK_AGAIN_MS);
step(advance);
