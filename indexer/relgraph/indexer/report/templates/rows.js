// Renders the rows of the data. In all scripts, a `row` is an index into the columns of `data.rows`, and a `position`
// is an index into the rows of one of `data.lists`.

const rowColumns = data.rows;
const thumbnailUris = new Map(data.thumbnails);
const missingImagePaths = new Set(data.missingImages);
const MAX_INLINE_TEXT_LENGTH = 240;
const MAX_INLINE_COLUMNS = 16;
const MAX_PIXELATED_IMAGE_SIZE = 64;
const VALUE_FORMATTERS = {
  probability: (value) => formatPercent(Math.min(value, 0.999)),
  score: (value) => value?.toFixed(1).replace("-", "−") ?? MISSING_VALUE_TEXT,
  text: (value) => value,
};

const getClassName = (classIndex) => data.classes[classIndex] ?? null;
const getRowSource = (row) => data.sources[rowColumns.source[row]] ?? null;
const isFlaggedRow = (row) => rowColumns.labelScore[row] != null;
const hasThumbnail = (row) => thumbnailUris.has(rowColumns.preview[row]);

function createLabelTag(row, tone) {
  const label = getClassName(rowColumns.label[row]);
  return label == null ? createElement("span.muted", "unlabelled") : createTag(label, tone);
}

/** A tiny image is scaled up without interpolation, which would only blur it. */
function createThumbnail(row) {
  const onload = ({ target: image }) => {
    const isTiny = Math.max(image.naturalWidth, image.naturalHeight) <= MAX_PIXELATED_IMAGE_SIZE;
    image.classList.toggle("pixelated", isTiny);
    image.style.setProperty("--aspect-ratio", image.naturalWidth / image.naturalHeight);
  };
  const path = rowColumns.preview[row];
  return createElement("img.thumbnail", { src: thumbnailUris.get(path), alt: path, onload });
}

function openPreviewDialog(row) {
  const text = rowColumns.preview[row];
  const preview = hasThumbnail(row)
    ? [createThumbnail(row), createElement("p.detail", text)]
    : createElement("p.text", { dir: "auto" }, text);
  const label = createElement("p", createLabelTag(row));
  openDialog("Preview", createElement("div.enlarged", preview, label, createRowMetadata(row)));
}

function createRowMetadata(row, caption) {
  const id = rowColumns.id[row];
  const source = getRowSource(row);
  return createElement(
    "div.detail.metadata",
    caption && createElement("span", caption),
    createElement("span", /^\d+$/.test(id) && "id ", createElement("bdi.id", id)),
    source && data.sources.length > 1 ? createElement("bdi", source) : null,
  );
}

function createPreviewText(row) {
  const text = rowColumns.preview[row];
  if (text == null || hasThumbnail(row)) return null;
  if (missingImagePaths.has(text)) return createElement("p.detail", "Image not found: ", createElement("bdi", text));
  if (text === rowColumns.id[row]) return null;
  const isTruncated = text.length > MAX_INLINE_TEXT_LENGTH;
  const expandLink = isTruncated && ["… ", createButton("button.link", "more", () => openPreviewDialog(row))];
  return createElement("p.text", { dir: "auto" }, text.slice(0, MAX_INLINE_TEXT_LENGTH), expandLink);
}

const hasCells = (row) => data.cells != null && row < data.cells.values[0].length;
const createCellValue = (value) => (value === "" ? createElement("i.muted", "missing") : createElement("bdi", value));

/** The values of a table's row. Its unusual columns come first, and are marked. */
function createCellList(row) {
  const { names, values, unusual } = data.cells;
  const unusualColumns = unusual[row] ?? [];
  const createItem = (column) =>
    createElement(
      unusualColumns.includes(column) ? "li.unusual" : "li",
      createElement("bdi.muted", names[column]),
      " ",
      createCellValue(values[column][row]),
    );
  const columns = [...new Set([...unusualColumns, ...names.keys()])];
  const omittedCount = columns.length - MAX_INLINE_COLUMNS;
  const showAll = () => openDialog("Values", createElement("ul.cells", columns.map(createItem)));
  const expandLink = omittedCount > 0 && createElement("li", createButton("button.link", `${omittedCount} more`, showAll));
  return createElement("ul.cells", columns.slice(0, MAX_INLINE_COLUMNS).map(createItem), expandLink);
}

/** A table of `row` beside its conflicting rows, with a line for each column. The values that differ are marked. */
function createComparisonTable(row, otherRows) {
  const { names, values } = data.cells;
  const createHeader = (headerRow) =>
    createElement("th", createElement("bdi.id", rowColumns.id[headerRow]), " ", createLabelTag(headerRow));
  const createLine = (name, column) => {
    const cells = [row, ...otherRows].map((cellRow) => {
      const value = values[column][cellRow];
      return createElement(value === values[column][row] ? "td" : "td.differs", createCellValue(value));
    });
    return createElement("tr", createElement("th", createElement("bdi", name)), cells);
  };
  const head = createElement("thead", createElement("tr", createElement("th"), [row, ...otherRows].map(createHeader)));
  return createElement("div.comparison", createElement("table", head, createElement("tbody", names.map(createLine))));
}

/** A row's preview, followed by `labelNodes`, an optional `caption`, and its id and source. */
function createSample(row, labelNodes, caption) {
  const zoomButton =
    hasThumbnail(row) &&
    createButton("button.zoom", createThumbnail(row), () => openPreviewDialog(row), { "aria-label": "Enlarge" });
  const details = [createPreviewText(row), createElement("p", labelNodes), createRowMetadata(row, caption)];
  return createElement("figure.sample", zoomButton, createElement("figcaption", details));
}

/** `otherRow` is a row, or the `{ id, label }` of a training row that is not in the data. */
function createConflictSample([otherRow, relation]) {
  const caption = `relation ${formatSignificant(relation)}`;
  if (typeof otherRow === "number") {
    const badge = isFlaggedRow(otherRow) && [" ", createElement("span.badge.caution", "also flagged")];
    return createSample(otherRow, [createLabelTag(otherRow), badge], caption);
  }
  const id = createElement("span", "training row ", createElement("bdi.id", otherRow.id));
  const metadata = createElement("div.detail.metadata", createElement("span", caption), id);
  const label = createElement("p", createTag(otherRow.label));
  return createElement("figure.sample", createElement("figcaption", label, metadata));
}

function createConflictPanel(rowConflicts) {
  if (rowConflicts.length) return createElement("div.conflicts", rowConflicts.map(createConflictSample));
  const message = "No row with another label is related to it. The flag is based on the model and the neighbors.";
  return createElement("div.conflicts", createElement("p.muted", message));
}

function createListEntry(list, position) {
  const row = list.rows[position];
  const suggestedLabel = getClassName(rowColumns.suggestedLabel[row]);
  const hasOtherSuggestion = suggestedLabel != null && suggestedLabel !== getClassName(rowColumns.label[row]);
  const labelNodes =
    hasOtherSuggestion && (list.showsSuggestions || isFlaggedRow(row))
      ? [createLabelTag(row, "wrong"), " → ", createTag(suggestedLabel, "right")]
      : createLabelTag(row);
  // A replacer function keeps `replace` from interpreting "$" in the value.
  const formatValue = () => VALUE_FORMATTERS[list.valueFormat](list.values[position]);
  const caption = list.values.length ? list.caption.replace("{}", formatValue) : null;
  const rowConflicts = list.conflicts[position];
  const comparedRows = (rowConflicts ?? [])
    .map(([otherRow]) => otherRow)
    .filter((otherRow) => typeof otherRow === "number" && hasCells(otherRow) && hasCells(row));
  const cellList = hasCells(row) && !comparedRows.length && createCellList(row);
  return createElement(
    `article.card.entry.${rowConflicts ? "full-width" : ""}`,
    createElement("div.subject", createSample(row, labelNodes, caption), cellList),
    rowConflicts && createConflictPanel(rowConflicts),
    comparedRows.length > 0 && createComparisonTable(row, comparedRows),
  );
}
