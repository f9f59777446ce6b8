// Line charts, over a scored file's rows or over a live source's time. The SVG stretches to the available width, so the
// labels are HTML elements around it, which keep their size.

const TICK_STEP_MULTIPLIERS = [1, 2, 2.5, 5, 10, 20, 25];
// A rate's axis spans at least this much, so that sampling noise does not look like a change.
const MIN_RATE_AXIS_RANGE = 0.1;

/** Three evenly spaced round numbers, of which the outer two enclose `min` and `max`. */
function computeTicks(min, max) {
  const halfRange = (max - min || Math.abs(max) || 1) / 2;
  const magnitude = 10 ** Math.floor(Math.log10(halfRange));
  const candidateSteps = TICK_STEP_MULTIPLIERS.map((multiplier) => multiplier * magnitude);
  const step = candidateSteps.find((candidate) => (Math.floor(min / candidate) + 2) * candidate >= max);
  const start = Math.floor(min / step) * step;
  return [start, start + step, start + 2 * step];
}

/** Ticks that start at 0. */
const computeRateTicks = (min, max) => computeTicks(0, Math.max(max, MIN_RATE_AXIS_RANGE));

/** Ticks that end at 1. */
function computeAccuracyTicks(min) {
  const errorRateTicks = computeRateTicks(0, 1 - min);
  return errorRateTicks.map((errorRate) => 1 - errorRate).reverse();
}

/**
 * `xValues` are the points' horizontal positions, and `xRange` the two ends of that axis. Each of `lines` has a `name`
 * (null hides it from the legend), a `tone`, `values` (a number or null for each point) and an optional `overall`
 * value, which the legend shows while no point is hovered. `emptyMessage` is shown if no line has a value.
 */
function createChart({
  title,
  xValues,
  xRange,
  formatX,
  lines,
  getTicks = computeTicks,
  formatY = formatPercent,
  emptyMessage,
}) {
  const visibleLines = lines.filter((line) => line.values.some((value) => value != null));
  const heading = createElement("b", title);
  if (!visibleLines.length) {
    return createElement(
      "figure.chart",
      createElement("figcaption", heading),
      createElement("p.empty-message", emptyMessage),
    );
  }
  const yValues = visibleLines.flatMap((line) => line.values).filter((value) => value != null);
  const ticks = getTicks(Math.min(...yValues), Math.max(...yValues));
  const [minY, , maxY] = ticks;
  const [minX, maxX] = xRange;
  // The SVG's coordinates run from 0 to 100 on both axes.
  const scaleX = (x) => (100 * (x - minX)) / (maxX - minX || 1);
  const scaleY = (y) => (100 * (maxY - y)) / (maxY - minY);

  const createLinePath = ({ values, tone }) => {
    const commands = values.map((value, index) => {
      if (value == null) return "";
      const command = values[index - 1] == null ? "M" : "L";
      // The zero-length segment "h0" renders as a dot, so a point between two missing values stays visible.
      return `${command}${scaleX(xValues[index])} ${scaleY(value)}h0`;
    });
    return createElement(`svg:path.line.${tone}`, { d: commands.join("") });
  };

  const legend = createElement("span.legend");
  const cursor = createElement("svg:path.cursor");
  const cursorLabel = createElement("span.cursor-label");
  /** Moves the cursor and the legend to the point at `index`, or resets them if it is null. */
  const selectPoint = (index) => {
    const createLegendEntry = (line) => {
      const value = index == null ? line.overall : line.values[index];
      const valueLabel = value != null && [" ", createElement("b", formatY(value))];
      return createElement("span", createElement(`i.${line.tone}`), line.name, valueLabel);
    };
    setChildren(legend, visibleLines.filter((line) => line.name).map(createLegendEntry));
    setChildren(cursorLabel, index != null && formatX(xValues[index]));
    cursor.setAttribute("d", index == null ? "" : `M${scaleX(xValues[index])} 0V100`);
  };
  const selectNearestPoint = (event) => {
    const bounds = plot.getBoundingClientRect();
    const pointerX = (100 * (event.clientX - bounds.left)) / bounds.width;
    const distances = xValues.map((x) => Math.abs(scaleX(x) - pointerX));
    selectPoint(distances.indexOf(Math.min(...distances)));
  };
  const plot = createElement(
    "svg:svg",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": title,
      onpointermove: selectNearestPoint,
      onpointerleave: () => selectPoint(null),
    },
    createElement("svg:path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
    visibleLines.map(createLinePath).reverse(), // The first line is painted last, on top.
    cursor,
  );
  selectPoint(null);

  const formatTick = (tick) => (formatY === formatPercent ? `${+(100 * tick).toFixed(1)}%` : formatY(tick));
  const yLabels = ticks.map((tick) => createElement("span", formatTick(tick)));
  const xLabels = [createElement("span", formatX(minX)), cursorLabel, createElement("span", formatX(maxX))];
  return createElement(
    "figure.chart",
    createElement("figcaption", heading, legend),
    createElement("div.y-labels", yLabels),
    plot,
    createElement("div.x-labels", xLabels),
  );
}

/**
 * A source's accuracy, outlier and wrong-label charts. `xAxis` holds `createChart`'s `xValues`, `xRange` and `formatX`.
 * `series` maps each rate's key to its values, and `overall` maps it to its value for the legend.
 */
function createRateCharts(xAxis, series, overall, { labelLineName, expectedOutlierRate = null }) {
  const createLine = (name, tone, key) => ({ name, tone, values: series[key], overall: overall[key] });
  const expectedOutlierLine = {
    name: "expected",
    tone: "muted",
    values: xAxis.xValues.map(() => expectedOutlierRate),
    overall: expectedOutlierRate,
  };
  return [
    createChart({
      ...xAxis,
      title: "Accuracy",
      lines: [
        createLine("estimated", "accent", "estimated_accuracy"),
        createLine("against labels", "good", "measured_accuracy"),
      ],
      getTicks: computeAccuracyTicks,
      emptyMessage: "Too few rows, or no labelled calibration rows",
    }),
    createChart({
      ...xAxis,
      title: "Outliers",
      lines: [createLine("rate", "caution", "outlier_rate"), expectedOutlierLine],
      getTicks: computeRateTicks,
      emptyMessage: "No rows in this range",
    }),
    createChart({
      ...xAxis,
      title: "Wrong labels",
      lines: [createLine(labelLineName, "alert", "wrong_label_rate")],
      getTicks: computeRateTicks,
      emptyMessage: "No labels that can be evaluated",
    }),
  ];
}
