// Several images at once: sorted into accepted and to review, corrected by the user, and saved as CSV.

import { byId, counted, element, named, number, percent } from "./elements.js";
import { loadView } from "./picture.js";
import { Failure, fetchJson } from "./server.js";
import { promised } from "./verdict.js";

const MOST_FILES = 100;
const COLUMNS = ["name", "label", "labelled_by", "decision", "model_label", "confidence", "note"];

// The user's labels for each file. They outlast a change of the rate, and a server that was away.
const corrections = new WeakMap();
let unsaved = false;

export function mayLeaveBatch() {
  unsaved &&= !confirm("Your corrections have not been saved. Leave them?");
  return !unsaved;
}
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());

// `options` are those of each prediction.
export async function sortFiles(model, files, options, signal) {
  if (files.length > MOST_FILES) {
    throw new Failure(`That is ${number(files.length)} files; the page takes ${MOST_FILES} at once. For more, use “ap2 predict”.`);
  }
  const rows = [];
  for (const file of files) {
    byId("waiting").textContent = `Image ${rows.length + 1} of ${files.length}…`;
    rows.push(await judged(model, file, options, signal));
  }
  show(model, rows);
}

async function judged(model, file, options, signal) {
  try {
    model.views ??= new WeakMap();
    if (!model.views.has(file)) model.views.set(file, await loadView(model, file, signal));
    const view = model.views.get(file);
    const reply = await fetchJson("page/predict", { ...model.query, ...options }, signal, view.png);
    const [main] = reply.predictions;
    const note = view.reviewReason ?? main.review_reason ?? (main.unfamiliar ? "Unlike the images that the model knows." : "");
    const decision = main.decision === "accept" && !note ? "accept" : "review";
    return { file, view, main, note, decision, options: reply.options, answer: main.labels ?? [main.label] };
  } catch (error) {
    if (!(error instanceof Failure) || error.needsKey || error.mayPass) throw error;
    return { file, note: error.message };
  }
}

function corrected(model, { file }) {
  const labels = corrections.get(file);
  return labels?.every((label) => model.classes.includes(label)) ? labels : undefined;
}

function show(model, rows) {
  const having = (decision) => rows.filter((row) => row.decision === decision);
  const count = () => {
    const open = having("review").filter((row) => !corrected(model, row)).length;
    byId("batch-title").textContent = `${counted(rows.length, "image", "images")}: ${having("accept").length} accepted, ${open} left to review`;
  };
  count();
  // What holds for them all, such as a broken promise, is said once.
  const notes = new Set(rows.filter(({ main }) => main).map(({ note }) => note));
  const [shared] = notes.size === 1 ? notes : [];
  const promise = promised(rows.find(({ options }) => options)?.options ?? {});
  byId("batch-promise").textContent = shared || promise || "No error rate is promised, so no answer is accepted.";
  for (const [id, decision] of [["to-review", "review"], ["accepted", "accept"], ["unread", undefined]]) {
    byId(id).hidden = !having(decision).length;
    byId(id).lastElementChild.replaceChildren(...having(decision).map((row) => card(model, row, shared, count)));
  }
  byId("save").onclick = () => save(model, rows);
}

function card(model, row, sharedNote, onChange) {
  const { file, view, main, note, answer } = row;
  if (!main) return element("li", {}, named(file.name), ": ", note);
  const picture = element("canvas", { width: view.bitmap.width, height: view.bitmap.height, role: "img", ariaLabel: file.name });
  picture.classList.toggle("coarse", view.bitmap.width <= 96);
  picture.getContext("2d").drawImage(view.bitmap, 0, 0);

  const select = element("select", { multiple: model.multilabel, ariaLabel: `Label of ${file.name}` });
  const item = element("li", {}, picture, named(file.name), select);
  const chosen = corrected(model, row) ?? (row.decision === "accept" ? answer : []);
  const ordered = new Set([...answer, ...(main.prediction_set ?? []), ...model.classes]);
  if (!model.multilabel) select.append(element("option", { disabled: true, selected: true }, "Choose…"));
  select.append(...[...ordered].map((name) => new Option(name, name, false, chosen.includes(name))));
  item.classList.toggle("corrected", Boolean(corrected(model, row)));
  select.onchange = () => {
    corrections.set(file, [...select.selectedOptions].map(({ value }) => value));
    item.classList.add("corrected");
    unsaved = true;
    onChange();
  };
  const likely = model.multilabel ? "" : `, ${percent(main.confidence)}`;
  item.append(element("small", {}, "Model: ", named(answer.join(", ") || "no label"), likely), element("small", {}, sharedNote ? "" : note));
  return item;
}

// As in `ap2 predict`: no control characters, and an apostrophe before what a spreadsheet would run as a formula.
function cell(value) {
  const text = String(value ?? "").replace(/\p{Cc}/gu, (letter) => `\\x${letter.charCodeAt(0).toString(16).padStart(2, "0")}`);
  const isFormula = /^\s*[=+\-@]/.test(text) && !/^[+-]?\d+(\.\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function save(model, rows) {
  const lines = rows.map((row) => {
    const [own, accepted] = [corrected(model, row), row.decision === "accept" ? row.answer : undefined];
    const by = own ? "person" : accepted && "model";
    return [row.file.name, (own ?? accepted)?.join("|"), by, row.decision, row.answer?.join("|"), row.main?.confidence?.toFixed(4), row.note];
  });
  // Without the byte order mark, Excel would not read it as UTF-8.
  const text = `\ufeff${[COLUMNS, ...lines].map((line) => `${line.map(cell).join(",")}\r\n`).join("")}`;
  element("a", { href: URL.createObjectURL(new Blob([text], { type: "text/csv" })), download: "answers.csv" }).click();
  unsaved = false;
}
