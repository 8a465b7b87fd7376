// Connects the editor, the gallery and the sidebar to the server.

import { ConnectionError, fetchResponse, requestJson } from "./api.js";
import { showExportDialog, showFitDialog, showImportDialog, showRenameDialog } from "./dialogs.js";
import { formatCount, getElement, setText } from "./dom.js";
import { Editor, EMPTY_SNAPSHOT, hasObjects } from "./editor.js";
import { describeLabelStatus, formatTags, renderGallery } from "./gallery.js";
import { renderActions, renderClasses, renderJob } from "./sidebar.js";

const DEFAULT_CLASS_NAME = "object";
const POLL_INTERVAL_MS = { busy: 400, idle: 2500 };
const HINTS = {
  box: "Drag to draw a box. Click a box to move, resize or relabel it. Mark every object in the image.",
  brush: "Paint every object of the class. Scroll to zoom.",
  eraser: "Erase from the mask. Scroll to zoom.",
};

const savedLocation = new URLSearchParams(location.hash.slice(1));
const query = {
  task: savedLocation.get("task") === "detect" ? "detect" : "segment",
  current: Math.abs(parseInt(savedLocation.get("image"), 10)) || 0,
  sort: "certainty",
  filter: "all",
  search: "",
  page: 0,
};
/** The last response of /api/state. */
let state = null;
/** The task, index and version of the editor's content, which lags `query` while an image loads. */
let displayed = null;
/** The last position of the current image in `state.order`, from which a filter may remove it. */
let position = 0;
let actionQueue = Promise.resolve();
let pendingSaveCount = 0;
let pollTimer = null;

const editor = new Editor(getElement("stage"), {
  getColor: (name) => (state.classes.find((item) => item.name === name) ?? { color: [255, 213, 64] }).color,
  onSave: saveSnapshot,
  onUpdate: renderEditorControls,
});

function showAlert(message) {
  setText("alert-text", message);
  getElement("alert").hidden = !message;
}

/** Run `action` after all earlier ones, so that fast input applies in order, then refresh the page. */
function enqueueAction(action = () => {}) {
  const reportError = (error) => showAlert(error.message);
  actionQueue = actionQueue.then(action).catch(reportError).then(refreshState).catch(reportError);
  return actionQueue;
}

function enqueueSave(save) {
  pendingSaveCount++;
  setText("save-status", "Saving…");
  return enqueueAction(async () => {
    let status = "Not saved";
    try {
      await save();
      status = pendingSaveCount > 1 ? "Saving…" : "Saved";
    } finally {
      pendingSaveCount--;
      setText("save-status", status);
      getElement("save-status").className = status === "Not saved" ? "error" : "muted";
    }
  });
}

async function refreshState() {
  clearTimeout(pollTimer);
  try {
    state = await requestJson("GET", `state?${new URLSearchParams(query)}`);
  } finally {
    pollTimer = setTimeout(enqueueAction, POLL_INTERVAL_MS[state?.job?.status === "running" ? "busy" : "idle"]);
  }
  if (getElement("alert-text").textContent === new ConnectionError().message) showAlert("");
  getElement("welcome").hidden = Boolean(state.directory);
  getElement("workspace").hidden = getElement("tasks").hidden = !state.directory;
  setText("project-path", state.project);
  if (!state.directory) return;

  [query.page, query.current] = [state.page, state.current.index];
  if (state.order.includes(query.current)) position = state.order.indexOf(query.current);
  history.replaceState(null, "", `/#task=${query.task}&image=${query.current}`);
  document.body.dataset.task = query.task;
  if (!state.classes.some(({ name }) => name === editor.className)) editor.className = state.classes[0]?.name ?? DEFAULT_CLASS_NAME;
  setText("directory", `${formatCount(state.image_count, "image")} in ${state.directory.split(/[\\/]/).at(-1)}/`);
  renderActions(state, query.task);
  renderJob(state.job);
  renderGallery(state, query.task, query.current, (index) => enqueueAction(() => { query.current = index; }));
  await loadCurrentImage();
  editor.render();
}

/** Load the current image if it is not in the editor, or else its prediction if that changed. */
async function loadCurrentImage() {
  const { task, current: index } = query;
  const { version } = state.current;
  const isDisplayed = displayed?.task === task && displayed.index === index && !displayed.isStale;
  if (isDisplayed && (displayed.version === version || !editor.image || editor.snapshot.isAnnotation || editor.isDragging)) return;
  let [image, snapshot, message] = [null, EMPTY_SNAPSHOT, ""];
  try {
    const [details, bitmap] = await Promise.all([
      requestJson("GET", `images/${index}?task=${task}`),
      isDisplayed || fetchResponse(`images/${index}/pixels`).then((response) => response.blob()).then(createImageBitmap),
    ]);
    const prediction = { ...EMPTY_SNAPSHOT, ...details.prediction };
    image = { bitmap, prediction, size: details.size, editorSize: details.editor_size };
    snapshot = details.annotation ? { ...details.annotation, isAnnotation: true } : prediction;
  } catch (error) {
    if (error instanceof ConnectionError) throw error;
    message = error.message;
  }
  displayed = { task, index, version };
  setText("image-error", message);
  if (isDisplayed && image) {
    editor.showPrediction(image.prediction);
  } else {
    editor.openImage(image, snapshot);
    document.querySelector(".card[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  }
}

function getHint() {
  const { boxes, runs, classes, isAnnotation } = editor.snapshot;
  const { tags } = state.current;
  if (!editor.image) return "";
  if (!editor.isOverlayVisible) return "The overlay is hidden. Press V to show it.";
  if (editor.tool === "tag") {
    return tags ? `Tags: ${formatTags(tags) || "none"}` : "Press 1 to 9 for each class in the image, or 0 for none. Then press →.";
  }
  if (editor.tool === "box" && runs.length && !isAnnotation) return "Correct the mask with the Brush and the Eraser, or draw boxes to replace it.";
  const paintedNames = new Set(runs.map(([label]) => classes[label - 1]));
  const mixedBox = boxes.find(({ name }) => paintedNames.has(name));
  return mixedBox ? `"${mixedBox.name}" has a mask here, so its boxes are ignored. Paint those objects instead.` : HINTS[editor.tool] ?? "";
}

function renderEditorControls() {
  if (!state?.directory) return;
  const [{ current }, { snapshot, tool }] = [state, editor];
  for (const button of getElement("tasks").children) button.ariaPressed = button.dataset.task === query.task;
  for (const button of getElement("tools").children) button.ariaPressed = button.dataset.tool === tool;
  const presentNames = (current.tags ?? []).filter(([, tagState]) => tagState === 1).map(([name]) => name);
  renderClasses(state.classes, query.task, tool === "tag" ? presentNames : [editor.className], { onSelect: selectClass, onRename: renameClass });
  setText("image-name", current.name);
  setText("image-status", describeLabelStatus(query.task, current) || (current.counts ? "Prediction" : ""));
  setText("hint", getHint());
  setText("zoom-reset", `${Math.round(editor.scale * 100)}%`);
  setText("accept", query.task === "segment" ? "Add as support" : "Accept boxes");
  getElement("directory").title = state.directory;
  getElement("image-name").title = current.name;
  getElement("brush-size").hidden = !["brush", "eraser"].includes(tool);
  getElement("delete-box").hidden = !editor.selectedBox;
  getElement("undo").disabled = !editor.canUndo;
  getElement("redo").disabled = !editor.canRedo;
  getElement("accept").disabled = snapshot.isAnnotation || !hasObjects(snapshot);
  getElement("mark-negative").disabled = !editor.image;
  getElement("clear").disabled = !(tool === "tag" ? current.tags : snapshot.isAnnotation);
}

function saveSnapshot(snapshot) {
  const path = `images/${displayed.index}/annotation?task=${displayed.task}`;
  const needsClassName = !state.classes.length && hasObjects(snapshot);
  enqueueSave(() => requestJson(snapshot.isAnnotation ? "PUT" : "DELETE", path, snapshot));
  if (needsClassName) renameClass(DEFAULT_CLASS_NAME);
}

/** Save `getTags(tags)` for the image that is current once the earlier actions have finished. */
function updateTags(getTags) {
  enqueueSave(() => requestJson("PUT", `images/${query.current}/tags`, { tags: getTags(state.current.tags) }));
}

function selectClass(name) {
  editor.selectClass(name);
  if (editor.tool !== "tag") return;
  updateTags((tags) => {
    const states = new Map(tags);
    if (states.get(name) === 1) states.delete(name);
    else states.set(name, 1);
    return states.size ? [...states] : null;
  });
}

async function renameClass(name) {
  const index = state.classes.findIndex((item) => item.name === editor.className);
  if (!(await showRenameDialog(name))) return;
  await enqueueAction(() => { displayed.isStale = true; }); // The editor's snapshots have the old name.
  editor.selectClass(state.classes[index]?.name ?? editor.className);
}

function selectTool(tool) {
  const taskName = document.querySelector(`[data-tool=${tool}]`).dataset.for;
  if (!taskName || taskName === query.task) editor.selectTool(tool);
}

function selectTask(task) {
  enqueueAction(() => {
    Object.assign(query, { task, page: 0 });
    selectTool(task === "detect" && !state?.model ? "tag" : "box");
  });
}

function stepImage(step) {
  enqueueAction(() => {
    const wasRemoved = state.order[position] !== query.current;
    const target = position + (wasRemoved && step > 0 ? 0 : step);
    if (target in state.order) Object.assign(query, { current: state.order[target], page: Math.floor(target / state.page_size) });
  });
}

function updateGallery(getChanges) {
  enqueueAction(() => {
    Object.assign(query, getChanges());
    getElement("cards").scrollTop = position = 0;
  });
}

function setBrushDiameter(diameter) {
  getElement("brush-size").value = diameter;
  editor.brushDiameter = getElement("brush-size").valueAsNumber;
  editor.render();
}

/** Replace the content of the image that is current once the earlier actions have finished. */
function replaceSnapshot(getSnapshot) {
  enqueueAction(() => {
    const snapshot = editor.image && getSnapshot(editor.snapshot);
    if (snapshot) editor.applySnapshot(snapshot);
  });
}

function markNegative() {
  if (editor.tool === "tag") return updateTags(() => []);
  enqueueAction(() => {
    editor.applySnapshot({ ...EMPTY_SNAPSHOT, isAnnotation: true });
    // `fit` keeps the tags of an image without boxes.
    const path = `images/${query.current}/tags`;
    if (query.task === "detect" && state.current.tags?.length) enqueueSave(() => requestJson("PUT", path, { tags: [] }));
  });
}

const CLICK_ACTIONS = {
  "undo": () => editor.moveInHistory(-1),
  "redo": () => editor.moveInHistory(1),
  "delete-box": () => editor.deleteSelectedBox(),
  "zoom-in": () => editor.zoomBy(1.4),
  "zoom-out": () => editor.zoomBy(1 / 1.4),
  "zoom-reset": () => editor.fitImage(),
  "previous-image": () => stepImage(-1),
  "next-image": () => stepImage(1),
  "previous-page": () => updateGallery(() => ({ page: Math.max(0, query.page - 1) })),
  "next-page": () => updateGallery(() => ({ page: query.page + 1 })),
  "accept": () => replaceSnapshot((snapshot) => hasObjects(snapshot) && { ...snapshot, isAnnotation: true }),
  "mark-negative": markNegative,
  "clear": () => (editor.tool === "tag" && !editor.snapshot.isAnnotation ? updateTags(() => null) : replaceSnapshot(() => editor.image.prediction)),
  "predict": () => enqueueAction(() =>
    requestJson("POST", "jobs/predict", { task: query.task, first_indices: state.items.map(({ index }) => index) })),
  "cancel-job": () => enqueueAction(() => requestJson("POST", "jobs/cancel")),
  "open-import": () => showImportDialog().then(() => enqueueAction()),
  "open-fit": () => actionQueue.then(() => showFitDialog(Boolean(state.model))).then(() => enqueueAction()),
  "open-export": () => actionQueue.then(() => showExportDialog(query.task, state.formats)).then(() => enqueueAction()),
  "open-log": () => getElement("log-dialog").showModal(),
  "open-help": () => getElement("help-dialog").showModal(),
  "close-alert": () => showAlert(""),
};

const KEY_ACTIONS = {
  "arrowleft": CLICK_ACTIONS["previous-image"],
  "arrowright": CLICK_ACTIONS["next-image"],
  "delete": CLICK_ACTIONS["delete-box"],
  "backspace": CLICK_ACTIONS["delete-box"],
  "0": CLICK_ACTIONS["mark-negative"],
  "a": CLICK_ACTIONS.accept,
  "r": () => getElement("predict").click(),
  "+": CLICK_ACTIONS["zoom-in"],
  "=": CLICK_ACTIONS["zoom-in"],
  "-": CLICK_ACTIONS["zoom-out"],
  "f": CLICK_ACTIONS["zoom-reset"],
  "?": CLICK_ACTIONS["open-help"],
  "t": () => selectTool("tag"),
  "b": () => selectTool("box"),
  "p": () => selectTool("brush"),
  "e": () => selectTool("eraser"),
  "h": () => selectTool("pan"),
  "escape": () => selectTool(editor.tool),
  "[": () => setBrushDiameter(editor.brushDiameter - 4),
  "]": () => setBrushDiameter(editor.brushDiameter + 4),
  "/": () => getElement("class-name").focus(),
  "v": () => {
    editor.isOverlayVisible = !editor.isOverlayVisible;
    selectTool(editor.tool);
  },
};

function findKeyAction(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) {
    return { z: event.shiftKey ? CLICK_ACTIONS.redo : CLICK_ACTIONS.undo, y: CLICK_ACTIONS.redo }[key];
  }
  const className = /^[1-9]$/.test(key) && state.classes[key - 1]?.name;
  return !event.altKey && (className ? () => selectClass(className) : KEY_ACTIONS[key]);
}

document.onkeydown = (event) => {
  if (!state?.directory || !event.key || document.querySelector("dialog[open]")) return;
  if (event.target.matches("input:not([type=range]), select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const action = findKeyAction(event);
  if (!action) return;
  event.preventDefault();
  action();
};

for (const [id, action] of Object.entries(CLICK_ACTIONS)) getElement(id).onclick = action;
for (const button of getElement("tasks").children) button.onclick = () => selectTask(button.dataset.task);
for (const button of getElement("tools").children) button.onclick = () => selectTool(button.dataset.tool);
for (const id of ["search", "sort", "filter"]) {
  getElement(id).value = query[id];
  getElement(id).oninput = ({ target }) => {
    updateGallery(() => ({ [id]: target.value, page: 0 }));
    if (id !== "search") target.blur();
  };
}
getElement("brush-size").oninput = ({ target }) => setBrushDiameter(target.value);

getElement("add-class").onsubmit = (event) => {
  event.preventDefault();
  const input = getElement("class-name");
  const { value } = input;
  input.value = "";
  input.blur();
  enqueueAction(async () => {
    const { name } = await requestJson("POST", "classes", { name: value });
    const isNew = !state.classes.some((item) => item.name === name);
    await refreshState();
    if (editor.tool !== "tag" || !isNew) selectClass(name);
  });
};
getElement("welcome").onsubmit = (event) => {
  event.preventDefault();
  showAlert("");
  enqueueAction(() => requestJson("POST", "directory", { path: getElement("directory-path").value }));
};
window.onbeforeunload = (event) => { if (pendingSaveCount) event.preventDefault(); };

history.replaceState(null, "", `/${location.hash}`); // Removes the token from the address bar.
selectTask(query.task);
