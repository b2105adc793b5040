/** Returns a horizontal bar chart of `items`, each `{label, value, text, colorClass}`. */
function renderBars(items) {
  const largest = items.reduce((largest, item) => Math.max(largest, item.value), Number.MIN_VALUE);
  const renderRow = ({ label, value, text, colorClass }) => [
    createElement("span", {}, label),
    createElement("div", { class: `bar ${colorClass}`, style: `width: ${(100 * value) / largest}%` }),
    createElement("span", { class: "number" }, text),
  ];
  return createElement("div", { class: "bars" }, items.map(renderRow));
}

const formatPercentage = (value) => `${formatFixed(value, 1)}%`;

/**
 * Returns a line plot over evenly spaced `ticks`. Each series is `{colorClass, values, name}`, with a value up to `yMax` or null for each tick.
 * A reference is a dashed line: `{colorClass, y}`, or `{colorClass, x}` in ticks.
 */
function renderPlot({
  title,
  xLabel,
  yLabel,
  ticks,
  series,
  references = [],
  yMax = 100,
  formatValue = formatPercentage,
}) {
  const [width, height, left, right, top, bottom] = [370, 230, 44, 22, 10, 40];
  const x = (tick) => left + ((tick + 0.5) * (width - left - right)) / ticks.length;
  const y = (value) => height - bottom - (value * (height - top - bottom)) / yMax;
  const renderHorizontalLine = (value, style) =>
    createSvgElement("line", { class: style, x1: left, x2: width - right, y1: y(value), y2: y(value) });
  const renderLabel = (attributes, text) => createSvgElement("text", { "text-anchor": "middle", ...attributes }, text);
  const levels = [0, 1, 2, 3, 4].map((quarter) => Number(((yMax * quarter) / 4).toPrecision(3)));
  const labelInterval = Math.ceil(ticks.length / 11);

  const renderSeries = ({ colorClass, values, name = KINDS[colorClass] }) => {
    const points = values.map((value, tick) => ({ value, tick })).filter(({ value }) => value != null);
    const renderMarker = ({ value, tick }) =>
      createSvgElement(
        "circle",
        { class: "mark", cx: x(tick), cy: y(value), r: 3 / labelInterval },
        createSvgElement("title", {}, `${name}, ${ticks[tick]}: ${formatValue(value)}`),
      );
    const path = points.map(({ value, tick }) => `${x(tick)},${y(value)}`).join(" ");
    return createSvgElement(
      "g",
      { class: colorClass },
      createSvgElement("polyline", { class: "series", points: path }),
      points.map(renderMarker),
    );
  };
  const renderReference = (line) =>
    line.y != null
      ? renderHorizontalLine(line.y, `reference ${line.colorClass}`)
      : createSvgElement("line", {
          class: `reference ${line.colorClass}`,
          x1: x(line.x),
          x2: x(line.x),
          y1: y(0),
          y2: y(yMax),
        });

  return createElement(
    "figure",
    {},
    createElement("h3", {}, title),
    createSvgElement(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
      levels.map((value) => [
        renderHorizontalLine(value, "grid"),
        renderLabel({ x: left - 6, y: y(value) + 4, "text-anchor": "end" }, value),
      ]),
      ticks.map(
        (text, tick) => tick % labelInterval === 0 && renderLabel({ x: x(tick), y: height - bottom + 16 }, text),
      ),
      renderLabel({ x: (left + width - right) / 2, y: height - 5 }, xLabel),
      renderLabel({ transform: `translate(11 ${y(yMax / 2)}) rotate(-90)` }, yLabel),
      references.map(renderReference),
      series.map(renderSeries),
    ),
  );
}
