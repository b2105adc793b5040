// A heatmap of up to millions of cells, on a canvas.

/** The height of a row that has a label, in pixels. */
const LABELLED_CELL_SIZE = 16;
/** A canvas has at least this many pixels on each side, so that few cells have sharp edges and many are averaged. */
const MIN_CANVAS_SIZE = 1200;

/** Returns the red, green and blue of the CSS variable `name` in the present colour scheme. */
function getThemeColor(name) {
  const context = createElement("canvas", {}).getContext("2d");
  context.fillStyle = getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
  return context.fillStyle.match(/\w\w/g).map((digits) => parseInt(digits, 16));
}

const mixColors = (from, to, fraction) => from.map((value, channel) => value + fraction * (to[channel] - value));
const formatFraction = (value, total) => `${(100 * value) / total}%`;

function drawCells(rowCount, columnCount, getColor) {
  const image = new ImageData(columnCount, rowCount);
  for (let row = 0, offset = 0; row < rowCount; row++) {
    for (let column = 0; column < columnCount; column++, offset += 4) {
      const color = getColor(row, column);
      for (let channel = 0; channel < 3; channel++) image.data[offset + channel] = color[channel];
      image.data[offset + 3] = 255;
    }
  }
  const source = createElement("canvas", { width: columnCount, height: rowCount });
  source.getContext("2d").putImageData(image, 0, 0);
  const [width, height] = [columnCount, rowCount].map((count) => count * Math.ceil(MIN_CANVAS_SIZE / count));
  const canvas = createElement("canvas", { width, height });
  Object.assign(canvas.getContext("2d"), { imageSmoothingEnabled: false }).drawImage(source, 0, 0, width, height);
  return canvas;
}

/**
 * Creates a heatmap. `rows` and `columns` are axes `{count, labels, cellSize}`, where a label is `[position, text]` in
 * cells. Columns without a `cellSize` fill the width, and rows without one make the heatmap square.
 * `boxes` are outlined ranges of both axes. A click or an arrow key calls `selectCell(row, column)`.
 */
function createHeatmap({ name, rows, columns, boxes = [], getColor, describeCell, selectCell }) {
  let selection = [0, 0];
  const renderAxis = ({ count, labels }, style, side) =>
    createElement(
      "div",
      { class: `axis ${style}` },
      labels.map(([position, text]) =>
        createElement("span", { style: `${side}: ${formatFraction(position, count)}`, title: text }, text),
      ),
    );
  const formatArea = (row, column, height, width) =>
    `top: ${formatFraction(row, rows.count)}; height: ${formatFraction(height, rows.count)}; ` +
    `left: ${formatFraction(column, columns.count)}; width: ${formatFraction(width, columns.count)}`;
  const clampCell = (cell) => cell.map((index, axis) => Math.max(0, Math.min(index, [rows, columns][axis].count - 1)));
  function locateCell({ clientX, clientY }) {
    const { top, left, height, width } = cells.getBoundingClientRect();
    return clampCell(
      [((clientY - top) / height) * rows.count, ((clientX - left) / width) * columns.count].map(Math.floor),
    );
  }
  function handleKey(event) {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (step == null) return;
    event.preventDefault();
    selectCell(...clampCell(selection.map((index, axis) => index + step[axis] * (event.shiftKey ? 10 : 1))));
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  /** Outlines one cell, or with `columnCount` that many from `column`. */
  function showSelection(row, column, columnCount = 1) {
    selection = [row, column];
    cursor.style = formatArea(row, column, 1, columnCount);
  }

  const cursor = createElement("div", { class: "cursor" });
  const width = columns.cellSize ? `width: ${columns.cellSize * columns.count}px` : "";
  const height = rows.cellSize ? `height: ${rows.cellSize * rows.count}px` : "aspect-ratio: 1";
  const cells = createElement(
    "div",
    {
      class: "cells",
      style: `${height}; ${width}`,
      tabindex: 0,
      role: "application",
      "aria-label": name,
      onclick: (event) => selectCell(...locateCell(event)),
      onmousemove: (event) => void (cells.title = describeCell(...locateCell(event))),
      onkeydown: handleKey,
    },
    drawCells(rows.count, columns.count, getColor),
    boxes.map(([start, count]) =>
      createElement("div", { class: "boundary", style: formatArea(start, start, count, count) }),
    ),
    cursor,
  );
  const node = createElement(
    "div",
    { class: ["heatmap", rows.cellSize && "labelled", columns.cellSize && "fixed"].filter(Boolean).join(" ") },
    createElement("div", { class: "axis corner" }),
    renderAxis(columns, columns.isRotated ? "columns rotated" : "columns", "left"),
    renderAxis(rows, "rows", "top"),
    cells,
  );
  const centreSelection = () =>
    node.scrollTo(cursor.offsetLeft - node.clientWidth / 3, cursor.offsetTop - node.clientHeight / 3);
  return { node, showSelection, centreSelection };
}
