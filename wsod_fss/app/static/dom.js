// DOM helpers. Strings always become text nodes, so file and class names are never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const renderedContent = new WeakMap();

/** Whether `content` differs from the last call's for `element`. Skipping a render keeps the focus. */
export function hasContentChanged(element, content) {
  const [previous, current] = [renderedContent.get(element), JSON.stringify(content)];
  renderedContent.set(element, current);
  return previous !== current;
}

export function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}
