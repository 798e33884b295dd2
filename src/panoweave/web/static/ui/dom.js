// DOM element builders. Text is never parsed as HTML, so file names need no escaping.

const ICONS = {
  check: "M10 3a7 7 0 100 14 7 7 0 000-14M15 15l6 6M7 10l2 2 4-4",
  remove: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  add: "M12 5v14M5 12h14",
  back: "M15 5l-7 7 7 7",
  close: "M6 6l12 12M18 6L6 18",
  crop: "M7 2v15h15M2 7h15v15",
  export: "M12 3v12M7 10l5 5 5-5M4 20h16",
  points: "M3 8a3 3 0 106 0 3 3 0 10-6 0M15 16a3 3 0 106 0 3 3 0 10-6 0M8.5 9.7l7 4.6",
  shortcuts: "M3 6h18v12H3zM7 10h.01M11 10h.01M15 10h2M8 14h8",
  level: "M2 12h6M16 12h6M12 4v4M12 16v4M8 12a4 4 0 108 0 4 4 0 10-8 0",
  view: "M2 12q10-14 20 0-10 14-20 0M9.5 12a2.5 2.5 0 105 0 2.5 2.5 0 10-5 0",
  mask: "M20 3l1 1-8 11-4-4zM8 14c-4 0-2 5-5 6 4 2 8 0 7-4",
  photos: "M2 5q10 4 20 0v14q-10-4-20 0zM5 15l4-4 3 3 3-2 4 3",
  rectify: "M7 4l12 3 2 13-18-2z",
  redo: "M15 4l5 5-5 5M20 9H9a5 5 0 000 10h4",
  undo: "M9 4L4 9l5 5M4 9h11a5 5 0 010 10h-4",
};

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** Create an element: `h("p.note", { id }, "text", child)`. Falsy children other than 0 are omitted. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...flattenChildren(children));
  return element;
}

/**
 * Replace the children of `element`. A focused input stays in the document, with its selection and what is being
 * typed, if the new children have the same input at the same depth. Any other control only regains the focus.
 */
export function replaceChildren(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement.id && document.activeElement;
  const content = h("div", {}, children);
  const successor = focused ? content.querySelector(`#${CSS.escape(focused.id)}`) : null;
  if (successor?.matches("input:not([type=radio], [type=checkbox])") && successor.name === focused.name) {
    const [oldPath, newPath] = [listAncestors(focused, element), listAncestors(successor, content)];
    if (oldPath.length === newPath.length) {
      oldPath.forEach((node, depth) => replaceSiblings(node, newPath[depth]));
      return updateInput(focused, successor);
    }
  }
  element.replaceChildren(...content.childNodes);
  if (successor) successor.focus({ preventScroll: true });
}

/** Return `node` and its ancestors below `root`. */
const listAncestors = (node, root) => (node === root ? [] : [node, ...listAncestors(node.parentNode, root)]);

function replaceSiblings(node, newNode) {
  const siblings = [...newNode.parentNode.childNodes];
  for (const sibling of [...node.parentNode.childNodes]) if (sibling !== node) sibling.remove();
  node.before(...siblings.slice(0, siblings.indexOf(newNode)));
  node.after(...siblings.slice(siblings.indexOf(newNode) + 1));
}

function updateInput(input, successor) {
  const { value, onchange, oninput } = successor;
  Object.assign(input, { onchange, oninput });
  if (input.dataset.isEdited || input.value === value) return;
  input.value = value;
  input.select();
}

// Between these two events, an input holds text that the document does not have yet.
addEventListener("input", ({ target }) => (target.dataset.isEdited = "true"), { capture: true });
addEventListener("change", ({ target }) => delete target.dataset.isEdited, { capture: true });

export function createIcon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.ariaHidden = true;
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

export const createButton = (label, onclick, properties = {}) =>
  h("button", { type: "button", id: `button-${label.replace(/\W+/g, "-")}`, onclick, ...properties }, label);

export const createIconButton = (name, title, onclick, properties = {}) =>
  h("button.plain", { type: "button", id: name, title, ariaLabel: title, onclick, ...properties }, createIcon(name));

/** Create a row of mutually exclusive buttons. `titles` maps each value to its button text. */
export const createSegmentedControl = (label, titles, selectedValue, onSelect) =>
  h(
    "div.segments",
    { role: "group", ariaLabel: label },
    Object.entries(titles).map(([value, title]) =>
      createButton(title, () => onSelect(value), { ariaPressed: value === selectedValue }),
    ),
  );

export const createField = (label, input, properties = {}) =>
  h("div.field", properties, h("label", { htmlFor: input.id }, label), input);

export const createSection = (title, ...children) => h("section", {}, h("h2", {}, title), children);
export const createHint = (...text) => h("p.hint", {}, text);
export const createRow = (...children) => h("div.row", {}, children);

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatSize = (size) => size.map((side) => side.toLocaleString("en")).join(" × ");
export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatSentence = (text) => capitalizeText(text).replace(/\.?$/, ".");
