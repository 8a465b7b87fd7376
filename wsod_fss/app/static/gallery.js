// The page of thumbnails.

import { fetchResponse } from "./api.js";
import { createElement, getElement, hasContentChanged, setText } from "./dom.js";

/** Return the badge of an image that has an annotation or tags, or else "". */
export function describeLabelStatus(task, { tags, has_boxes: hasBoxes }) {
  if (!tags) return "";
  if (!tags.length) return "Negative";
  if (task === "segment") return "Support";
  return hasBoxes ? "Boxes" : "Tagged";
}

export const formatTags = (tags) => tags.map(([name, state]) => (state === 1 ? name : `${name}?`)).join(", ");

function formatCaption({ counts, tags, is_annotated: isAnnotated }) {
  if (!counts || isAnnotated) return formatTags(tags ?? []);
  return counts.map(([name, count]) => `${count} × ${name}`).join(", ") || "No objects";
}

function fillCard(card, task, item) {
  const path = `images/${item.index}/thumbnail?task=${task}&version=${item.version}`;
  const showError = (message) => preview.replaceWith(createElement("span", { className: "error", title: message }, message));
  const existing = card.querySelector("img");
  const preview = existing ?? createElement("img", { alt: "", loading: "lazy" });
  preview.onerror = () => fetchResponse(path).catch((error) => showError(error.message));
  if (preview.getAttribute("src") !== `/api/${path}`) preview.src = `/api/${path}`;
  card.title = item.certainty === null ? item.name : `${item.name}\nCertainty: ${item.certainty.toFixed(2)}`;
  card.replaceChildren(
    preview,
    createElement("strong", { className: "truncated" }, item.name),
    createElement("span", { className: "truncated muted" }, formatCaption(item)),
    createElement("span", { className: "badge" }, describeLabelStatus(task, item)),
  );
  if (item.error) showError(item.error);
}

export function renderGallery(state, task, currentIndex, onSelect) {
  const container = getElement("cards");
  const existingCards = new Map([...container.children].map((card) => [card.imageIndex, card]));
  const cards = state.items.map((item) => {
    const card = existingCards.get(item.index)
      ?? createElement("button", { className: "card", imageIndex: item.index, onclick: () => onSelect(item.index) });
    if (hasContentChanged(card, [task, item])) fillCard(card, task, item);
    card.ariaCurrent = item.index === currentIndex;
    return card;
  });
  if (hasContentChanged(container, cards.map((card) => card.imageIndex))) container.replaceChildren(...cards);

  const [start, total] = [state.page * state.page_size, state.order.length];
  const [first, last, count] = [start + 1, start + cards.length, total].map((value) => value.toLocaleString("en"));
  setText("page-range", total ? `${first}–${last} of ${count}` : "");
  getElement("no-matches").hidden = total > 0;
  getElement("previous-page").disabled = !start;
  getElement("next-page").disabled = start + cards.length >= total;
}
