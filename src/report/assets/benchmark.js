// The directory's metrics beside the paper's.

/**
 * From Mallet, Rapisarda, Minoux and Ovsjanikov, "Finding antibodies in cryo-EM maps with CrAI": the sorted split with
 * "thresh". The angles are over both of its splits.
 */
const PAPER = {
  fv: [
    { name: "Paper: CrAI", f1Sys: 0.961, f1Ab: 0.957, distance: 2.03, rmsd: 5.83, pError: 7.8, thetaError: 11.0 },
    { name: "Paper: CrAI, then FitMap", f1Sys: 0.936, f1Ab: 0.924, distance: 1.15, rmsd: 3.79 },
    { name: "Paper: dock_in_map, given the structures", f1Sys: 0.713, f1Ab: 0.66, distance: 0.68, rmsd: 1.69 },
  ],
  vhh: [
    { name: "Paper: CrAI", f1Sys: 0.903, f1Ab: 0.884, distance: 2.14, rmsd: 7.07, pError: 7.5, thetaError: 9.7 },
    { name: "Paper: CrAI, then FitMap", f1Sys: 0.886, f1Ab: 0.868, distance: 1.28, rmsd: 5.4 },
    { name: "Paper: dock_in_map, given the structures", f1Sys: 0.905, f1Ab: 0.891, distance: 0.76, rmsd: 1.85 },
  ],
};
const SETTING_NAMES = { thresh: "Accepted detections", num: "Best candidates, given the true count" };
const PROTOCOLS = { paper: "The paper's protocol: listed antibodies only", all: "Every antibody in the structures" };

/** Plots `value` of some metrics against the distinct values of `getAxisValue`. */
function renderMetricPlot(metrics, kinds, getAxisValue, tick, value, options) {
  const rows = metrics.filter((metric) => kinds.includes(metric.kind) && value(metric) != null);
  const steps = [...new Map(rows.map((metric) => [getAxisValue(metric), metric])).values()].sort(
    (a, b) => getAxisValue(a) - getAxisValue(b),
  );
  const findMetric = (kind, step) =>
    rows.find((metric) => metric.kind === kind && getAxisValue(metric) === getAxisValue(step));
  const values = (kind) => steps.map((step) => (findMetric(kind, step) ? 100 * value(findMetric(kind, step)) : null));
  const series = kinds.map((colorClass) => ({ colorClass, values: values(colorClass) }));
  return steps.length > 0 && renderPlot({ ...options, ticks: steps.map(tick), series });
}

/** Plots the fraction of hits whose error is within each bound up to `limit`. */
function renderErrorPlot(hits, kinds, field, title, xLabel, limit, paperKinds) {
  const STEP_COUNT = 50;
  const bounds = Array.from({ length: STEP_COUNT + 1 }, (_, step) => (step * limit) / STEP_COUNT);
  const series = kinds.map((colorClass) => {
    const errors = hits.filter((hit) => hit.kind === colorClass && hit[field] != null).map((hit) => hit[field]);
    const getPercentWithin = (bound) => (100 * sumBy(errors, (error) => error <= bound)) / errors.length;
    return { colorClass, values: errors.length ? bounds.map(getPercentWithin) : [] };
  });
  const references = paperKinds.map((colorClass) => ({
    colorClass,
    x: (PAPER[colorClass][0][field] * STEP_COUNT) / limit,
  }));
  return renderPlot({ title, xLabel, yLabel: "Hits within, %", ticks: bounds.map(String), series, references });
}

function renderProtocolView(metrics, hits, isComparableToPaper) {
  const kinds = listKindsWithTruth(metrics);
  const paperKinds = isComparableToPaper ? kinds : [];
  const listRows = (kind) => [
    ...metrics
      .filter((metric) => metric.kind === kind && isOverall(metric))
      .map((metric) => [metric, SETTING_NAMES[metric.setting], "ours"]),
    ...(isComparableToPaper ? PAPER[kind] : []).map((metric) => [metric, metric.name, "paper"]),
  ];
  const thresh = metrics.filter((metric) => metric.setting === "thresh");
  const total = thresh.find((metric) => metric.kind == null && isOverall(metric));
  const formatResolutionBand = ({ resolutionMin: low, resolutionMax: high }) =>
    high == null ? `> ${low}` : low ? `${low}–${high}` : `≤ ${high}`;
  return [
    total &&
      createElement(
        "p",
        {},
        `${formatQuantity(total.hits, "hit")}, ${formatCount(total.missed)} missed, ${formatCount(total.falseAlarms)} false, and ` +
          `${formatCount(total.unmodelled)} where the structure has no atoms. `,
        total.antibodyFree > 0 &&
          `Of ${formatQuantity(total.antibodyFree, "antibody-free map")}, ${formatPercent(total.clean)}% had no detection.`,
      ),
    kinds.length > 0 && [
      renderMetricTable(kinds, listRows),
      createElement(
        "p",
        { class: "muted", style: "margin: 16px 0 0" },
        kinds.map((kind) => renderTag(kind, KINDS[kind])),
        " The error curves are of all hits, under either protocol.",
        paperKinds.length > 0 && " Dashed lines are the paper's overall F1 and mean errors.",
      ),
      createElement(
        "div",
        { class: "side-by-side" },
        renderMetricPlot(
          thresh.filter((metric) => !isOverall(metric) && metric.systems > 0),
          kinds,
          (metric) => metric.resolutionMin ?? 0,
          formatResolutionBand,
          (metric) => metric.f1Ab,
          {
            title: "F1 by resolution",
            xLabel: "Resolution, Å",
            yLabel: "F1 pooled, %",
            references: paperKinds.map((colorClass) => ({ colorClass, y: 100 * PAPER[colorClass][0].f1Ab })),
          },
        ),
        renderMetricPlot(
          metrics.filter((metric) => metric.setting === "top"),
          kinds,
          (metric) => metric.kept,
          (metric) => metric.kept,
          (metric) => metric.recall,
          {
            title: "Recall by predictions kept",
            xLabel: "Predictions kept for each map",
            yLabel: "Recall, %",
          },
        ),
        hits.length > 0 && [
          renderErrorPlot(hits, kinds, "distance", "Error of the centre", "Distance, Å", 5, paperKinds),
          renderErrorPlot(hits, kinds, "pError", "Error of the direction", "Degrees", 20, paperKinds),
          renderErrorPlot(hits, kinds, "thetaError", "Error of the twist", "Degrees", 20, paperKinds),
        ],
      ),
    ],
  ];
}

function renderBenchmark() {
  const [metrics, hits] = [toRows(data.metrics), toRows(data.hits)];
  const protocols = Object.entries(PROTOCOLS).filter(([name]) => metrics.some((metric) => metric.protocol === name));
  if (protocols.length === 0) return null;
  const view = createElement("div", {});
  const showProtocol = (name) =>
    view.replaceChildren(
      createElement(
        "div",
        {},
        renderProtocolView(
          metrics.filter((metric) => metric.protocol === name),
          hits,
          name === "paper" && data.about.isPaperBenchmark,
        ),
      ),
    );
  showProtocol(protocols[0][0]);
  return renderSection(
    "benchmark",
    "Benchmark",
    renderMetricDefinitions(),
    protocols.some(([name]) => name === "paper") &&
      renderNote(
        "The protocol of the paper (Mallet et al., Finding antibodies in cryo-EM maps with CrAI) scores only the " +
          "antibodies that the manifest lists, counts every other detection as false, and excludes maps with ten or more. ",
        data.about.isPaperBenchmark
          ? "These entries are its sorted test set, cropped as it does, so its figures for accepted detections are shown. " +
              "FitMap and dock_in_map are the fitting tools of ChimeraX and Phenix."
          : "Its figures are not shown, because these entries are not its sorted test set run with --crop-to-structure.",
      ),
    protocols.length > 1 &&
      createElement(
        "div",
        { class: "controls" },
        renderSelect("Protocol", protocols, (event) => showProtocol(event.target.value)),
      ),
    view,
  );
}
