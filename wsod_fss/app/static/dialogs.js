// The modal dialogs. Each function resolves when its dialog closes, with the submitted result or null.

import { requestJson } from "./api.js";
import { createElement, formatCount, getElement } from "./dom.js";

for (const button of document.querySelectorAll("[data-close]")) {
  button.onclick = () => button.closest("dialog").close();
}
for (const button of document.querySelectorAll("[data-copy]")) {
  button.onclick = () => navigator.clipboard.writeText(button.nextElementSibling.textContent);
}

const getForm = (id) => getElement(id).querySelector("form");

/**
 * Show a form, and the errors of its requests. `send(isPreview, submitter)` is called on submit.
 * With `showPreview`, it is also called on each change, and only a valid preview can be submitted.
 */
function showForm(id, send, showPreview) {
  const [dialog, form] = [getElement(id), getForm(id)];
  const [errorText, submitButton] = [form.querySelector(".error"), form.querySelector(".primary")];
  let [submittedResult, latestRequest] = [null, 0];

  async function sendForm(isPreview, submitter) {
    const requestNumber = ++latestRequest;
    let [result, message] = [null, ""];
    try {
      result = await send(isPreview, submitter);
    } catch (error) {
      message = error.message;
    }
    if (isPreview && requestNumber !== latestRequest) return;
    errorText.textContent = message;
    submitButton.disabled = isPreview && !result;
    if (isPreview) showPreview(result);
    else if ((submittedResult = result)) dialog.close();
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    submitButton.disabled = true;
    sendForm(false, event.submitter);
  };
  form.oninput = showPreview ? () => sendForm(true) : null;
  [errorText.textContent, submitButton.disabled] = ["", Boolean(showPreview)];
  form.oninput?.();
  dialog.showModal();
  return new Promise((resolve) => { dialog.onclose = () => resolve(submittedResult); });
}

function showJobForm(id, path, getOptions) {
  const send = (isPreview) => requestJson("POST", path, { ...getOptions(), dry_run: isPreview });
  return showForm(id, send, (result) => { getForm(id).querySelector("pre").textContent = result?.command ?? ""; });
}

export function showRenameDialog(name) {
  const input = getForm("rename-dialog").elements.name;
  input.value = name;
  const result = showForm("rename-dialog", (_, submitter) =>
    requestJson(submitter === getElement("remove-class") ? "DELETE" : "PATCH", "classes", { name, new_name: input.value }));
  input.select();
  return result;
}

export function showFitDialog(hasModel) {
  const { epochs, fine_tune: fineTune } = getForm("fit-dialog").elements;
  fineTune.parentElement.hidden = !hasModel;
  return showJobForm("fit-dialog", "jobs/fit", () => ({ epochs: epochs.value || null, fine_tune: hasModel && fineTune.checked }));
}

export function showExportDialog(task, formats) {
  const container = getElement("formats");
  if (!container.children.length) {
    container.append("Also write", ...formats.map((value) =>
      createElement("label", {}, createElement("input", { type: "checkbox", name: "format", value }), ` ${value}`)));
  }
  return showJobForm("export-dialog", "jobs/export", () => ({ task, formats: new FormData(getForm("export-dialog")).getAll("format") }));
}

function sendTagFile(isPreview) {
  const fields = getForm("import-dialog").elements;
  const splitLines = (field) => field.value.split("\n").filter((line) => line.trim());
  const body = new FormData();
  body.append("options", JSON.stringify({
    apply: !isPreview,
    unlisted: fields.unlisted.checked ? "unknown" : "absent",
    image_column: fields.image_column.value || null,
    tag_separator: fields.tag_separator.value || null,
    tag_column: splitLines(fields.tag_column),
    negative_tag: splitLines(fields.negative_tag),
    skip_missing: fields.skip_missing.checked,
  }));
  if (fields.source.value === "file") {
    if (!fields.file.files.length) return null;
    body.append("file", fields.file.files[0]);
  }
  return requestJson("POST", "tags", body);
}

function showTagPreview(table) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  getElement("import-preview").replaceChildren(...(table ? [
    createElement("strong", {}, `${formatCount(table.image_count, "image")}, ${table.negative_count} without objects`),
    createElement("p", { className: "error" }, table.replaced_count ? `This replaces the tags of ${formatCount(table.replaced_count, "image")}.` : ""),
    createElement("table", {}, createRow("th", ["Class", "Present", "Absent", "Unknown"]), ...table.rows.map((row) => createRow("td", row))),
    ...table.notes.map((note) => createElement("p", { className: "muted" }, note)),
  ] : []));
}

export function showImportDialog() {
  getForm("import-dialog").reset();
  return showForm("import-dialog", sendTagFile, showTagPreview);
}
