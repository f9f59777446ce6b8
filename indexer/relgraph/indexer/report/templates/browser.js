// Pagination, filters and search for `data.lists`. The document only ever holds the entries of one page.

const ROWS_PER_PAGE = 24;
const MAX_SOURCE_MENU_OPTIONS = 1000;

/** The class under which a row is filtered. An unlabelled row uses its suggested class. */
const getFilterClass = (row) => (rowColumns.label[row] >= 0 ? rowColumns.label[row] : rowColumns.suggestedLabel[row]);

/** There may be as many sources as rows, so the menu has only the most frequent. The search finds the others. */
function selectMenuSources() {
  const rowCounts = new Uint32Array(data.sources.length);
  for (const list of data.lists) for (const row of list.rows) rowCounts[rowColumns.source[row]]++;
  const sourceIndices = [...data.sources.keys()].sort((first, second) => rowCounts[second] - rowCounts[first]);
  return sourceIndices.slice(0, MAX_SOURCE_MENU_OPTIONS);
}

/** A select element whose values are `indices` into `names`, and "" for the option `allText`. */
function createFilterMenu(label, allText, names, indices) {
  const collator = new Intl.Collator("en", { numeric: true });
  const sortedIndices = indices.toSorted((first, second) => collator.compare(names[first], names[second]));
  const abbreviations = abbreviateNames(sortedIndices.map((index) => names[index]));
  const options = sortedIndices.map((index, optionIndex) =>
    createElement("option", { value: index, title: names[index] }, abbreviations[optionIndex] || "(none)"),
  );
  return createElement("select", { "aria-label": label }, createElement("option", { value: "" }, allText), options);
}

class RowBrowser {
  listIndex = 0;
  pageIndex = 0;

  /**
   * `decorateEntry(entry, row)` is called for each rendered entry. `filters` holds extra `{ control, predicate }`.
   * `onFilter` receives the selected class name, or null.
   */
  constructor(section, { decorateEntry = () => {}, filters = [], onFilter = () => {} } = {}) {
    this.decorateEntry = decorateEntry;
    this.onFilter = onFilter;
    this.extraPredicates = filters.map((filter) => filter.predicate);
    this.matchesByList = data.lists.map((list) => [...list.rows.keys()]);

    this.classMenu = createFilterMenu("Class", "All classes", data.classes, [...data.classes.keys()]);
    this.sourceMenu = createFilterMenu("Source", "All sources", data.sources, selectMenuSources());
    this.searchInput = createElement("input", {
      type: "search",
      placeholder: "Find an id or a text",
      "aria-label": "Find",
    });
    const controls = createElement(
      "div.controls",
      { oninput: () => this.#applyFilters() },
      this.classMenu,
      data.sources.length > 1 && this.sourceMenu,
      filters.map((filter) => filter.control),
      this.searchInput,
    );
    this.tabList = createElement("div.tabs", { role: "tablist", "aria-label": "Kind" });
    this.toolbar = createElement("div.filters", this.tabList, controls);
    this.panel = createElement("div.list", { role: "tabpanel" });
    if (data.lists.length) section.append(this.toolbar, this.panel);
    else section.append(createElement("p", "There are no rows to list."));
    this.#render();
  }

  /** The positions in the selected list that pass the filters. */
  get matchingPositions() {
    return this.matchesByList[this.listIndex] ?? [];
  }

  get matchingRows() {
    return this.matchingPositions.map((position) => data.lists[this.listIndex].rows[position]);
  }

  get visibleRows() {
    return this.#visiblePositions.map((position) => data.lists[this.listIndex].rows[position]);
  }

  get #visiblePositions() {
    return this.matchingPositions.slice(this.pageIndex * ROWS_PER_PAGE, (this.pageIndex + 1) * ROWS_PER_PAGE);
  }

  /** Replaces the filters with one class or source, given by name. */
  showOnly({ label, source }) {
    this.classMenu.value = label == null ? "" : data.classes.indexOf(label);
    this.sourceMenu.value = source == null ? "" : data.sources.indexOf(source);
    this.searchInput.value = "";
    this.#applyFilters();
    this.toolbar.parentElement.scrollIntoView();
  }

  showPage(pageIndex, listIndex = this.listIndex) {
    this.pageIndex = pageIndex;
    this.listIndex = listIndex;
    this.#render();
    // The toolbar is sticky, so only the panel's position shows how far the page is scrolled.
    const hiddenHeight = this.toolbar.offsetHeight - this.panel.getBoundingClientRect().top;
    if (hiddenHeight > 0) scrollBy(0, -hiddenHeight);
  }

  #createPredicate(query) {
    const predicates = [...this.extraPredicates];
    const classValue = this.classMenu.value;
    const sourceValue = this.sourceMenu.value;
    if (classValue) predicates.push((row) => getFilterClass(row) === Number(classValue));
    if (sourceValue) predicates.push((row) => rowColumns.source[row] === Number(sourceValue));
    if (query) {
      const containsQuery = (text) => text?.toLowerCase().includes(query);
      predicates.push((row) => [rowColumns.id[row], rowColumns.preview[row], getRowSource(row)].some(containsQuery));
    }
    return (row) => predicates.every((predicate) => predicate(row));
  }

  /** A row whose id equals the query comes first. The tab changes if necessary, so that matches are always visible. */
  #applyFilters() {
    const query = this.searchInput.value.trim().toLowerCase();
    const isMatch = this.#createPredicate(query);
    const isExactMatch = (row) => query !== "" && rowColumns.id[row].toLowerCase() === query;
    const listsWithExactMatches = [];
    this.matchesByList = data.lists.map((list, listIndex) => {
      const exactPositions = [];
      const otherPositions = [];
      list.rows.forEach((row, position) => {
        if (isMatch(row)) (isExactMatch(row) ? exactPositions : otherPositions).push(position);
      });
      if (exactPositions.length) listsWithExactMatches.push(listIndex);
      return exactPositions.concat(otherPositions);
    });

    const listsWithMatches = [...data.lists.keys()].filter((listIndex) => this.matchesByList[listIndex].length);
    const candidates = listsWithExactMatches.length ? listsWithExactMatches : listsWithMatches;
    this.showPage(0, candidates.includes(this.listIndex) ? this.listIndex : (candidates[0] ?? this.listIndex));
    this.onFilter(this.classMenu.value ? data.classes[this.classMenu.value] : null);
  }

  #render() {
    const list = data.lists[this.listIndex];
    if (!list) return;
    this.#renderTabs();
    const createListPager = () =>
      createPager(this.matchingPositions.length, ROWS_PER_PAGE, this.pageIndex, (index) => this.showPage(index));
    const header = createElement("div.list-header", createElement("p", list.description), createListPager());
    const entries = this.#createEntries(list);
    const body = entries.length
      ? createElement("div.entries", entries)
      : createElement("p.card.muted", "No listed row matches.");
    setChildren(this.panel, header, body, createListPager());
  }

  #renderTabs() {
    const hadFocus = this.tabList.contains(document.activeElement);
    const createTab = (list, listIndex) => {
      const matchCount = createElement("span.count", formatInteger(this.matchesByList[listIndex].length));
      const attributes = { role: "tab", "aria-selected": String(listIndex === this.listIndex) };
      return createButton("button", [list.title, " ", matchCount], () => this.showPage(0, listIndex), attributes);
    };
    setChildren(this.tabList, data.lists.map(createTab));
    if (hadFocus) this.tabList.children[this.listIndex].focus({ preventScroll: true });
  }

  /** The entries of the current page, with a heading before the first one of each group. */
  #createEntries(list) {
    const elements = [];
    let previousGroup = -1;
    for (const position of this.#visiblePositions) {
      const group = list.headings.findLastIndex(([start]) => start <= position);
      if (group !== previousGroup) {
        const [, title] = list.headings[group];
        elements.push(createElement("h3.full-width", `Group ${formatInteger(group + 1)}: ${title}`));
      }
      previousGroup = group;
      const entry = createListEntry(list, position);
      this.decorateEntry(entry, list.rows[position]);
      elements.push(entry);
    }
    return elements;
  }
}
