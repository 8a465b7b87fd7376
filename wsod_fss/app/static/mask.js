// An editable label map, and the colored canvas that displays it.

const FILL_ALPHA = 105;

export class MaskLayer {
  /** `runs` are row-major [label, length] pairs. Label 0 is background, and k is `classes[k - 1]`. */
  constructor([height, width], runs, classes, getColor) {
    Object.assign(this, { height, width, classes: [...classes], getColor });
    this.labels = new Uint8Array(height * width);
    this.canvas = new OffscreenCanvas(width, height);
    let offset = 0;
    for (const [label, length] of runs) this.labels.fill(label, offset, (offset += length));
    if (runs.length) this.#drawRegion(0, 0, width, height);
  }

  /** Return the runs, or none if every pixel is background. */
  encodeRuns() {
    const { labels } = this;
    const runs = [];
    for (let start = 0, end = 0; start < labels.length; start = end) {
      while (end < labels.length && labels[end] === labels[start]) end++;
      runs.push([labels[start], end - start]);
    }
    return runs.some(([label]) => label) ? runs : [];
  }

  /** Set the labels of a class to background. The canvas is not updated. */
  removeClass(className) {
    const removedLabel = this.classes.indexOf(className) + 1;
    this.labels = this.labels.map((label) => (label === removedLabel ? 0 : label));
  }

  /** Set the pixels within `radius` of a line segment to a class, or with null to background. */
  paintSegment([x0, y0], [x1, y1], radius, className) {
    if (className !== null && !this.classes.includes(className)) this.classes.push(className);
    const label = this.classes.indexOf(className) + 1;
    const margin = radius + 2; // The outline of the neighboring pixels changes too.
    const left = Math.max(0, Math.floor(Math.min(x0, x1) - margin));
    const top = Math.max(0, Math.floor(Math.min(y0, y1) - margin));
    const right = Math.min(this.width, Math.ceil(Math.max(x0, x1) + margin));
    const bottom = Math.min(this.height, Math.ceil(Math.max(y0, y1) + margin));
    const [dx, dy] = [x1 - x0, y1 - y0];
    for (let y = top; y < bottom; y++) {
      for (let x = left; x < right; x++) {
        const [offsetX, offsetY] = [x + 0.5 - x0, y + 0.5 - y0];
        const t = Math.min(1, Math.max(0, (offsetX * dx + offsetY * dy) / (dx * dx + dy * dy || 1)));
        if ((offsetX - t * dx) ** 2 + (offsetY - t * dy) ** 2 <= radius ** 2) this.labels[y * this.width + x] = label;
      }
    }
    if (left < right && top < bottom) this.#drawRegion(left, top, right, bottom);
  }

  #drawRegion(left, top, right, bottom) {
    const { labels, width } = this;
    const colors = this.classes.map(this.getColor);
    const region = new ImageData(right - left, bottom - top);
    for (let y = top, offset = 0; y < bottom; y++) {
      for (let index = y * width + left; index < y * width + right; index++, offset += 4) {
        const label = labels[index];
        if (!label) continue;
        const isInterior = labels[index - 1] === label && labels[index + 1] === label
          && labels[index - width] === label && labels[index + width] === label;
        region.data.set(colors[label - 1], offset);
        region.data[offset + 3] = isInterior ? FILL_ALPHA : 255;
      }
    }
    this.canvas.getContext("2d").putImageData(region, left, top);
  }
}
