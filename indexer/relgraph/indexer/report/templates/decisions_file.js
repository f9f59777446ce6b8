// The decisions file, which `--labels`, `--relabel` and `--remove` read. A record is { id, label, isDropped }, where
// `label` is a class name, or "" for a row without a label.

const DECISIONS_FILE_NAME = "decisions.csv";
const DECISIONS_HEADER = ["id", "label", "confirmed", "drop"];
const DOWNLOAD_URL_LIFETIME_MS = 60_000;
const FORMULA_PATTERN = new RegExp(`^${data.review.formulaRegex}`);
const CONVERTIBLE_PATTERN = new RegExp(`^${data.review.convertibleRegex}`, "i");
const ID_ESCAPE_PATTERN = new RegExp(data.review.idEscapeRegex, "i");
const LABEL_ESCAPE_PATTERN = new RegExp(data.review.labelEscapeRegex, "i");

/** A leading apostrophe keeps a spreadsheet from evaluating the cell, or converting it to a number or a date. */
function formatCsvCell(text, escapePattern) {
  const prefix = FORMULA_PATTERN.test(text) || escapePattern.test(text) ? "'" : "";
  return `"${prefix}${text.replaceAll('"', '""')}"`;
}

function unescapeCsvCell(cell) {
  const text = cell.slice(1);
  return cell.startsWith("'") && (FORMULA_PATTERN.test(text) || CONVERTIBLE_PATTERN.test(text)) ? text : cell;
}

/** Every record is marked as confirmed, so that the next report treats it as an earlier decision. */
function downloadDecisionsFile(records) {
  const lines = records.map(({ id, label, isDropped }) => [
    formatCsvCell(id, ID_ESCAPE_PATTERN),
    formatCsvCell(label, LABEL_ESCAPE_PATTERN),
    "yes",
    isDropped ? "yes" : "no",
  ]);
  const text = [DECISIONS_HEADER, ...lines].map((cells) => `${cells.join(",")}\n`).join("");
  // Excel reads a file as UTF-8 only if it has a byte order mark.
  const url = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  createElement("a", { href: url, download: DECISIONS_FILE_NAME }).click();
  setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_URL_LIFETIME_MS);
}

/** Returns the trimmed cells of each non-empty row. Spreadsheets in some locales separate them with semicolons. */
function parseCsvRows(text) {
  const delimiter = /^[^\n]*;/.test(text) ? ";" : ",";
  const cellPattern = new RegExp(`(?:"((?:[^"]|"")*)"|([^${delimiter}\\r\\n]*))(${delimiter}|\\r?\\n|\\r|$)`, "gy");
  const csvRows = [[]];
  for (const [, quotedCell, plainCell, terminator] of text.matchAll(cellPattern)) {
    csvRows.at(-1).push((quotedCell?.replaceAll('""', '"') ?? plainCell).trim());
    if (terminator !== delimiter) csvRows.push([]);
  }
  return csvRows.filter((cells) => cells.some(Boolean));
}

/** Returns the confirmed and the dropped records, or null if `text` is not a decisions file. */
function parseDecisionsFile(text) {
  const [header = [], ...csvRows] = parseCsvRows(text);
  const [idColumn, labelColumn, confirmedColumn, dropColumn] = DECISIONS_HEADER.map((name) => header.indexOf(name));
  if (idColumn < 0 || labelColumn < 0 || confirmedColumn < 0) return null;
  const isYes = (cell) => /^(yes|true|1|1\.0)$/i.test(cell ?? "");
  return csvRows
    .filter((cells) => cells[idColumn] && (isYes(cells[confirmedColumn]) || isYes(cells[dropColumn])))
    .map((cells) => ({
      id: unescapeCsvCell(cells[idColumn]),
      label: unescapeCsvCell(cells[labelColumn] ?? ""),
      isDropped: isYes(cells[dropColumn]),
    }));
}
