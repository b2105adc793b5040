// Inserted into a report. It calls `runSteps`, and replaces the document by the encoded result.
const errors = [];
addEventListener("error", (event) => errors.push(event.message));
addEventListener("securitypolicyviolation", (event) => errors.push(event.blockedURI));

const selectAll = (selector) => [...document.querySelectorAll(selector)];
const getTexts = (selector) => selectAll(selector).map((node) => node.innerText.replace(/\s+/g, " ").trim());
const getIds = () => getTexts("#entries td.id");
const click = (selector, text) =>
  selectAll(selector)
    .find((node) => node.textContent.includes(text))
    .click();

function enterValue(selector, value) {
  const node = document.querySelector(selector);
  node.value = value;
  for (const type of ["input", "change"]) node.dispatchEvent(new Event(type));
  return getIds();
}

const pressKey = (key) => document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, cancelable: true }));

/** Returns the id in the focused row, and whether the row is within the window. */
function describeFocus() {
  const { top } = document.activeElement.getBoundingClientRect();
  return `${document.activeElement.querySelector(".id").textContent} ${top >= 0 && top < innerHeight ? "visible" : "hidden"}`;
}

/** Focuses the heatmap in `selector`, which has `count` rows and columns, and clicks one of its cells. */
function clickCell(selector, row, column, count) {
  const cells = document.querySelector(`${selector} .cells`);
  cells.focus();
  const { top, left, height, width } = cells.getBoundingClientRect();
  const [clientX, clientY] = [left + ((column + 0.5) * width) / count, top + ((row + 0.5) * height) / count];
  cells.dispatchEvent(new MouseEvent("click", { clientX, clientY }));
}

function isCellDark(selector, row, column, count) {
  const canvas = document.querySelector(`${selector} canvas`);
  const [x, y] = [((column + 0.5) * canvas.width) / count, ((row + 0.5) * canvas.height) / count];
  return canvas.getContext("2d").getImageData(x, y, 1, 1).data[0] < 128;
}

/** The contents of the files that the page has offered for download. */
const downloads = [];
window.Blob = class extends Blob {
  constructor(parts, options) {
    super(parts, options);
    downloads.push(parts.join(""));
  }
};
HTMLAnchorElement.prototype.click = () => {};

addEventListener("load", () => {
  let value;
  try {
    value = runSteps();
  } catch (error) {
    errors.push(error.stack);
  }
  document.documentElement.textContent = `@${encodeURIComponent(JSON.stringify({ value, errors }))}@`;
});
