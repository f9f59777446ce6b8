// The audit report: the review, and the tables of label noise by class, class pair and source.

const review = new Review(getById("rows"), renderNoiseTables);

function createFilterLink(name, filter) {
  return createButton("button.link", createTag(name || "(none)"), () => review.browser.showOnly(filter));
}

/**
 * A group is [name, labelled count, flagged count]. The bars are relative to `noisiestGroup`. `filterKey` is "label"
 * or "source".
 */
function renderGroupTable(id, heading, filterKey, groups, noisiestGroup) {
  const getFlaggedRate = ([, labelledCount, flaggedCount]) => flaggedCount / Math.max(labelledCount, 1);
  const createCells = (group) => {
    const [name, labelledCount, flaggedCount] = group;
    const rate = getFlaggedRate(group);
    return [
      createFilterLink(name, { [filterKey]: name }),
      formatInteger(labelledCount),
      formatInteger(flaggedCount),
      createBar(formatPercent(rate), rate / getFlaggedRate(noisiestGroup)),
    ];
  };
  const headings = [heading, "Rows", "Flagged", "Rate"];
  const showGroups = createPagedTable(getById(id), headings, createCells, { firstNumericColumn: 1 });
  showGroups(groups);
}

function renderPairTable(pairs) {
  const createCells = ([label, suggestedLabel, rowCount]) => [
    createFilterLink(label, { label }),
    createTag(suggestedLabel),
    formatInteger(rowCount),
  ];
  const headings = ["Label", "Suggested label", "Rows"];
  const showPairs = createPagedTable(getById("pairs"), headings, createCells, { firstNumericColumn: 2 });
  showPairs(pairs);
}

/** `selectedLabel` restricts the class and pair tables to one class, unless it is null. */
function renderNoiseTables(selectedLabel) {
  if (!getById("noise")) return;
  const { classes, pairs, sources } = data.noise;
  const isSelected = ([label]) => selectedLabel == null || label === selectedLabel;
  renderGroupTable("classes", "Label", "label", classes.filter(isSelected), classes[0]);
  renderPairTable(pairs.filter(isSelected));
  if (sources.length) renderGroupTable("sources", "Source", "source", sources, sources[0]);
}

renderNoiseTables(null);
