// The image editor, on a Konva stage whose coordinates are image pixels.
//
// The nodes display an immutable snapshot, {boxes, runs, classes, isAnnotation}, and each edit adds
// one to the history. `isAnnotation` is false for a prediction that has not been edited.

import { MaskLayer } from "./mask.js";

export const EMPTY_SNAPSHOT = { boxes: [], runs: [], classes: [], isAnnotation: false };
export const hasObjects = ({ boxes, runs }) => boxes.length > 0 || runs.length > 0;

const MAX_SCALE = 40;
/** With more boxes, only the selected one and the one under the pointer have a caption. */
const MAX_CAPTION_COUNT = 4;
Konva.dragButtons = [0]; // The other buttons pan, also over a box.

const clamp = (value, minimum, maximum) => Math.min(maximum, Math.max(minimum, value));
const computeArea = (node) => node.width() * node.height();

export class Editor {
  tool = "box";
  className = "";
  brushDiameter = 24;
  isOverlayVisible = true;
  image = null;
  #isFitted = true;
  #history = [EMPTY_SNAPSHOT];
  #position = 0;
  #selectedIndex;
  #hoveredIndex;
  #mask = null;
  /** The {move, finish} callbacks of a brush stroke or a new box. */
  #gesture = null;
  #stage;
  #imageNode = new Konva.Image();
  #maskNode = new Konva.Image();
  #boxGroup = new Konva.Group();
  #captionGroup = new Konva.Group({ listening: false });
  #brushNode = new Konva.Circle({ stroke: "#fff", strokeWidth: 1.5, shadowBlur: 2, opacity: 0, listening: false });
  #transformer = new Konva.Transformer({ rotateEnabled: false, keepRatio: false, borderEnabled: false, ignoreStroke: true, anchorSize: 8 });
  #pixelLayer = new Konva.Layer({ listening: false }).add(this.#imageNode, this.#maskNode);
  #shapeLayer = new Konva.Layer().add(this.#boxGroup, this.#captionGroup, this.#transformer, this.#brushNode);

  /** `onSave` is called when the snapshot changes, and `onUpdate` after each `render`. */
  constructor(container, { getColor, onSave, onUpdate }) {
    Object.assign(this, { getColor, onSave, onUpdate });
    const stage = (this.#stage = new Konva.Stage({ container }).add(this.#pixelLayer, this.#shapeLayer));
    stage.on("pointerdown", (event) => this.#startGesture(event));
    stage.on("pointermove", (event) => this.#movePointer(event));
    stage.on("pointerup pointercancel", () => this.#finishGesture());
    stage.on("pointerleave", () => this.#brushNode.opacity(0));
    stage.on("contextmenu wheel", ({ evt }) => evt.preventDefault());
    stage.on("wheel", ({ evt }) => this.zoomBy(Math.exp(-clamp(evt.deltaY, -100, 100) / 400), stage.getPointerPosition()));
    stage.on("dragmove", ({ target }) => { this.#isFitted &&= target !== stage; });
    this.#boxGroup.on("dragmove", ({ target }) => {
      const { width, height } = this.#imageNode.size();
      target.position({ x: clamp(target.x(), 0, width - target.width()), y: clamp(target.y(), 0, height - target.height()) });
      this.render();
    });
    this.#boxGroup.on("dragend", ({ target }) => this.#commitBox(target));
    this.#transformer.on("transform", () => this.render());
    this.#transformer.on("transformend", ({ target }) => this.#commitBox(target));
    new ResizeObserver(() => {
      stage.size({ width: container.clientWidth, height: container.clientHeight });
      if (this.#isFitted) this.fitImage();
    }).observe(container);
  }

  get snapshot() { return this.#history[this.#position]; }
  get selectedBox() { return this.snapshot.boxes[this.#selectedIndex]; }
  get scale() { return this.#stage.scaleX(); }
  get isDragging() { return this.#gesture !== null || Konva.isDragging() || Konva.isTransforming(); }
  get canUndo() { return this.#position > 0; }
  get canRedo() { return this.#position < this.#history.length - 1; }

  /** `image` is {bitmap, size, editorSize, prediction}, with sizes as [height, width], or null. */
  openImage(image, snapshot) {
    this.image?.bitmap.close();
    [this.image, this.#history, this.#position, this.#gesture] = [image, [snapshot], 0, null];
    const [height, width] = image?.size ?? [1, 1];
    this.#imageNode.setAttrs({ image: image?.bitmap, width, height });
    this.#restoreSnapshot();
    this.fitImage();
  }

  /** Display a new prediction, unless the image has or is getting an annotation. */
  showPrediction(prediction) {
    this.image.prediction = prediction;
    if (this.snapshot.isAnnotation || this.isDragging) return;
    this.#history[this.#position] = prediction;
    this.#restoreSnapshot();
  }

  /** Replace the content, as a step that can be undone. */
  applySnapshot(snapshot, selectedIndex) {
    if (!this.image || this.isDragging) return;
    this.#history.splice(++this.#position, Infinity, snapshot);
    this.#restoreSnapshot(selectedIndex);
    this.onSave(snapshot);
  }

  /** Undo with a `step` of -1, and redo with 1. */
  moveInHistory(step) {
    if (!this.#history[this.#position + step] || this.isDragging) return;
    this.#position += step;
    this.#restoreSnapshot();
    this.onSave(this.snapshot);
  }

  selectTool(tool) {
    if (!this.isDragging) [this.tool, this.#selectedIndex] = [tool, undefined];
    this.render();
  }

  selectClass(name) {
    this.className = name;
    if (this.selectedBox) this.#commitEdit(this.snapshot.boxes.with(this.#selectedIndex, { ...this.selectedBox, name }), this.#selectedIndex);
    this.render();
  }

  deleteSelectedBox() {
    if (this.selectedBox) this.#commitEdit(this.snapshot.boxes.toSpliced(this.#selectedIndex, 1));
  }

  fitImage() {
    const [view, { width, height }] = [this.#stage.size(), this.#imageNode.size()];
    const scale = (this.image && Math.min(view.width / width, view.height / height)) || 1;
    this.#stage.setAttrs({ scaleX: scale, scaleY: scale, x: (view.width - width * scale) / 2, y: (view.height - height * scale) / 2 });
    this.#isFitted = true;
    this.render();
  }

  /** Zoom around a point in screen pixels. */
  zoomBy(factor, { x, y } = { x: this.#stage.width() / 2, y: this.#stage.height() / 2 }) {
    if (!this.image) return;
    const scale = clamp(this.scale * factor, 100 / Math.max(...this.image.size), MAX_SCALE);
    const point = this.#stage.getTransform().copy().invert().point({ x, y });
    this.#stage.setAttrs({ scaleX: scale, scaleY: scale, x: x - point.x * scale, y: y - point.y * scale });
    this.#isFitted = false;
    this.render();
  }

  /** Apply the public fields, the selection and the class colors to the nodes. */
  render() {
    const screenScale = { x: 1 / this.scale, y: 1 / this.scale };
    this.#pixelLayer.imageSmoothingEnabled(this.scale < 6);
    this.#maskNode.setAttrs({ image: this.#mask?.canvas, size: this.#imageNode.size() });
    this.#brushNode.setAttrs({ visible: ["brush", "eraser"].includes(this.tool), radius: this.brushDiameter / 2, scale: screenScale });
    for (const node of [this.#maskNode, this.#boxGroup, this.#captionGroup]) node.visible(this.isOverlayVisible);
    this.#captionGroup.destroyChildren();
    for (const node of this.#boxGroup.children) this.#renderBox(node, screenScale);
    const selectedNodes = this.#boxGroup.getChildren((node) => node.draggable());
    if (this.#transformer.nodes()[0] !== selectedNodes[0]) this.#transformer.nodes(selectedNodes);
    const isMovable = this.selectedBox && this.#hoveredIndex === this.#selectedIndex;
    this.#stage.container().style.cursor = ["pan", "tag"].includes(this.tool) ? "grab" : isMovable ? "move" : "crosshair";
    this.onUpdate();
  }

  #renderBox(node, scale) {
    const { box: { name, score }, boxIndex } = node.getAttrs();
    const [fill, isSelected] = [`rgb(${this.getColor(name)})`, boxIndex === this.#selectedIndex];
    const scoreText = !this.snapshot.isAnnotation && score?.toFixed(2);
    node.setAttrs({ stroke: fill, dash: scoreText ? [6, 3] : [], draggable: isSelected });
    if (!isSelected && boxIndex !== this.#hoveredIndex && this.snapshot.boxes.length > MAX_CAPTION_COUNT) return;
    const xyxy = this.#readCorners(node);
    const detail = isSelected ? xyxy.map(Math.round).join(",") : scoreText;
    const text = new Konva.Text({ text: detail ? `${name} ${detail}` : name, fontFamily: "system-ui", padding: 3 });
    // Above the box and its handles, but inside the stage.
    const offset = { x: 1, y: Math.min(text.height() + (isSelected ? 5 : 0), this.#stage.y() + xyxy[1] * this.scale) };
    this.#captionGroup.add(new Konva.Label({ x: xyxy[0], y: xyxy[1], offset, scale }).add(new Konva.Tag({ fill }), text));
  }

  /** Return a box node's xyxy, clipped to the image. */
  #readCorners(node) {
    const { x, y, width, height } = node.getClientRect({ relativeTo: this.#boxGroup, skipStroke: true });
    return [x, y, x + width, y + height].map((value, index) => clamp(value, 0, this.image.size[1 - index % 2]));
  }

  #restoreSnapshot(selectedIndex) {
    const { boxes, runs, classes } = this.snapshot;
    this.#mask = runs.length ? new MaskLayer(this.image.editorSize, runs, classes, this.getColor) : null;
    this.#selectedIndex = selectedIndex;
    // A click selects the topmost box, which is then the smallest.
    this.#boxGroup.destroyChildren().add(...boxes.map(createBoxNode).sort((a, b) => computeArea(b) - computeArea(a)));
    this.render();
  }

  #commitBox(node) {
    const [{ box: { name }, boxIndex }, xyxy, { boxes }] = [node.getAttrs(), this.#readCorners(node), this.snapshot];
    const hasArea = Math.min(xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]) >= 1;
    // A support's boxes are ignored next to a mask of their class, so a box replaces a predicted one.
    if (hasArea && !this.snapshot.isAnnotation) this.#mask?.removeClass(name);
    this.#commitEdit(hasArea ? boxes.toSpliced(boxIndex, 1, { name, xyxy }) : boxes, this.#selectedIndex);
  }

  #commitEdit(boxes, selectedIndex) {
    if (this.isDragging) return;
    const content = { boxes, runs: this.#mask?.encodeRuns() ?? [], classes: this.#mask?.classes ?? [] };
    const serializeObjects = ({ boxes, runs }) => JSON.stringify([boxes, runs]);
    if (serializeObjects(content) === serializeObjects(this.snapshot)) return this.#restoreSnapshot(selectedIndex);
    // Removing predicted objects marks a negative. Removing only one's own leaves no annotation.
    this.applySnapshot({ ...content, isAnnotation: hasObjects(content) || hasObjects(this.image.prediction) }, selectedIndex);
  }

  #startGesture(event) {
    if (!this.image || this.isDragging) return;
    if (event.evt.button || ["pan", "tag"].includes(this.tool)) return this.#stage.startDrag();
    if (event.target.draggable()) return; // Konva moves and resizes the selected box.
    this.#stage.content.setPointerCapture(event.evt.pointerId);
    const start = this.#stage.getRelativePointerPosition();
    [this.isOverlayVisible, this.#selectedIndex] = [true, undefined];
    this.#gesture = this.tool === "box" ? this.#createBoxGesture(start, event.target) : this.#createPaintGesture(start);
    this.#movePointer(event);
  }

  #movePointer({ target }) {
    const [point, previousIndex] = [this.#stage.getRelativePointerPosition(), this.#hoveredIndex];
    this.#hoveredIndex = this.#gesture ? undefined : target.getAttr("boxIndex");
    this.#brushNode.position(point).opacity(1);
    this.#gesture?.move(point);
    if (this.#gesture || this.#hoveredIndex !== previousIndex) this.render();
  }

  #finishGesture() {
    const gesture = this.#gesture;
    this.#gesture = null;
    gesture?.finish();
    this.render();
  }

  /** A drag draws a box, and a click selects the box `target`. */
  #createBoxGesture({ x, y }, target) {
    const node = createBoxNode({ name: this.className, xyxy: [x, y, x, y] }, this.snapshot.boxes.length);
    return {
      move: (point) => {
        node.size({ width: point.x - x, height: point.y - y });
        if (Math.hypot(node.width(), node.height()) * this.scale > Konva.dragDistance) node.moveTo(this.#boxGroup);
      },
      finish: () => {
        if (node.getParent()) this.#commitBox(node);
        else this.#selectedIndex = this.#hoveredIndex = target.getAttr("boxIndex");
      },
    };
  }

  #createPaintGesture(start) {
    const { size, editorSize } = this.image;
    const className = this.tool === "brush" ? this.className : null;
    const convertToMaskPoint = ({ x, y }) => [x * editorSize[1] / size[1], y * editorSize[0] / size[0]];
    const radius = Math.max(0.75, this.brushDiameter / 2 / this.scale * editorSize[1] / size[1]);
    this.#mask ??= new MaskLayer(editorSize, [], [], this.getColor);
    let previous = start;
    return {
      move: (point) => {
        this.#mask.paintSegment(convertToMaskPoint(previous), convertToMaskPoint(point), radius, className);
        this.#pixelLayer.batchDraw();
        previous = point;
      },
      finish: () => this.#commitEdit(this.snapshot.boxes),
    };
  }
}

function createBoxNode(box, boxIndex) {
  const [x, y, x2, y2] = box.xyxy;
  return new Konva.Rect({ x, y, width: x2 - x, height: y2 - y, box, boxIndex, hitStrokeWidth: 10, strokeScaleEnabled: false });
}
