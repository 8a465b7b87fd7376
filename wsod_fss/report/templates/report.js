"use strict";
// File and class names are user input: they are inserted only as text nodes.

const PAGE_SIZE = 48;
const MAX_CARD_CAPTIONS = 6;
const MAX_BOX_CAPTIONS = 20;
const DENSE_INSTANCE_COUNT = 500;
const getElement = (id) => document.getElementById(id);
const classes = JSON.parse(getElement("class-data").textContent);
const images = JSON.parse(getElement("image-data").textContent);
// An object is a label and a score, followed by a detection's box or an instance's outline.
const objectLength = images.find((image) => image.objects.length)?.objects[0].length;
const hasBoxes = objectLength === 6;
const hasInstances = objectLength === 3;
const unit = hasBoxes ? "boxes" : hasInstances ? "objects" : "masks";
const formatCount = (number) => number.toLocaleString("en");

// `selectedClass` is "all", "none" or a class index.
// `matches` pairs images with their filtered objects.
const state = { selectedClass: "all", page: 0, matches: [], detailIndex: 0 };

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const createHtml = (tag, attributes = {}, ...children) =>
  populateNode(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes = {}, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createSwatch = (label) =>
  createHtml("span", { class: "swatch", style: `background: ${classes[label].color}` });
const formatCaption = ([label, score]) => `${classes[label].name} ${score.toFixed(2)}`;
const groupByLabel = (objects) => [...new Set(objects.map((item) => item[0]))]
  .map((label) => [label, objects.filter((item) => item[0] === label)]);

function renderPreview({ image, objects }, fontSizeRatio) {
  const [width, height] = image.size;
  const fontSize = Math.max(width, (height * 4) / 3) * fontSizeRatio;
  const overlay = createSvg("g", { class: "overlay", "font-size": fontSize });
  const instanceClass = objects.length > DENSE_INSTANCE_COUNT ? "instances dense" : "instances";
  const pathClass = hasInstances ? instanceClass : hasBoxes ? "secondary" : "";
  for (const [label, items] of groupByLabel(objects)) {
    const { color } = classes[label];
    const d = hasInstances ? items.map((item) => item[2]).join("") : image.contours[label];
    // Contours pass through pixel centers.
    const style = { fill: color, stroke: color, transform: "translate(.5 .5)" };
    if (d) overlay.append(createSvg("path", { d, class: pathClass, ...style }));
  }
  for (const item of hasBoxes ? [...objects].reverse() : []) {
    const [label, , x, y, right, bottom] = item;
    const { color } = classes[label];
    const box = { x, y, width: right - x, height: bottom - y };
    const textPosition = { x: x + fontSize / 3, y: y + fontSize * 1.1 };
    overlay.append(createSvg("rect", { class: "box", fill: "none", stroke: color, ...box }));
    if (objects.length <= MAX_BOX_CAPTIONS) {
      overlay.append(createSvg("text", { ...textPosition, fill: "white" }, formatCaption(item)));
    }
  }
  const thumbnail = createSvg("image", { href: image.files[0], width, height });
  const viewBox = `0 0 ${width} ${height}`;
  return createSvg("svg", { class: "preview", viewBox }, thumbnail, overlay);
}

function renderCard(match, index) {
  const showsCounts = hasInstances || (hasBoxes && match.objects.length > MAX_CARD_CAPTIONS);
  const captions = showsCounts
    ? groupByLabel(match.objects).map(([label, items]) =>
      [label, `${classes[label].name} × ${formatCount(items.length)}`])
    : match.objects.map((item) => [item[0], formatCaption(item)]);
  const parts = captions.slice(0, MAX_CARD_CAPTIONS)
    .flatMap(([label, caption]) => [createSwatch(label), `${caption}\u2003`]);
  const node = createHtml(
    "button",
    { class: "card", title: match.image.name },
    renderPreview(match, 0.045),
    createHtml("span", { class: "name truncated" }, match.image.name),
    createHtml("span", { class: "muted truncated" },
      ...(parts.length ? parts : ["no predictions"])),
  );
  node.onclick = () => showDetail(index);
  return node;
}

function renderHeatmaps(image) {
  const [width, height] = image.size;
  const spriteSheet = {
    href: image.files[1],
    width: width * image.stages.length,
    height: height * image.heatmap_classes.length,
    preserveAspectRatio: "none",
  };
  // The inner element crops the sprite sheet to one tile, whatever shape the outer one is given.
  const renderTile = (row, column) =>
    createSvg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "xMinYMin" },
      createSvg("svg", { width, height },
        createSvg("image", { ...spriteSheet, x: -column * width, y: -row * height })));
  return image.heatmap_classes.flatMap(([label, presence], row) => [
    createHtml("h3", {}, createSwatch(label), classes[label].name,
      createHtml("span", { class: "muted" }, ` · presence ${presence.toFixed(2)}`)),
    createHtml("div", { class: "stages" }, ...image.stages.map((stage, column) =>
      createHtml("figure", {}, renderTile(row, column),
        createHtml("figcaption", { class: "muted" }, `${stage} map`)))),
  ]);
}

function showDetail(index) {
  const match = state.matches[index];
  if (!match) return;
  state.detailIndex = index;
  getElement("detail-name").textContent = match.image.name;
  getElement("detail-image").replaceChildren(renderPreview(match, 0.024));
  getElement("heatmaps").replaceChildren(...renderHeatmaps(match.image));
  if (match.image.stages.length) {
    getElement("heatmaps").append(
      createHtml("p", { class: "muted" }, "Heatmaps range from dark blue (0) to red (1)."));
  }
  if (!getElement("detail").open) getElement("detail").showModal();
}

function showPage(page) {
  state.page = page;
  const total = state.matches.length;
  const start = page * PAGE_SIZE;
  const pageMatches = state.matches.slice(start, start + PAGE_SIZE);
  getElement("images").replaceChildren(
    ...pageMatches.map((match, offset) => renderCard(match, start + offset)));
  getElement("page-range").textContent = total
    ? `Images ${formatCount(start + 1)}–${formatCount(start + pageMatches.length)} ` +
      `of ${formatCount(total)}`
    : "No image matches.";
  getElement("previous").disabled = page === 0;
  getElement("next").disabled = start + PAGE_SIZE >= total;
  scrollTo(0, 0);
}

function createClassRow(key, ...title) {
  const cells = [
    createHtml("span", { class: "truncated" }, ...title), createHtml("span"), createHtml("span"),
  ];
  const node = createHtml("button", { class: "counts" }, ...cells);
  node.onclick = () => {
    state.selectedClass = key;
    applyFilters();
  };
  return [key, { node, imageCount: 0, objectCount: 0 }];
}

const rows = new Map([
  createClassRow("all", "All images"),
  ...classes.map(({ name }, label) => createClassRow(label, createSwatch(label), name)),
  createClassRow("none", "No predictions"),
]);

const getMaxScore = ({ objects }) => objects.reduce((best, item) => Math.max(best, item[1]), -1);
const comparators = {
  certainty: (a, b) => a.image.certainty - b.image.certainty,
  score: (a, b) => getMaxScore(b) - getMaxScore(a),
  name: () => 0, // The job lists images by name.
};
const normalizeText = (text) => text.normalize().toLowerCase();

function applyFilters() {
  const minScore = getElement("score").valueAsNumber;
  const search = normalizeText(getElement("search").value);
  const { selectedClass } = state;
  for (const row of rows.values()) row.imageCount = row.objectCount = 0;
  state.matches = [];
  for (const image of images) {
    if (search && !normalizeText(image.name).includes(search)) continue;
    let objects = image.objects.filter((item) => item[1] >= minScore);
    const keys = new Set(objects.length ? objects.map((item) => item[0]) : ["none"]).add("all");
    for (const key of keys) rows.get(key).imageCount += 1;
    for (const [label] of objects) rows.get(label).objectCount += 1;
    rows.get("all").objectCount += objects.length;
    if (selectedClass !== "all") objects = objects.filter((item) => item[0] === selectedClass);
    if (keys.has(selectedClass)) state.matches.push({ image, objects });
  }
  state.matches.sort(comparators[getElement("order").value]);
  for (const [key, row] of rows) {
    row.node.setAttribute("aria-pressed", key === selectedClass);
    row.node.children[1].textContent = formatCount(row.imageCount);
    row.node.children[2].textContent = key === "none" ? "" : formatCount(row.objectCount);
  }
  getElement("min-score").textContent = minScore.toFixed(2);
  showPage(0);
}

const showOverlays = () =>
  document.body.classList.toggle("overlays-hidden", !getElement("overlays").checked);

getElement("summary").textContent =
  `${formatCount(images.length)} ${images.length === 1 ? "image" : "images"}, ` +
  `${classes.length} ${classes.length === 1 ? "class" : "classes"}`;
getElement("unit").textContent = unit;
getElement("classes").append(...[...rows.values()].map((row) => row.node));
for (const id of ["order", "search", "score"]) getElement(id).oninput = applyFilters;
getElement("overlays").oninput = showOverlays;
getElement("previous").onclick = () => showPage(state.page - 1);
getElement("next").onclick = () => showPage(state.page + 1);
getElement("detail-previous").onclick = () => showDetail(state.detailIndex - 1);
getElement("detail-next").onclick = () => showDetail(state.detailIndex + 1);
getElement("detail-close").onclick = () => getElement("detail").close();
getElement("detail").onkeydown = ({ key }) => {
  if (key === "ArrowLeft") showDetail(state.detailIndex - 1);
  if (key === "ArrowRight") showDetail(state.detailIndex + 1);
};
showOverlays();
applyFilters();
