// The page of a training: its curves, with a tick for each validation.

const points = toRows(data.points);

function renderCurve(title, yLabel, columns) {
  const series = Object.entries(columns).map(([name, column], index) => ({
    name,
    colorClass: Object.keys(KINDS)[index],
    values: points.map((point) => point[column]),
  }));
  // The first point is excluded from the y range, because the untrained loss is an outlier.
  const valuesAfterStart = series.flatMap(({ values }) => values.slice(points.length > 1 ? 1 : 0));
  const largest = valuesAfterStart.reduce((largest, value) => Math.max(largest, value ?? 0), 0) || 1;
  const unit = 4 * 10 ** Math.floor(Math.log10(largest / 4));
  const yMax = unit * Math.ceil(largest / unit);
  for (const line of series) line.values = line.values.map((value) => (value > yMax ? null : value));
  const ticks = points.map((point) => point.step);
  const figure = renderPlot({
    title,
    xLabel: "Step",
    yLabel,
    ticks,
    series,
    yMax,
    formatValue: (value) => value.toPrecision(3),
  });
  return populateNode(figure, {}, [
    series.length > 1 && series.map(({ name, colorClass }) => [renderTag(colorClass, name), " "]),
  ]);
}

populateNode(document.body, {}, [
  createElement("h1", {}, `Training of ${data.name}`),
  renderNote(
    "Results on the validation samples. Accepted: the detections that the model accepts. " +
      "The other curves are those of the network alone, at its best threshold.",
  ),
  createElement(
    "div",
    { class: "side-by-side" },
    renderCurve("Loss", "Mean", { Validation: "loss", Training: "training_loss" }),
    renderCurve("F1", "Percent", { Accepted: "accepted_f1", "Network alone": "f1" }),
    renderCurve("Distance from the true centre", "Å", { Distance: "distance" }),
    renderCurve("Angle from the true pose", "Degrees", { Angle: "angle" }),
  ),
]);
