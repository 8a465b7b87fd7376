// The class list, the next step, and the state of the background job.

import { createElement, formatCount, getElement, hasContentChanged, setText } from "./dom.js";

const JOB_TITLES = { segment: "Segmentation", detect: "Detection", fit: "Fit", export: "Export" };

export function renderClasses(classes, task, selectedNames, { onSelect, onRename }) {
  if (!hasContentChanged(getElement("classes"), [classes, task, selectedNames])) return;
  setText("image-count-title", task === "segment" ? "supports" : "tagged");
  getElement("class-names").replaceChildren(...classes.map(({ name }) => new Option(name)));
  getElement("classes").replaceChildren(...classes.map((item, index) => {
    const swatch = createElement("span", { className: "swatch" });
    swatch.style.background = `rgb(${item.color})`;
    return createElement(
      "li",
      {},
      createElement(
        "button",
        { className: "class-row", title: item.name, ariaPressed: selectedNames.includes(item.name), onclick: () => onSelect(item.name) },
        createElement("kbd", {}, index < 9 ? index + 1 : "/"),
        swatch,
        createElement("span", { className: "truncated" }, item.name),
        createElement("span", { className: "count muted" }, item.image_count),
        createElement("span", { className: "count" }, item.object_count ?? "–"),
      ),
      createElement("button", { className: "link", title: "Rename or delete", ariaLabel: `Rename ${item.name}`, onclick: () => onRename(item.name) }, "⋯"),
    );
  }));
}

function getSegmentAdvice(state) {
  if (!state.positive_count) return "Draw a box around an object, or paint its mask. That image becomes a support: an example of the class.";
  if (!state.predicted_count) return "Run the model to find these classes in every image.";
  if (state.is_outdated) return "The supports have changed. Run again to update the results.";
  const warnings = state.unreliable_classes.map(([name, iou]) =>
    `The masks of "${name}" are unreliable: the self-check IoU is ${iou.toFixed(2)}.`);
  return [...warnings, "Correct a wrong result to add it as a support, or mark it as having no objects."].join("\n");
}

function getDetectAdvice(state) {
  if (!state.classes.length) return "Add your classes and tag some images, or load a tag file.";
  if (!state.model) return "Tag images with and without each class, then fit a detector.";
  if (state.is_outdated) return "Run the detector to review its boxes.";
  return "Correct a few images with the Box tool, then fit again.";
}

export function renderActions(state, task) {
  const isSegment = task === "segment";
  const canPredict = Boolean(isSegment ? state.positive_count : state.model);
  const isBusy = state.job?.status === "running" && ["fit", "export"].includes(state.job.kind);
  const labeledCount = state.positive_count + state.negative_count;
  setText("summary", isSegment
    ? `${formatCount(state.positive_count, "support")}, ${formatCount(state.negative_count, "negative")}`
    : `${formatCount(labeledCount, "image")} labeled, ${state.annotated_count} with boxes`);
  setText("advice", isSegment ? getSegmentAdvice(state) : getDetectAdvice(state));
  setText("predict", isSegment ? "Segment all images" : "Detect in all images");
  Object.assign(getElement("predict"), { disabled: !canPredict || isBusy, className: isSegment ? "primary" : "" });
  getElement("open-fit").disabled = isSegment || !state.positive_count || isBusy;
  getElement("open-export").disabled = !canPredict || isBusy;
}

export function renderJob(job) {
  getElement("job").hidden = !job;
  if (!job) return;
  const [isRunning, progress] = [job.status === "running", getElement("job-progress")];
  const details = [isRunning && job.is_canceling ? "Canceling" : job.message];
  if (isRunning && job.completed_count < job.total_count) {
    details.push(`${job.completed_count} of ${job.total_count}`, job.remaining_time && `${job.remaining_time} left`);
    progress.value = job.completed_count / job.total_count;
  } else {
    progress.removeAttribute("value");
  }
  setText("job-title", `${JOB_TITLES[job.kind]} ${job.status}`);
  setText("job-message", details.filter(Boolean).join(" · "));
  setText("job-log", [job.command && `$ ${job.command}`, job.log].filter(Boolean).join("\n"));
  getElement("job-message").className = job.status === "failed" ? "error" : "muted";
  getElement("open-log").hidden = !job.command && !job.log;
  progress.hidden = getElement("cancel-job").hidden = !isRunning;
}
