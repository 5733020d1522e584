// The table of each class's probability under each method.

import { byId, counted, element, named, number, percent } from "./elements.js";

const FIRST_ROWS = 5;
const MORE_ROWS = 20;
const SEARCH_ABOVE = 10;
const RANDOM_PARTS = {
  dropout: "parts of the network are switched off at random (dropout)",
  head: "features before the last layer are switched off at random (dropout)",
  posterior: "the last layer's weights vary as far as the data allows",
};

let current = null;
let rows = FIRST_ROWS;

// A column has a `method`, and then either an `estimate` and its `milliseconds`, an `error`, or neither as yet.
export function showComparison(model, answer) {
  if (current?.model !== model) [rows, byId("search").value] = [FIRST_ROWS, ""];
  current = { model, answer };
  byId("comparison-title").textContent = model.multilabel ? "Each label's probability" : "Each class's probability";
  byId("search").hidden = model.classes.length <= SEARCH_ABOVE;
  byId("methods").replaceChildren(
    element("th", { scope: "col" }, model.multilabel ? "Label" : "Class"),
    ...answer.columns.map((column) => heading(column, answer.options.input_variance)),
  );
  byId("legend").textContent = legend(model, answer);
  showRows();
}

function showRows() {
  const { model: { classes, multilabel }, answer: { main, columns } } = current;
  const sought = byId("search").value.trim().toLowerCase();
  const matching = [...classes.keys()]
    .filter((k) => classes[k].toLowerCase().includes(sought))
    .sort((a, b) => main.probabilities[b] - main.probabilities[a]);
  byId("classes").replaceChildren(
    ...matching.slice(0, rows).map((k) =>
      element("tr", {}, element("th", { scope: "row" }, named(classes[k])), ...columns.map((column) => cell(column, k))),
    ),
  );
  byId("classes").classList.toggle("multilabel", multilabel);
  byId("more").hidden = matching.length <= rows;
  if (matching.length > rows) byId("shown").textContent = `The likeliest ${rows} of ${number(matching.length)}.`;
  else byId("shown").textContent = sought ? `${counted(matching.length, "name matches", "names match")}.` : "";
}

function heading({ method, milliseconds, error }, variance) {
  const samples = Number(method.split("-")[1]);
  const [title, note] = {
    ap2: ["AP2", "finds the spread in one run"],
    ap1: ["Ordinary (AP1)", variance ? "sees the noisy image" : "the model as usual, no spread"],
  }[method] ?? ["Sampling (MC)", `${samples} random runs`];
  const time = milliseconds === undefined ? "waiting…" : `${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`;
  return element("th", { scope: "col", className: method }, title, element("small", {}, note), element("small", {}, error ? "failed" : time));
}

function cell({ method, estimate }, k) {
  const track = element("div", { className: "track" });
  if (!estimate) return element("td", { className: method }, "–", track);
  const probability = estimate.probabilities[k];
  const bar = track.appendChild(element("div", { className: "bar" }));
  bar.style.width = `${100 * probability}%`;
  const deviation = Math.sqrt(estimate.variances?.[k] ?? 0);
  if (deviation < 0.0005) return element("td", { className: method }, percent(probability), track);
  const whisker = track.appendChild(element("div", { className: "whisker" }));
  whisker.style.left = `${100 * Math.max(probability - deviation, 0)}%`;
  whisker.style.right = `${100 * Math.max(1 - probability - deviation, 0)}%`;
  const spread = element("span", {}, `± ${(100 * deviation).toFixed(1)}`);
  return element("td", { className: method }, percent(probability), " ", spread, track);
}

function legend({ noise, multilabel }, { columns, options }) {
  const causes = [RANDOM_PARTS[noise], options.input_variance && "noise is added to the pixels"].filter(Boolean);
  const sampling = columns.find(({ method }) => method.startsWith("mc-"));
  return [
    multilabel && "A label counts as present beyond the mark at 50%.",
    causes.length
      ? `The spread (±, and the whisker) is how far a probability moves when ${causes.join(" and ")}: one standard deviation.`
      : "This model has no randomness of its own. Add pixel noise to see how far its probabilities move.",
    sampling && "Sampling measures it by running the model many times. AP2 works it out in one run, and gives the answer above.",
    sampling?.error && `Sampling failed. ${sampling.error}`,
  ].filter(Boolean).join(" ");
}

byId("search").oninput = showRows;
byId("more").onclick = () => {
  rows += MORE_ROWS;
  showRows();
};
