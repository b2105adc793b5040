// The antibodies of one antigen at a time: their bins, their epitopes and their competition matrix.

const antigens = data.competition.antigens;
for (const antigen of antigens) {
  for (const antibody of antigen.antibodies) {
    antibody.label = `${entries[antibody.entry].id} #${antibody.rank}`;
    const detection = entries[antibody.entry].detections.find(({ rank }) => rank === antibody.rank);
    detection.binning ??= { antigen: antigen.name, bin: String(antibody.bin) };
  }
}

const NULL_BYTE = 255;
const COMPETES_BIT = 128;
/** Up to this many antibodies are labelled without zooming. */
const MAX_LABELLED_COUNT = 26;

/** Returns the measures of two antibodies of `antigen`: percentages and degrees, or null if they are unknown. */
function getPairMeasures(antigen, a, b) {
  if (a === b) return { overlap: 100, shared: 100, angle: 0, competes: true };
  const bytes = (antigen.matrixBytes ??= atob(antigen.matrix));
  const [row, column] = [Math.max(a.matrixIndex, b.matrixIndex), Math.min(a.matrixIndex, b.matrixIndex)];
  const offset = 3 * ((row * (row - 1)) / 2 + column);
  const [overlap, shared, angle] = [
    bytes.charCodeAt(offset),
    bytes.charCodeAt(offset + 1),
    bytes.charCodeAt(offset + 2),
  ];
  return {
    overlap: overlap === NULL_BYTE ? null : overlap,
    shared: shared % COMPETES_BIT,
    angle: angle === NULL_BYTE ? null : angle,
    competes: shared >= COMPETES_BIT ? true : overlap === NULL_BYTE ? null : false,
  };
}

/** For each measure: its name, its strength from 0 to 1, and the legend of those two values. */
const MEASURES = {
  competes: [
    "Competition",
    ({ competes }) => (competes == null ? null : Number(competes)),
    "can bind together",
    "compete",
  ],
  overlap: ["Steric overlap", ({ overlap }) => (overlap == null ? null : Math.sqrt(overlap / 100)), "0%", "100%"],
  shared: ["Shared epitope", ({ shared }) => shared / 100, "0%", "100%"],
  angle: ["Angle between approaches", ({ angle }) => (angle == null ? null : 1 - angle / 180), "180°", "0°"],
};

function describePair({ overlap, shared, angle, competes }) {
  const conclusion = competes
    ? "They compete"
    : competes == null
      ? "Their antigens cannot be superposed"
      : "They can bind together";
  const geometry = overlap == null ? "" : `, steric overlap ${overlap}%, angle between approaches ${angle}°`;
  return `${conclusion}: shared epitope ${shared}%${geometry}.`;
}

/** Returns the runs of `antibodies` that have one bin, each as `{bin, start, members}`. */
function groupByBin(antibodies) {
  const groups = [];
  antibodies.forEach((antibody, index) => {
    if (groups.at(-1)?.bin !== antibody.bin) groups.push({ bin: antibody.bin, start: index, members: [] });
    groups.at(-1).members.push(antibody);
  });
  return groups;
}

/** Returns the columns that more than half of `members` touch. */
function listCommonColumns(members) {
  const counts = new Map();
  for (const column of members.flatMap(({ columns }) => columns)) counts.set(column, (counts.get(column) ?? 0) + 1);
  return [...counts.keys()].filter((column) => 2 * counts.get(column) > members.length).sort((a, b) => a - b);
}

function renderBinTable(antigen, selectBin) {
  const MAX_LISTED_COUNT = 3;
  const renderRow = ({ bin, members }) => {
    const ids = [...new Set(members.map(({ entry }) => entries[entry].id))];
    return createElement(
      "tr",
      {},
      createElement(
        "td",
        { class: "number" },
        createElement("button", { class: "link", onclick: () => selectBin(bin) }, `Bin ${bin}`),
      ),
      createElement("td", { class: "number" }, formatCount(members.length)),
      createElement("td", {}, formatResidues(antigen.sequence, listCommonColumns(members))),
      createElement(
        "td",
        {},
        ids.slice(0, MAX_LISTED_COUNT).map((id, index) => [index > 0 && ", ", renderEntryLink(id)]),
        ids.length > MAX_LISTED_COUNT && ` and ${formatCount(ids.length - MAX_LISTED_COUNT)} more`,
      ),
    );
  };
  const headings = ["Bin", "Antibodies", "Residues that most of them touch", "Entries"];
  return createElement(
    "table",
    {},
    createElement(
      "thead",
      {},
      createElement(
        "tr",
        {},
        headings.map((text, index) => createElement("th", { class: index < 2 && "number" }, text)),
      ),
    ),
    createElement("tbody", {}, groupByBin(antigen.antibodies).map(renderRow)),
  );
}

/** Returns the measures of the antibodies `a` and `b`, and both epitopes along the sequence of `antigen`. */
function renderPair(antigen, a, b) {
  const renderAntibody = ({ entry, rank, bin }, colorClass) => [
    createElement("span", { class: `swatch ${colorClass}`, style: "background: var(--tone)" }),
    renderEntryLink(entries[entry].id),
    ` #${rank} (bin ${bin})`,
  ];
  const marks = new Map(a.columns.map((column) => [column, "first"]));
  if (a !== b) b.columns.forEach((column) => marks.set(column, marks.has(column) ? "both" : "second"));
  const comparable = antigen.antibodies.filter((other) => other !== a && other.matrixIndex != null);
  const competitorCount = sumBy(comparable, (other) => getPairMeasures(antigen, a, other).competes === true);
  return [
    createElement(
      "p",
      {},
      renderAntibody(a, "first"),
      a === b
        ? ` competes with ${formatCount(competitorCount)} of ${formatQuantity(comparable.length, "other antibody", "other antibodies")}.`
        : [" and ", renderAntibody(b, "second"), ". ", describePair(getPairMeasures(antigen, a, b))],
    ),
    renderSequence(antigen.sequence, marks),
  ];
}

/** Returns the competition matrix and the epitope map of `antibodies`, and the details of `selectedPair`, which it updates. */
function renderHeatmaps(antigen, antibodies, measure, isZoomed, selectedPair) {
  const [background, foreground, unknown] = ["hover", "fv", "neutral"].map(getThemeColor);
  const [measureName, getStrength, ...legend] = MEASURES[measure];
  const ramp = Array.from({ length: 101 }, (_, step) => mixColors(background, foreground, step / 100));
  const count = antibodies.length;
  const isLabelled = isZoomed || count <= MAX_LABELLED_COUNT;
  const groups = groupByBin(antibodies);
  const listBinLabels = (minFraction, prefix) =>
    groups
      .filter(({ members }) => members.length >= minFraction * count)
      .map(({ bin, start, members }) => [start + members.length / 2, prefix + bin]);
  const rows = isLabelled
    ? { count, labels: antibodies.map(({ label }, index) => [index + 0.5, label]), cellSize: LABELLED_CELL_SIZE }
    : { count, labels: listBinLabels(0.025, "Bin ") };
  const getMeasures = (row, column) => getPairMeasures(antigen, antibodies[row], antibodies[column]);
  function selectCell(row, column) {
    selectedPair.splice(0, 2, antibodies[row], antibodies[column]);
    matrix.showSelection(row, column);
    epitopeMap.showSelection(row, 0, end - start);
    details.replaceChildren();
    populateNode(details, {}, renderPair(antigen, ...selectedPair));
  }
  const matrix = createHeatmap({
    name: "Competition matrix",
    rows,
    columns: isLabelled ? { ...rows, isRotated: true } : { count, labels: listBinLabels(0.04, "") },
    boxes: groups.map(({ start, members }) => [start, members.length]),
    getColor(row, column) {
      const strength = getStrength(getMeasures(row, column));
      return strength == null ? unknown : ramp[Math.round(100 * strength)];
    },
    describeCell: (row, column) =>
      `${antibodies[row].label} and ${antibodies[column].label}\n${describePair(getMeasures(row, column))}`,
    selectCell,
  });

  const epitopes = antibodies.map(({ columns }) => new Set(columns));
  const touched = [...new Set(antibodies.flatMap(({ columns }) => columns))];
  const end = Math.min(antigen.sequence.letters.length, Math.max(0, ...touched) + 1 + SEQUENCE_CONTEXT_LENGTH);
  const start = Math.max(0, Math.min(end, ...touched) - SEQUENCE_CONTEXT_LENGTH);
  const numbers = listResidueNumbers(antigen.sequence).slice(start, end);
  const tickInterval = Math.ceil(numbers.length / 9);
  const ticks = numbers
    .map((text, index) => [index + 0.5, text])
    .filter((_, index) => index % tickInterval === tickInterval >> 1);
  const epitopeMap = createHeatmap({
    name: "Epitopes along the sequence",
    rows,
    columns: { count: end - start, labels: ticks },
    getColor: (row, column) => (epitopes[row].has(start + column) ? foreground : background),
    describeCell: (row, column) => `${antibodies[row].label}, ${formatResidues(antigen.sequence, [start + column])}`,
    selectCell: (row) => selectCell(row, row),
  });

  const details = createElement("div", { class: "pair", "aria-live": "polite" });
  selectCell(...selectedPair.map((antibody) => Math.max(0, antibodies.indexOf(antibody))));
  // The heatmaps can scroll only once the caller has added them to the document.
  queueMicrotask(() => [matrix, epitopeMap].forEach((heatmap) => heatmap.centreSelection()));
  const renderSwatch = (color, text) => [
    createElement("span", { class: "swatch", style: `background: rgb(${color})` }),
    `${text} `,
  ];
  return [
    createElement(
      "div",
      { class: "side-by-side" },
      createElement(
        "div",
        { class: "matrix" },
        createElement("h3", {}, measureName),
        renderNote(
          renderSwatch(foreground, legend[1]),
          renderSwatch(background, legend[0]),
          renderSwatch(unknown, "unknown"),
        ),
        matrix.node,
      ),
      createElement(
        "div",
        { class: "epitope-map" },
        createElement("h3", {}, "Epitopes along the sequence"),
        renderNote(`Numbered as chain ${antigen.chain} of ${entries[antigen.entry].id}`),
        epitopeMap.node,
      ),
    ),
    createElement("h3", {}, "Selection"),
    details,
  ];
}

/** Creates the section, or returns null if there is no epitope. `changeView({antigen, bin})` updates the page's URL. */
function createCompetitionSection(changeView) {
  const heading = "Epitopes and competition";
  if (data.competition.error)
    return { node: renderSection("competition", heading, renderNote(data.competition.error)), restoreView() {} };
  if (antigens.length === 0) return null;
  let [antigen, selectedBin] = [null, null];
  const selectedPair = [null, null];

  function renderSelection() {
    const terms = searchInput.value
      .toLowerCase()
      .split(",")
      .map((term) => term.trim())
      .filter(Boolean);
    const isFound = ({ label, entry }) =>
      terms.length === 0 ||
      terms.some((term) => label.toLowerCase().includes(term) || getSearchText(entries[entry]).includes(term));
    const selected = antigen.antibodies.filter(
      (antibody) => (!selectedBin || String(antibody.bin) === selectedBin) && isFound(antibody),
    );
    const shown = selected.filter(({ matrixIndex }) => matrixIndex != null);
    zoomLabel.hidden = shown.length <= MAX_LABELLED_COUNT;
    heatmaps.replaceChildren();
    populateNode(heatmaps, {}, [
      shown.length < selected.length &&
        renderNote(
          `A sample of ${formatCount(shown.length)} of ${formatCount(selected.length)} antibodies is shown. The table “competition” has all pairs.`,
        ),
      shown.length > 0
        ? renderHeatmaps(antigen, shown, measureSelect.value, zoomInput.checked, selectedPair)
        : renderNote("No antibody matches."),
    ]);
  }
  function restoreView(view) {
    const next = antigens.find(({ name }) => name === view.antigen) ?? antigens[0];
    const nextBin = next.antibodies.some(({ bin }) => String(bin) === view.bin) ? view.bin : "";
    if (next === antigen && nextBin === selectedBin) return;
    if (next !== antigen) {
      const options = groupByBin(next.antibodies).map(
        ({ bin, members }) => new Option(`Bin ${bin} (${formatCount(members.length)})`, bin),
      );
      binSelect.replaceChildren(new Option("All bins", ""), ...options);
      binTable.replaceChildren(renderBinTable(next, (bin) => selectView(next.name, String(bin))));
    }
    [antigen, selectedBin, antigenSelect.value, binSelect.value] = [next, nextBin, next.name, nextBin];
    renderSelection();
  }
  function selectView(name, bin) {
    changeView({ antigen: name, bin });
    restoreView({ antigen: name, bin });
  }

  const describeAntigen = ({ name, entry, sequence, antibodies }) =>
    [
      name,
      formatQuantity(antibodies.length, "antibody", "antibodies"),
      formatQuantity(sequence.letters.length, "residue"),
      entries[entry].title?.slice(0, 50),
    ]
      .filter(Boolean)
      .join(" · ");
  const antigenSelect = renderSelect(
    "Antigen",
    antigens.map((item) => [item.name, describeAntigen(item)]),
    () => selectView(antigenSelect.value, ""),
  );
  const binSelect = renderSelect("Bin", [], () => selectView(antigen.name, binSelect.value));
  const measureSelect = renderSelect(
    "Measure",
    Object.entries(MEASURES).map(([name, [text]]) => [name, text]),
    renderSelection,
  );
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Ids or titles, separated by commas",
    "aria-label": "Antibodies to show",
    oninput: renderSelection,
  });
  const zoomInput = createElement("input", { type: "checkbox", onchange: renderSelection });
  const zoomLabel = createElement("label", { class: "zoom" }, zoomInput, " Zoom in");
  const [heatmaps, binTable] = [createElement("div", {}), createElement("div", { class: "bins" })];
  const node = renderSection(
    "competition",
    heading,
    renderNote(
      "Antibodies from all entries with one antigen, superposed on it. Every two antibodies in a bin, which the matrix outlines, " +
        "compete. Click a cell, or use the arrow keys, to compare two epitopes.",
    ),
    createElement("div", { class: "controls" }, antigenSelect, binSelect, measureSelect, searchInput, zoomLabel),
    heatmaps,
    createElement("h3", {}, "Bins"),
    binTable,
  );
  return { node, restoreView };
}
