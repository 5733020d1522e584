// The review page's buttons for the classes: their order, their keys and the search among them.

import { byId, counted, element, named } from "./elements.js";

// N, S and U are taken by the page's other buttons.
const KEYS = [..."1234567890abcdefghijklmopqrtvwxyz"];
const SHOWN_OF_MANY = 10;

const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[\s_-]+/g, " ").trim().toLowerCase();

// The name itself comes first, then names that begin with the words, then those that hold them.
function matching(names, text) {
  const wanted = plain(text);
  if (!wanted) return names;
  const place = (name) => (name === text ? -2 : plain(name) === wanted ? -1 : Math.sign(plain(name).indexOf(wanted)));
  return names.filter((name) => plain(name).includes(wanted)).sort((a, b) => place(a) - place(b));
}

// Where there are keys enough, a class has the same key for every picture. Otherwise a key means a place in the list.
export function showLabels(classes, shortList, choose) {
  const areFew = classes.length <= KEYS.length;
  const likely = shortList.filter((name) => classes.includes(name));
  const found = matching([...new Set([...likely, ...classes])], byId("search").value);
  const shown = areFew ? found : found.slice(0, SHOWN_OF_MANY);
  const buttons = shown.map((name, place) => {
    const key = KEYS[areFew ? classes.indexOf(name) : place];
    const className = name === likely[0] ? "likely" : "";
    const properties = { type: "button", className, ariaKeyShortcuts: key, onclick: () => choose(name) };
    return element("button", properties, element("kbd", {}, key), named(name));
  });
  byId("labels").replaceChildren(...buttons);
  byId("search").hidden = classes.length <= SHOWN_OF_MANY;
  const rest = found.length - shown.length;
  byId("others").textContent = rest
    ? `Search for any of ${counted(rest, "more class", "more classes")}.`
    : found.length ? "" : "No class has that name.";
}
