// The score report: the assessment and charts of each source, and the row lists.

const SOURCES_PER_PAGE = 6;

const browser = new RowBrowser(getById("rows"));

const computeFraction = (count, total) => (total ? count / total : null);

/** `degradedSources` is a list of [source name, kinds of degradation]. */
function createBannerText(degradedSources, sourceCount) {
  if (sourceCount > 1) {
    if (degradedSources.length) return createDegradationSummary(degradedSources, sourceCount);
    return createElement("b", `None of the ${formatInteger(sourceCount)} sources is degraded.`);
  }
  if (!degradedSources.length) return createElement("b", "This batch is not degraded.");
  const [[, kinds]] = degradedSources;
  return [createElement("b", "This batch is degraded:"), ` it has ${formatDegradations(kinds)}.`];
}

function renderBanner() {
  const degradedSources = data.assessments
    .filter(({ summary }) => summary.harms.length)
    .map(({ summary }) => [summary.source, summary.harms]);
  const banner = getById("banner");
  banner.dataset.tone = degradedSources.length ? "alert" : "good";
  setChildren(banner, createBannerText(degradedSources, data.assessments.length));
}

function formatSourceSummary(summary) {
  const [lowerBound, upperBound] = summary.wrong_label_interval.map(formatPercent);
  const sentences = [
    `${formatCount(summary.rows, "row")}, with ${formatCount(summary.outliers, "outlier")}`,
    `where about ${formatInteger(Math.round(summary.expected_outliers))} are expected.`,
    summary.invalid_rows && `${formatInteger(summary.invalid_rows)} could not be scored.`,
    summary.labelled_rows &&
      `${formatInteger(summary.label_errors)} of ${formatCount(summary.labelled_rows, "label")} are flagged.`,
    lowerBound &&
      `About ${formatPercent(summary.wrong_label_rate)} of the labels are wrong (${lowerBound} to ${upperBound}).`,
    summary.training_copies && `Near-duplicates of training rows: ${formatInteger(summary.training_copies)}.`,
    summary.repeats && `Near-duplicates within the batch: ${formatInteger(summary.repeats)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

function createColumnChart(axisOptions, { name, low, median, high }) {
  return createChart({
    ...axisOptions,
    title: typeof name === "number" ? `Column ${name}` : name,
    lines: [
      { name: "median", tone: "accent", values: median },
      { name: null, tone: "muted", values: low },
      { name: null, tone: "muted", values: high },
    ],
    formatY: formatSignificant,
    emptyMessage: "No values",
  });
}

function createColumnSection(axisOptions, columns) {
  const detail = createElement("span.detail", "versus the calibration rows. Gray lines enclose 80% of the values.");
  const charts = columns.map((column) => createColumnChart(axisOptions, column));
  return [createElement("h4", "The most shifted columns ", detail), createElement("div.charts.columns", charts)];
}

function createSourceCard({ summary, xValues, series, columns }) {
  const isDegraded = summary.harms.length > 0;
  const tone = isDegraded ? "alert" : "good";
  const status = isDegraded ? `Degraded: ${formatDegradations(summary.harms)}` : "Not degraded";
  const rowFilter = { source: data.sources.includes(summary.source) ? summary.source : null };
  const header = createElement(
    "header",
    createElement("h3", createElement("bdi", summary.source)),
    createElement(`span.badge.${tone}`, status),
    createButton("button.link", "Its rows", () => browser.showOnly(rowFilter)),
  );

  const validCount = summary.rows - summary.invalid_rows;
  const axisOptions = { xValues, xRange: [0, summary.rows], formatX: (x) => `row ${formatInteger(Math.round(x))}` };
  const overallRates = {
    ...summary,
    outlier_rate: computeFraction(summary.outliers, validCount),
    wrong_label_rate: computeFraction(summary.label_errors, summary.labelled_rows),
  };
  const rateCharts = createRateCharts(axisOptions, series, overallRates, {
    labelLineName: "flagged",
    expectedOutlierRate: computeFraction(summary.expected_outliers, validCount),
  });
  return createElement(
    `article.card.source.${tone}`,
    header,
    createElement("p", formatSourceSummary(summary)),
    createElement("div.charts", rateCharts),
    columns.length > 0 && createColumnSection(axisOptions, columns),
  );
}

renderBanner();
const showAssessments = createPagedView(getById("sources"), SOURCES_PER_PAGE, (page) => page.map(createSourceCard));
showAssessments(data.assessments);
