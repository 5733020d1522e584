// What the audits say of each model in service, and the notices of a broken or unchecked promise.

import { byId, counted, element, named, number, rate } from "./elements.js";

const share = (value) => `${(100 * value).toFixed(1)}%`;

export function showAudits({ models, audit_share }) {
  const versions = models.flatMap(({ model, versions }) => versions.map((each) => ({ ...each, name: `${model} v${each.version}` })));
  const notices = versions.flatMap(notice);
  // A screen reader would read an alert again each time that it is replaced.
  if (notices.map((each) => each.textContent).join("") !== byId("notices").textContent) byId("notices").replaceChildren(...notices);
  const method = `${rate(audit_share)} of all images are drawn at random for an audit. Only their labels count here. Each range holds the true figure at 95% confidence, however often you look.`;
  byId("audits").replaceChildren(...versions.flatMap(figures), element("p", { className: "note" }, method));
  byId("audits").hidden = !versions.length;
}

function notice({ name, stopped, unchecked }) {
  if (!stopped && !unchecked) return [];
  const [tone, state, text] = stopped
    ? ["unfamiliar", "broken", stopped]
    : ["review", "unchecked", "Until audits have labels, nobody knows how often it is wrong."];
  const line = element("p", { className: "card" }, element("strong", {}, "The promise of ", named(name), ` is ${state}. `), text);
  line.dataset.tone = tone;
  return [line];
}

function figures({ name, rates }) {
  const title = element("h2", {}, "Audits of ", named(name));
  return [title, rates.length ? element("dl", {}, ...rates.map(figure)) : element("p", {}, "No audit has a label yet.")];
}

function figure({ measure, class_name, promised, audits, count, rate: found, low, high }) {
  const title = {
    automated: ["Accepted without a person"],
    error: ["Wrong, among the accepted"],
    miss: [named(class_name), " accepted as something else"],
  }[measure];
  const detail = `${share(low)} to ${share(high)}, from ${number(count)} of ${counted(audits, "audit", "audits")}.`;
  return element(
    "div",
    {},
    element("dt", {}, ...title),
    element("dd", { className: "value" }, audits ? share(found) : "–"),
    element("dd", { className: "note" }, detail, promised ? ` Promised: at most ${rate(promised)}.` : ""),
  );
}
