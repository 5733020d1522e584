// The prediction set, novelty, entropy and mutual information, each with what it means.

import { byId, chips, number, percent, rate } from "./elements.js";

const nats = (value) => `${value.toFixed(2)} nats`;

function show(id, value, meaning) {
  byId(id).querySelector(".value").replaceChildren(value);
  byId(id).querySelector("p").textContent = meaning;
}

export function showMeasures(model, answer) {
  const { main, shown, options } = answer;
  const count = model.classes.length;

  byId("set").hidden = model.multilabel;
  if (!model.multilabel) showSet(model, answer);

  if (shown.novelty === null) {
    show("novelty", "Not measured", "This model cannot tell when an image is unlike those that it knows. Running “ap2 calibrate” adds that.");
  } else {
    const image = options.input_variance ? "The noisy image shown" : "This image";
    show("novelty", percent(shown.novelty), `${image} looks more unusual than that share of familiar images, those that the model was calibrated on. Above 99%, it counts as unfamiliar.`);
  }

  const guess = model.multilabel
    ? `${nats(count * Math.LN2)} is a coin toss for ${count === 1 ? "the one label" : `each of the ${number(count)} labels`}`
    : `${nats(Math.log(count))} is a blind guess among the ${number(count)} classes`;
  show("entropy", nats(main.entropy), `0 is no doubt at all, and ${guess}.`);

  byId("information").hidden = main.mutual_information === null;
  if (main.mutual_information !== null) {
    const meaning = "The part of the total doubt that comes from random runs of the model disagreeing. The rest is doubt that they share.";
    show("information", nats(main.mutual_information), meaning);
  }
}

function showSet({ classes, sets_per_class }, { main, shown, options, unpromised }) {
  const members = main.prediction_set;
  byId("per-class-choice").hidden = !members || !sets_per_class.includes(main.method);
  if (!members) {
    const why = unpromised
      ? `Short lists are not fitted for ${unpromised}.`
      : "Running “ap2 calibrate” on at least 50 labelled images adds a list of the classes that may be right.";
    return show("set", "Not available", why);
  }
  const inSet = new Set(members);
  const total = classes.reduce((sum, name, k) => sum + inSet.has(name) * main.probabilities[k], 0);
  const images = options.coverage_per_class ? "each class's familiar images" : "familiar images";
  let meaning = `For ${rate(options.coverage)} of ${images}, this list holds the true class.`;
  if (shown.unfamiliar) meaning += " That does not apply to this one.";
  else if (total < options.coverage) meaning += ` That is an average: easy images make up for hard ones like this, whose list adds up to only ${percent(total)}.`;
  show("set", chips(members, 5), meaning);
}
