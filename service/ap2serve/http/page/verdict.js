// What to do with an answer, in plain words.

import { byId, chips, counted, element, named, percent, rate } from "./elements.js";

// Only words the model's own probability, where there is no certified decision. It promises nothing.
const CONFIDENT_FROM = 0.9;

export function showVerdict(model, answer) {
  const { tone, title, reason } = judge(model, answer);
  byId("lead").dataset.tone = tone;
  byId("decision").textContent = title;
  byId("reason").textContent = reason;
  byId("answer").replaceChildren(...(model.multilabel ? labels(answer.main) : label(answer.main)));
  if (answer.unpromised) byId("rates").hidden = true;
  byId("undecided").textContent = answer.main.decision ? "" : whyUndecided(model, answer);
}

// Null if the reply's options hold no promise.
export function promised({ max_error, max_miss }) {
  const parts = Object.entries(max_miss ?? {}).map(([name, share]) => `${rate(share)} of the ${name} images are accepted under another label`);
  if (max_error) parts.unshift(`${rate(max_error)} of accepted answers are wrong`);
  return parts.length ? `On images like those that the model was calibrated on, at most ${parts.join(", and at most ")} (at 95% confidence).` : null;
}

function judge(model, { main, shown, options, unpromised, reviewReason }) {
  if (reviewReason) return { tone: "review", title: "Have a person check this", reason: reviewReason };
  if (shown.unfamiliar) {
    return {
      tone: "unfamiliar",
      title: "Do not trust this answer",
      reason: "This image is unlike those that the model was calibrated on, so even a high probability means little.",
    };
  }
  if (main.decision === "accept") {
    return {
      tone: "accept",
      title: "Accept this answer",
      reason: promised(options),
    };
  }
  if (main.decision === "review") {
    return {
      tone: "review",
      title: "Have a person check this",
      reason: `The model is not sure enough here. To keep mistakes within ${rate(options.max_error ?? Math.min(...Object.values(options.max_miss)))}, it accepts only its surer answers.`,
    };
  }
  if (unpromised) {
    const averaged = options.input_variance ? ", averaged over all draws of the noise" : "";
    return { tone: "neutral", title: `No decision under ${unpromised}`, reason: `This is the model's best guess at the altered picture${averaged}.` };
  }
  if (model.multilabel) {
    const unsure = main.probabilities.filter((p) => Math.max(p, 1 - p) < CONFIDENT_FROM).length;
    const range = `between ${rate(1 - CONFIDENT_FROM)} and ${rate(CONFIDENT_FROM)}`;
    return {
      tone: unsure ? "unsure" : "neutral",
      title: unsure ? `The model is unsure of ${counted(unsure, "label", "labels")}` : "The model is confident",
      reason: `${unsure ? counted(unsure, "label has", "labels have") : "No label has"} a probability ${range}.`,
    };
  }
  const confident = main.confidence >= CONFIDENT_FROM;
  return {
    tone: confident ? "neutral" : "unsure",
    title: confident ? "The model is confident" : "The model is unsure",
    reason: `Its best guess has a probability ${confident ? "of at least" : "below"} ${rate(CONFIDENT_FROM)}.`,
  };
}

const source = ({ method }) => `by ${method.toUpperCase()}`;

function label(main) {
  const name = Object.assign(named(main.label), { id: "label", className: main.label.length > 30 ? "long" : "" });
  return [name, element("span", { id: "confidence" }, `${percent(main.confidence)} likely, ${source(main)}`)];
}

function labels(main) {
  const found = main.labels.length ? chips(main.labels, 6) : element("span", { id: "label" }, "No label");
  return [found, element("span", { id: "confidence" }, `more than 50% likely, ${source(main)}`)];
}

function whyUndecided(model, { main, unpromised }) {
  const lowest = model.lowest_max_error[main.method];
  if (model.multilabel) return "Each label is judged by itself. A multi-label model gives no decision to accept or review.";
  if (unpromised) return `No error rate can be promised under ${unpromised}.`;
  if (lowest === undefined) {
    return "This model cannot promise an error rate, so it gives no decision to accept or review. Running “ap2 calibrate” on labelled images adds that.";
  }
  return `There is no decision to accept or review: the lowest error rate that this model can promise is ${percent(lowest)}. More calibration images may lower it.`;
}
