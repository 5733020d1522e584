// Small parts of the page. Names reach the document only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Isolated, so that a name written from right to left cannot reorder the words around it.
export const named = (name) => element("bdi", { title: name }, name);

export const number = (value) => value.toLocaleString("en");
export const counted = (count, one, many) => `${number(count)} ${count === 1 ? one : many}`;
export const rate = (share) => `${Number((100 * share).toPrecision(6))}%`;

// Rounding must not make a certainty of a probability.
export function percent(share) {
  if (share > 0.999) return ">99.9%";
  return share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

// The first few names, and a button for the rest.
export function chips(names, limit) {
  const list = element("div", { className: "chips", tabIndex: -1 }, ...names.slice(0, limit).map(named));
  if (names.length <= limit) return list;
  const more = element("button", { type: "button", className: "link" }, `and ${number(names.length - limit)} more`);
  more.onclick = () => {
    more.replaceWith(...names.slice(limit).map(named));
    list.classList.add("all");
    list.tabIndex = 0;
    list.focus();
  };
  list.append(more);
  return list;
}
