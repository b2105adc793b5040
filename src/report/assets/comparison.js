// The page that compares two sets of results.

const sides = [
  ["Before", data.before],
  ["After", data.after],
].map(([name, side]) => ({ ...side, name, metrics: toRows(side.metrics) }));

function renderSideMetrics() {
  const isHeadline = (metric) => metric.protocol === "all" && metric.setting === "thresh" && isOverall(metric);
  const kinds = listKindsWithTruth(sides.flatMap((side) => side.metrics));
  const listRows = (kind) =>
    sides.flatMap(({ name, metrics }) =>
      metrics.filter((metric) => metric.kind === kind && isHeadline(metric)).map((metric) => [metric, name, "ours"]),
    );
  return renderSection(
    "benchmark",
    "Benchmark",
    kinds.length === 0
      ? renderNote("No compared entry has an antibody in its structure.")
      : [renderMetricDefinitions(), renderMetricTable(kinds, listRows)],
  );
}

document.title = "Comparison · crai-batch";
populateNode(document.body, {}, [
  createElement("h1", {}, `Comparison of ${formatQuantity(data.entryCount, "entry", "entries")}`),
  sides.map(({ name, label, detectionCount, uncomparedCount }) =>
    renderNote(
      `${name}: ${label}; ${formatQuantity(detectionCount, "detection")}`,
      uncomparedCount > 0 && `; ${formatQuantity(uncomparedCount, "other entry", "other entries")} not compared`,
    ),
  ),
  renderSection(
    "changes",
    "Differences",
    renderChangeTable(toRows(data.changes), (id) => id) ?? renderNote("No detection was gained, lost or moved."),
  ),
  renderSideMetrics(),
]);
