// Formatters and DOM builders for every page. All elements are created here, and a string child always becomes a text
// node, so user data is never parsed as HTML.

const data = JSON.parse(document.getElementById("data").textContent);
const MISSING_VALUE_TEXT = "–";
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_PREFIX = "svg:";
// An abbreviated name keeps this many leading characters, and this many before the part that distinguishes it.
const ABBREVIATION_PREFIX_LENGTH = 10;
const ABBREVIATION_CONTEXT_LENGTH = 8;

const getById = (id) => document.getElementById(id);

const formatInteger = (value) => value.toLocaleString("en-US");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (fraction) => (fraction == null ? MISSING_VALUE_TEXT : `${(100 * fraction).toFixed(1)}%`);

function formatSignificant(value) {
  if (value == null) return MISSING_VALUE_TEXT;
  return value.toLocaleString("en-US", { maximumSignificantDigits: 3 }).replace("-", "−");
}

/** Drops null, undefined and false, so that a child can be written as `condition && child`. */
const flattenChildren = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/**
 * Creates an element from a selector of the form "tag.class.class" or "svg:tag.class". If the first of `children` is a
 * plain object, it holds the attributes and the "on..." event listeners.
 */
function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = tagName.startsWith(SVG_PREFIX)
    ? document.createElementNS(SVG_NAMESPACE, tagName.slice(SVG_PREFIX.length))
    : document.createElement(tagName);
  element.classList.add(...classNames.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flattenChildren(children));
  return element;
}

/** If a pager button has the focus, its replacement gets it, so that a keyboard user can keep paging. */
function setChildren(parent, ...children) {
  const focusedLabel = parent.querySelector(".pager button:focus")?.ariaLabel;
  parent.replaceChildren(...flattenChildren(children));
  if (focusedLabel) parent.querySelector(`.pager [aria-label="${focusedLabel}"]`)?.focus({ preventScroll: true });
}

const createTag = (text, tone = "") => createElement(`bdi.tag.${tone}`, String(text));
const createTags = (texts) => texts.map((text) => [createTag(text), " "]);

function createButton(selector, label, onclick, attributes = {}) {
  return createElement(selector, { type: "button", onclick, ...attributes }, label);
}

/** One headline figure of a <dl class="tiles">. */
function createTile(label, value, detail) {
  return createElement(
    "div",
    createElement("dt", label),
    createElement("dd", value),
    createElement("dd.detail", detail),
  );
}

/** Text over a horizontal bar that fills `fraction` of the cell. */
function createBar(text, fraction) {
  const bar = createElement("span.bar", text);
  bar.style.setProperty("--bar-width", formatPercent(Math.min(1, fraction || 0)));
  return bar;
}

function getCommonPrefixLength(first, second = "") {
  let length = 0;
  while (length < first.length && first[length] === second[length]) length++;
  return length;
}

const truncateText = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);

/**
 * Shortens names to `maxLength` for a menu. A long name keeps its start, and the part where it first differs from its
 * neighbours in sort order. A name whose abbreviation would be ambiguous is kept in full.
 */
function abbreviateNames(names, maxLength = 36) {
  const sortedNames = [...names].sort();
  const abbreviateName = (name, index) => {
    const differenceIndex = Math.max(
      getCommonPrefixLength(name, sortedNames[index - 1]),
      getCommonPrefixLength(name, sortedNames[index + 1]),
    );
    if (name.length <= maxLength || differenceIndex < maxLength - ABBREVIATION_CONTEXT_LENGTH) {
      return truncateText(name, maxLength);
    }
    const tailLength = maxLength - ABBREVIATION_PREFIX_LENGTH - 1;
    const tailStart = Math.min(differenceIndex - ABBREVIATION_CONTEXT_LENGTH, name.length - tailLength);
    return `${name.slice(0, ABBREVIATION_PREFIX_LENGTH)}…${truncateText(name.slice(tailStart), tailLength)}`;
  };
  const abbreviations = new Map(sortedNames.map((name, index) => [name, abbreviateName(name, index)]));
  const useCounts = new Map();
  for (const abbreviation of abbreviations.values())
    useCounts.set(abbreviation, (useCounts.get(abbreviation) ?? 0) + 1);
  return names.map((name) => (useCounts.get(abbreviations.get(name)) > 1 ? name : abbreviations.get(name)));
}

/** Pagination controls, or null if one page holds all entries. `goToPage` receives a zero-based page index. */
function createPager(entryCount, pageSize, pageIndex, goToPage) {
  const pageCount = Math.ceil(entryCount / pageSize);
  if (pageCount < 2) return null;
  const onPageInput = ({ target }) => {
    const pageNumber = Math.min(pageCount, Math.max(1, Math.round(target.value) || 1));
    goToPage(pageNumber - 1);
  };
  const firstEntry = pageIndex * pageSize + 1;
  const lastEntry = Math.min(entryCount, (pageIndex + 1) * pageSize);
  return createElement(
    "nav.pager",
    createElement(
      "span.detail",
      `${formatInteger(firstEntry)}–${formatInteger(lastEntry)} of ${formatInteger(entryCount)}`,
    ),
    createButton("button", "‹", () => goToPage(pageIndex - 1), {
      disabled: pageIndex === 0,
      "aria-label": "Previous page",
    }),
    createElement("input", {
      type: "number",
      min: 1,
      max: pageCount,
      value: pageIndex + 1,
      "aria-label": "Page",
      onchange: onPageInput,
    }),
    createElement("span.detail", `of ${formatInteger(pageCount)}`),
    createButton("button", "›", () => goToPage(pageIndex + 1), {
      disabled: pageIndex + 1 === pageCount,
      "aria-label": "Next page",
    }),
  );
}

/**
 * Returns a function `showEntries(entries, pageIndex)` that renders one page of entries into `parent`, using
 * `renderPage`. Without a `pageIndex` it stays on the current page.
 */
function createPagedView(parent, pageSize, renderPage) {
  let pageIndex = 0;
  const showEntries = (entries, requestedPageIndex = pageIndex) => {
    const lastPageIndex = Math.ceil(entries.length / pageSize) - 1;
    pageIndex = Math.max(0, Math.min(requestedPageIndex, lastPageIndex));
    const goToPage = (nextPageIndex) => {
      showEntries(entries, nextPageIndex);
      if (parent.getBoundingClientRect().top < 0) parent.scrollIntoView();
    };
    const pageEntries = entries.slice(pageIndex * pageSize, (pageIndex + 1) * pageSize);
    setChildren(parent, renderPage(pageEntries), createPager(entries.length, pageSize, pageIndex, goToPage));
  };
  return showEntries;
}

/**
 * The columns from `firstNumericColumn` on are right-aligned. If `isStacked`, a narrow screen shows each row as a
 * block of labelled cells.
 */
function createTable(headings, rows, { firstNumericColumn = headings.length, isStacked = false } = {}) {
  const getColumnClass = (column) => (column >= firstNumericColumn ? "number" : "");
  const createHeading = (text, column) => createElement(`th.${getColumnClass(column)}`, { scope: "col" }, text);
  const createCell = (content, column) =>
    column === 0
      ? createElement(`th.${getColumnClass(column)}`, { scope: "row" }, content)
      : createElement(`td.${getColumnClass(column)}`, { "data-heading": headings[column] }, content);
  const createRow = (cells) => createElement("tr", cells.map(createCell));
  const head = createElement("thead", createElement("tr", headings.map(createHeading)));
  const body = createElement("tbody", rows.map(createRow));
  return createElement("div.card", createElement(`table.${isStacked ? "stacked" : ""}`, head, body));
}

/** A paged view of a table. `getCells` maps an entry to its row, and `tableOptions` are those of `createTable`. */
function createPagedTable(parent, headings, getCells, { pageSize = 10, ...tableOptions } = {}) {
  return createPagedView(parent, pageSize, (entries) => createTable(headings, entries.map(getCells), tableOptions));
}

/** Opens a modal dialog, which closes on Escape, on its Close button and on a click on the backdrop. */
function openDialog(title, ...children) {
  const closeButton = createButton("button", "Close", () => dialog.close());
  const header = createElement("header", createElement("h3", title), closeButton);
  const attributes = {
    "aria-label": title,
    onclose: () => dialog.remove(),
    onclick: (event) => event.target === dialog && dialog.close(),
  };
  const dialog = createElement("dialog", attributes, createElement("div", header, children));
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
