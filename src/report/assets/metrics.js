// The table of benchmark metrics.

const METRIC_COLUMNS = [
  ["Maps", (metric) => metric.systems],
  ["F1 per map", (metric) => formatPercent(metric.f1Sys)],
  ["F1 pooled", (metric) => formatPercent(metric.f1Ab)],
  ["Precision", (metric) => formatPercent(metric.precision)],
  ["Recall", (metric) => formatPercent(metric.recall)],
  ["Distance, Å", (metric) => formatFixed(metric.distance, 2)],
  ["RMSD, Å", (metric) => formatFixed(metric.rmsd, 2)],
  ["Direction, °", (metric) => formatFixed(metric.pError, 1)],
  ["Twist, °", (metric) => formatFixed(metric.thetaError, 1)],
];

const isOverall = (metric) => metric.resolutionMin == null && metric.resolutionMax == null && metric.kept == null;

/** Returns a table with a group for each of `kinds`. `listRows(kind)` returns its rows as `[metric, name, style]`. */
function renderMetricTable(kinds, listRows) {
  const renderRow = (metric, name, style) =>
    createElement(
      "tr",
      { class: style },
      createElement("td", {}, name),
      METRIC_COLUMNS.map(([, formatCell]) => createElement("td", { class: "number" }, formatCell(metric) ?? "–")),
    );
  const renderGroup = (kind) => [
    createElement(
      "tr",
      { class: `group ${kind}` },
      createElement("td", { colspan: 1 + METRIC_COLUMNS.length }, KIND_NAMES[kind]),
    ),
    listRows(kind).map((row) => renderRow(...row)),
  ];
  return createElement(
    "div",
    { class: "scroll" },
    createElement(
      "table",
      {},
      createElement(
        "thead",
        {},
        createElement(
          "tr",
          {},
          createElement("th", {}),
          METRIC_COLUMNS.map(([name]) => createElement("th", { class: "number" }, name)),
        ),
      ),
      createElement("tbody", {}, kinds.map(renderGroup)),
    ),
  );
}

const listKindsWithTruth = (metrics) =>
  Object.keys(KINDS).filter((kind) => metrics.some((metric) => metric.kind === kind && metric.systems > 0));

const renderMetricDefinitions = () =>
  renderNote(
    "A hit is a detection within 10 Å of an antibody in the entry's structure. Precision is the percentage of detections " +
      "that are hits, recall is the percentage of antibodies that are hit, and F1 is their harmonic mean: averaged per " +
      "map, or pooled over all antibodies. The other columns are means over the hits: the distance between the centres, " +
      "the root-mean-square deviation (RMSD) of the Cα atoms, the error in the direction of the binding site, and the " +
      "error in the twist about that direction.",
  );
