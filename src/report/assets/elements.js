// The embedded data, and functions that build the document. Strings always become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const KINDS = { fv: "Fv", vhh: "VHH" };
const KIND_NAMES = { fv: "Fv (Fab)", vhh: "VHH (nanobody)" };
// A custom class is labelled by its name. A comparison page has no outlines, so its kinds come from its tables.
const comparedKinds = [data.changes, data.before?.metrics, data.after?.metrics].flatMap((table) => table?.kind ?? []);
const CUSTOM_KINDS = [...Object.keys(data.about?.outlines ?? {}), ...comparedKinds].filter(
  (kind) => kind != null && !Object.hasOwn(KINDS, kind),
);
for (const kind of CUSTOM_KINDS) KINDS[kind] = KIND_NAMES[kind] = kind;

/** Converts one array per column to one object per row. */
function toRows(columns) {
  const names = Object.keys(columns);
  const emptyRow = Object.fromEntries(names.map((name) => [name, null]));
  return columns[names[0]].map((_, index) => {
    const row = { ...emptyRow };
    for (const name of names) row[name] = columns[name][index];
    return row;
  });
}

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const createElement = (tag, attributes, ...children) => populateNode(document.createElement(tag), attributes, children);
const createSvgElement = (tag, attributes, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const renderNote = (...children) => createElement("p", { class: "muted" }, children);
const renderTag = (colorClass, text) => createElement("span", { class: `tag ${colorClass}` }, text);
const renderSection = (id, heading, ...children) =>
  createElement("section", { id }, createElement("h2", {}, heading), children);
const renderSelect = (label, options, onchange) =>
  createElement(
    "select",
    { "aria-label": label, onchange },
    options.map(([value, text]) => createElement("option", { value }, text)),
  );

const formatCount = new Intl.NumberFormat("en").format;
const formatQuantity = (count, singular, plural = `${singular}s`) =>
  `${formatCount(count)} ${count === 1 ? singular : plural}`;
const formatFixed = (value, digits) => value?.toFixed(digits);
const formatPercent = (fraction) => (fraction == null ? null : formatFixed(100 * fraction, 1));
const formatTime = (seconds) => `${new Date(1000 * seconds).toISOString().slice(0, 16).replace("T", " ")} UTC`;
const sumBy = (items, value) => items.reduce((total, item) => total + value(item), 0);

function formatDuration(seconds) {
  if (seconds < 1) return `${(1000 * seconds).toFixed(0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Escapes a CSV cell as crai-batch does, so that a spreadsheet evaluates no text as a formula. */
function escapeCell(value) {
  let text = String(value ?? "");
  const bare = text.replace(/^'+/, "");
  const isFormula = /^[=+@-]/.test(bare) && !/^[+-](\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(bare);
  if (isFormula || bare.trim() !== bare || /^#|[\n\r]/.test(bare)) text = `'${text}`;
  return /[",\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** Saves `rows` as a CSV file. `columns` maps each heading to a function of a row. */
function downloadCsv(fileName, columns, rows) {
  const lines = [Object.keys(columns), ...rows.map((row) => Object.values(columns).map((getCell) => getCell(row)))];
  const text = lines.map((cells) => `${cells.map(escapeCell).join(",")}\n`).join("");
  // Without the byte order mark, Excel does not read the file as UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  createElement("a", { href, download: fileName }).click();
}

const pictureBlocks = new Map();

/** Returns the picture of `detection`. Pictures are last in the file, so loading waits for the document. */
function renderPicture(detection) {
  const index = detection?.picture;
  if (index == null) return null;
  const image = createElement("img", { alt: `Detection ${detection.rank}, from the front and the side` });
  const load = () => {
    const block = Math.floor(index / data.about.picturesPerBlock);
    if (!pictureBlocks.has(block)) {
      pictureBlocks.set(block, document.getElementById(`pictures-${block}`).textContent.split(" "));
    }
    image.src = `data:image/png;base64,${pictureBlocks.get(block)[index % data.about.picturesPerBlock]}`;
  };
  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", load);
  else load();
  const outline = createSvgElement("path", { d: data.about.outlines[detection.kind] });
  return createElement(
    "div",
    { class: `picture ${detection.kind}` },
    image,
    createSvgElement("svg", { viewBox: "0 0 192 96" }, outline),
  );
}
