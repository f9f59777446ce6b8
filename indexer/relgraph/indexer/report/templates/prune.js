// The prune report's tables. They are paginated, and stacked on narrow screens, so that any number of sources fits.

const MAX_SOURCES_WITH_CELL_VALUES = 7;
const MAX_AXIS_LABELS = 12;
const PLOTS_PER_PAGE = 8;
// The heat maps' color scale extends at least this far, so that negligible divergences stay light.
const MIN_COLOR_SCALE_DIVERGENCE = 0.25;

const browser = new RowBrowser(getById("rows"));
const { sources, conflicts, pairwise_before: pairwiseBefore, pairwise_after: pairwiseAfter } = data.summary;

const createSourceName = (name) => createElement("bdi", name);
const formatDivergence = (value) => value.toFixed(3);
const getAccuracyChange = (trial) => trial.after - trial.before;

function createRemovalGroupItem({ rows, label, consensus, description }) {
  const reason = consensus == null ? description : ["other sources say ", createTag(consensus)];
  return createElement("li", `${formatInteger(rows)} labelled `, createTag(label), ": ", reason);
}

function createRemovalCells(sourceIndex) {
  const source = sources[sourceIndex];
  const groups = data.removalGroups[sourceIndex];
  const items = groups.map(createRemovalGroupItem);
  const unlistedCount = source.removed - groups.reduce((sum, group) => sum + group.rows, 0);
  if (!source.removed) {
    items.push(createElement("li.muted", "nothing removed"));
  } else if (unlistedCount > 0) {
    items.push(createElement("li.muted", `${formatInteger(unlistedCount)} more in smaller groups`));
  }
  const name = createSourceName(source.name);
  const showSourceRows = () => browser.showOnly({ source: source.name });
  return [
    source.removed ? createButton("button.link", name, showSourceRows) : name,
    createElement("ul", items),
    ...[source.rows, source.removed, source.in_own_clusters].map(formatInteger),
  ];
}

function createConflictCells(conflict) {
  return [
    createSourceName(conflict.source),
    createTag(conflict.label),
    createTags(conflict.opponents),
    createTag(conflict.their_label),
    formatInteger(conflict.rows),
  ];
}

function createTrialCells(trial) {
  const changePoints = 100 * getAccuracyChange(trial);
  const directionTone = changePoints > 0 ? "good" : "alert";
  const tone = Math.abs(changePoints) < data.minChangePoints ? "muted" : directionTone;
  return [
    [createSourceName(trial.source), createElement("span.detail", ` ${trial.model}`)],
    `${formatPercent(trial.before)} → ${formatPercent(trial.after)}`,
    createElement(`b.${tone}`, `${changePoints < 0 ? "−" : "+"}${Math.abs(changePoints).toFixed(1)}`),
    `${formatPercent(trial.kept_before)} → ${formatPercent(trial.kept_after)}`,
  ];
}

function createDivergenceCells(sourceIndex) {
  // The mean excludes the diagonal, which is 0.
  const formatMean = (values) => formatDivergence(values.reduce((sum, value) => sum + value) / (values.length - 1));
  return [
    [createElement("span.muted", `${sourceIndex + 1} `), createSourceName(sources[sourceIndex].name)],
    formatMean(pairwiseBefore[sourceIndex]),
    formatMean(pairwiseAfter[sourceIndex]),
  ];
}

function createProjectionFigure(sourceIndex) {
  const source = sources[sourceIndex];
  const caption = createElement(
    "figcaption",
    createElement("b", createSourceName(source.name)),
    createElement("span.detail", `${formatPercent(source.removed / source.rows)} removed`),
  );
  const image = createElement("img", { src: data.projections[sourceIndex], alt: "The source's rows in two dimensions" });
  return createElement("figure.card", caption, image);
}

function renderHeatMap(parent, divergences) {
  const maxDivergence = Math.max(MIN_COLOR_SCALE_DIVERGENCE, ...pairwiseBefore.flat(), ...pairwiseAfter.flat());
  const isDense = sources.length > MAX_SOURCES_WITH_CELL_VALUES;
  const labelStep = Math.ceil(sources.length / MAX_AXIS_LABELS);
  const tooltip = createElement("p.detail.cell-tooltip", "Point at a cell to see its sources.");
  const createAxisLabel = (index) => createElement("span.muted", index % labelStep ? "" : String(index + 1));

  function createCell(rowIndex, columnIndex) {
    const value = divergences[rowIndex][columnIndex];
    const onpointerenter = () =>
      setChildren(
        tooltip,
        createTag(sources[rowIndex].name),
        " from ",
        createTag(sources[columnIndex].name),
        `: ${formatDivergence(value)}`,
      );
    const cell = createElement("span.heat", { onpointerenter }, !isDense && formatDivergence(value));
    cell.style.setProperty("--heat", value / maxDivergence);
    return cell;
  }

  const indices = [...sources.keys()];
  const rows = indices.map((rowIndex) => [
    createAxisLabel(rowIndex),
    indices.map((columnIndex) => createCell(rowIndex, columnIndex)),
  ]);
  const header = [createElement("span.corner"), indices.map(createAxisLabel)];
  const matrix = createElement(`div.matrix.${isDense ? "dense" : ""}`, header, rows);
  matrix.style.setProperty("--source-count", sources.length);
  setChildren(parent, matrix, tooltip);
}

function renderTable(id, entries, headings, createCells, options) {
  const showEntries = createPagedTable(getById(id), headings, createCells, { isStacked: true, ...options });
  showEntries(entries);
}

function renderPruneReport() {
  const sourceIndices = [...sources.keys()];
  const indicesByRemovedCount = sourceIndices.toSorted((a, b) => sources[b].removed - sources[a].removed);

  const removalHeadings = ["Source", "Reasons", "Rows", "Removed", "In own clusters"];
  renderTable("removals", indicesByRemovedCount, removalHeadings, createRemovalCells, { firstNumericColumn: 2 });
  if (conflicts.length) {
    const headings = ["Source", "Its label", "Disagreeing sources", "Their label", "Rows"];
    renderTable("conflicts", conflicts, headings, createConflictCells, { firstNumericColumn: 4 });
  }
  if (data.trials.length) {
    const trials = data.trials.toSorted((a, b) => getAccuracyChange(a) - getAccuracyChange(b));
    const headings = ["Left out", "All its rows", "Points", "Its kept rows"];
    renderTable("trials", trials, headings, createTrialCells, { firstNumericColumn: 1 });
  }

  const createGallery = (pageIndices) => createElement("div.gallery", pageIndices.map(createProjectionFigure));
  const showProjections = createPagedView(getById("projections"), PLOTS_PER_PAGE, createGallery);
  showProjections(indicesByRemovedCount);

  renderHeatMap(getById("before"), pairwiseBefore);
  renderHeatMap(getById("after"), pairwiseAfter);
  renderTable("divergences", sourceIndices, ["Source", "Before", "After"], createDivergenceCells, {
    firstNumericColumn: 1,
    isStacked: false,
  });
}

renderPruneReport();
