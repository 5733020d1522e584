// Shows a reply. Names reach the document only as text nodes, never as markup.

const ROWS = 10;
const DESCRIPTIONS = { ap1: "plain pass", ap2: "one pass", mc: "sampling" };

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const nats = (value) => (value === null ? "n/a" : `${value.toFixed(3)} nats`);

function summary(estimate, k) {
  const spread = estimate.variances ? ` ± ${(100 * Math.sqrt(estimate.variances[k])).toFixed(1)}` : "";
  return percent(estimate.probabilities[k]) + spread;
}

function cell(estimate, k) {
  const probability = estimate.probabilities[k];
  const bar = element("div", { className: "bar" });
  bar.style.width = percent(probability);
  const track = element("div", { className: "track" }, bar);
  const deviation = Math.sqrt(estimate.variances?.[k] ?? 0);
  if (deviation >= 0.0005) {
    const whisker = element("div", { className: "whisker" });
    whisker.style.left = percent(Math.max(probability - deviation, 0));
    whisker.style.right = percent(Math.max(1 - probability - deviation, 0));
    track.append(whisker);
  }
  return element("td", { className: estimate.method }, summary(estimate, k), track);
}

function heading(method, milliseconds) {
  const note = `${DESCRIPTIONS[method.split("-")[0]]}, ${milliseconds.toFixed(milliseconds < 10 ? 2 : 0)} ms`;
  return element("th", { scope: "col" }, method.toUpperCase(), element("small", {}, note));
}

export function showReply({ classes, predictions: [main], options, timings_ms }) {
  byId("label").textContent = main.label;
  byId("confidence").textContent = summary(main, main.class_index);
  byId("unfamiliar").hidden = !main.unfamiliar;
  byId("entropy").textContent = nats(main.entropy);
  byId("information").textContent = nats(main.mutual_information);
  byId("novelty").textContent = main.novelty === null ? "n/a" : main.novelty.toFixed(2);
  byId("set-title").textContent = `${Math.round(100 * options.coverage)}% prediction set`;
  const noSet = options.input_variance ? "not fitted under noise" : "not fitted";
  byId("set").replaceChildren(...(main.prediction_set?.map((name) => element("bdi", {}, name)) ?? [noSet]));

  const estimates = [main, ...Object.values(main.comparisons)].sort((a, b) => a.method.localeCompare(b.method));
  const likeliest = [...classes.keys()].sort((a, b) => main.probabilities[b] - main.probabilities[a]);
  byId("methods").replaceChildren(
    element("th", { scope: "col" }, "Class"),
    ...estimates.map(({ method }) => heading(method, timings_ms[method])),
  );
  byId("classes").replaceChildren(
    ...likeliest.slice(0, ROWS).map((k) =>
      element("tr", {}, element("th", { scope: "row" }, classes[k]), ...estimates.map((each) => cell(each, k))),
    ),
  );
  byId("result").hidden = false;
}
