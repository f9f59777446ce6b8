// The controls for deciding on the listed rows, by mouse or keyboard.

const MAX_LABEL_CHOICES = 100;
const ACTION_BY_KEY = { a: "accept", s: "keep", o: "other", d: "drop" };
const SHORTCUT_DESCRIPTIONS = [
  [["j", "k"], "next, previous"],
  [["a"], "accept"],
  [["s"], "keep"],
  [["o"], "other label"],
  [["d"], "drop"],
  [["u"], "undo"],
  [["e"], "enlarge"],
  [["/"], "find"],
];

/** The class index that "Accept" assigns, or null. Only flagged rows are shown with a suggestion. */
function getSuggestedClass(row) {
  const suggestedClass = rowColumns.suggestedLabel[row];
  return isFlaggedRow(row) && suggestedClass !== rowColumns.label[row] ? suggestedClass : null;
}

/** The action whose button is shown as pressed, or null. */
function getDecisionAction(row, decision) {
  if (decision === UNDECIDED) return null;
  if (decision === DROPPED) return "drop";
  if (decision === rowColumns.label[row]) return "keep";
  return decision === getSuggestedClass(row) ? "accept" : "other";
}

function createShortcutLegend() {
  const createKey = (key) => createElement("kbd", key);
  const createItem = ([keys, description]) => createElement("span", keys.map(createKey), description);
  return createElement("p.shortcuts", SHORTCUT_DESCRIPTIONS.map(createItem));
}

function focusEntry(entry) {
  entry?.focus({ preventScroll: true });
  entry?.scrollIntoView({ block: "nearest" });
}

/** The classes whose name contains `query`. An exact match comes first, and then the row's suggested class. */
function searchClasses(query, row) {
  const getName = (classIndex) => data.classes[classIndex].toLowerCase();
  const getRank = (classIndex) => {
    if (getName(classIndex) === query) return 0;
    return classIndex === rowColumns.suggestedLabel[row] ? 1 : 2;
  };
  const matches = [...data.classes.keys()].filter((classIndex) => getName(classIndex).includes(query));
  return matches.sort((first, second) => getRank(first) - getRank(second));
}

/** `onSelect` receives the class index. */
function openLabelDialog(row, onSelect) {
  const choices = createElement("div.choices");
  const createChoice = (classIndex) =>
    createButton("button", data.classes[classIndex], () => {
      dialog.close();
      onSelect(classIndex);
    });
  const renderChoices = () => {
    const matches = searchClasses(input.value.trim().toLowerCase(), row);
    const hiddenCount = matches.length - MAX_LABEL_CHOICES;
    setChildren(
      choices,
      matches.slice(0, MAX_LABEL_CHOICES).map(createChoice),
      hiddenCount > 0 && createElement("p.detail", `Type to find the other ${formatInteger(hiddenCount)}.`),
      matches.length === 0 && createElement("p.detail", "No class has that name."),
    );
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    choices.querySelector("button")?.click();
  };
  const input = createElement("input", {
    placeholder: "Type a class, then Enter",
    "aria-label": "Label",
    autofocus: true,
    oninput: renderChoices,
    onkeydown,
  });
  const dialog = openDialog("Pick a label", createSample(row, createLabelTag(row)), input, choices);
  renderChoices();
}

class Review {
  decisions = new Decisions(() => this.#refreshControls());
  repeatedIdCounts = new Map(data.review.repeatedIdCounts);
  rowByEntry = new WeakMap();

  constructor(section, onFilter) {
    section.append(createShortcutLegend());
    this.browser = new RowBrowser(section, {
      decorateEntry: (entry, row) => this.#addActions(entry, row),
      filters: [this.#createDecisionFilter()],
      onFilter,
    });

    this.progress = createElement("span.progress", { role: "status" });
    this.undoButton = createButton("button", "Undo", () => this.#undoStep());
    this.saveButton = createButton("button.primary", "Save decisions", () => this.decisions.downloadFile());
    const mergeButton = data.review.isStore && this.#createMergeButton();
    section.append(
      createButton("button.accept-page", "Accept the suggestions left on this page", () => this.#acceptPage()),
      createElement("div.decision-bar", this.progress, mergeButton, this.undoButton, this.saveButton),
    );
    addEventListener("keydown", (event) => {
      if (this.#handleKey(event)) event.preventDefault();
    });
    addEventListener("beforeunload", (event) => {
      if (!this.decisions.isPersisted && this.decisions.current.size) event.preventDefault();
    });
    this.#refreshControls();
  }

  get #entries() {
    return [...this.browser.panel.querySelectorAll(".entry")];
  }

  #isUndecided(row) {
    return this.decisions.getDecision(row) === UNDECIDED;
  }

  #createDecisionFilter() {
    const control = createElement(
      "select",
      { "aria-label": "Decision" },
      createElement("option", { value: "all" }, "Decided or not"),
      createElement("option", { value: "undecided" }, "Undecided"),
      createElement("option", { value: "decided" }, "Decided"),
    );
    const predicate = (row) => control.value === "all" || (control.value === "undecided") === this.#isUndecided(row);
    return { control, predicate };
  }

  /** A store does not keep the ids of dropped rows, so only an earlier decisions file can supply them. */
  #createMergeButton() {
    const onchange = async () => {
      const [file] = fileInput.files;
      if (!file) return;
      const records = parseDecisionsFile(await file.text());
      fileInput.value = "";
      if (records) this.decisions.mergeRecords(records);
      else openDialog("Not a decisions file", createElement("p", `${file.name} lacks id, label or confirmed.`));
    };
    const fileInput = createElement("input", { type: "file", accept: ".csv", hidden: true, onchange });
    return [createButton("button", "Merge earlier file…", () => fileInput.click()), fileInput];
  }

  #addActions(entry, row) {
    const id = getDecisionId(row);
    const subject = entry.firstChild;
    entry.tabIndex = -1;
    if (!id) {
      subject.append(createElement("p.detail", "This row has no id, so a decision on it cannot be saved."));
      return;
    }
    this.rowByEntry.set(entry, row);
    const createActionButton = (action, label, title) => {
      const onclick = () => this.#runAction(action, entry, { isShortcut: false });
      return createButton("button", label, onclick, { "data-action": action, title });
    };
    const suggestedClass = getSuggestedClass(row);
    const buttons = [
      suggestedClass != null && createActionButton("accept", "Accept", `Label it ${getClassName(suggestedClass)}`),
      rowColumns.label[row] >= 0 && createActionButton("keep", "Keep", "Its label is right"),
      createActionButton("other", "Other…", "Pick another label"),
      createActionButton("drop", "Drop", "Remove the row from the data"),
    ];
    subject.append(createElement("div.actions", buttons, createElement("span.new-label")));
    if (this.repeatedIdCounts.has(id)) {
      const rowCount = formatInteger(this.repeatedIdCounts.get(id));
      subject.append(createElement("p.detail.caution", `${rowCount} rows have this id; a decision applies to all.`));
    }
    this.#refreshEntry(entry);
  }

  #refreshEntry(entry) {
    const row = this.rowByEntry.get(entry);
    if (row == null) return;
    const decision = this.decisions.getDecision(row);
    const action = getDecisionAction(row, decision);
    entry.classList.toggle("decided", action != null);
    for (const button of entry.querySelectorAll("[data-action]")) {
      button.setAttribute("aria-pressed", button.dataset.action === action);
    }
    const newLabel = action === "other" && ["now ", createTag(getClassName(decision) ?? "unlabelled", "right")];
    setChildren(entry.querySelector(".new-label"), newLabel);
  }

  #refreshControls() {
    const { current, earlierCount, steps, isPersisted } = this.decisions;
    for (const entry of this.#entries) this.#refreshEntry(entry);
    setChildren(
      this.progress,
      createElement("b", formatCount(current.size, "decision")),
      earlierCount > 0 && `, and ${formatInteger(earlierCount)} from before`,
      !isPersisted && createElement("span.alert", " This browser cannot store them, so save before you leave."),
    );
    this.undoButton.disabled = !steps.length;
    this.saveButton.disabled = !current.size && !earlierCount;
  }

  /**
   * A shortcut advances the focus to the next row. A click does not, so that the page stays in place under the
   * pointer, and a second click reverts the decision.
   */
  #runAction(action, entry, { isShortcut }) {
    const row = this.rowByEntry.get(entry);
    const recordDecision = (decision) => {
      const isRevert = !isShortcut && action !== "other" && this.decisions.getDecision(row) === decision;
      this.decisions.addStep([[row, isRevert ? UNDECIDED : decision]]);
      if (isShortcut) this.#moveFocus(entry, 1);
    };
    if (action === "other") openLabelDialog(row, recordDecision);
    else recordDecision({ accept: getSuggestedClass(row), keep: rowColumns.label[row], drop: DROPPED }[action]);
  }

  #acceptPage() {
    const canAccept = (row) => getDecisionId(row) && this.#isUndecided(row) && getSuggestedClass(row) != null;
    this.decisions.addStep(this.browser.visibleRows.filter(canAccept).map((row) => [row, getSuggestedClass(row)]));
  }

  /** Also focuses the first affected row, if it passes the filters. */
  #undoStep() {
    const [id] = this.decisions.undoStep();
    const matchIndex = this.browser.matchingRows.findIndex((row) => getDecisionId(row) === id);
    if (matchIndex < 0) return;
    const pageIndex = Math.floor(matchIndex / ROWS_PER_PAGE);
    if (pageIndex !== this.browser.pageIndex) this.browser.showPage(pageIndex);
    focusEntry(this.#entries[matchIndex % ROWS_PER_PAGE]);
  }

  /** `direction` is 1 or -1. At either end of a page, the focus continues on the adjacent page. */
  #moveFocus(entry, direction) {
    const adjacentEntry = this.#entries[this.#entries.indexOf(entry) + direction];
    const adjacentPageIndex = this.browser.pageIndex + direction;
    const hasAdjacentPage = this.browser.matchingPositions[adjacentPageIndex * ROWS_PER_PAGE] != null;
    if (adjacentEntry || !hasAdjacentPage) {
      focusEntry(adjacentEntry ?? entry);
      return;
    }
    this.browser.showPage(adjacentPageIndex);
    focusEntry(this.#entries.at(direction > 0 ? 0 : -1));
  }

  #focusFirstVisibleEntry() {
    const toolbarBottom = this.browser.toolbar.getBoundingClientRect().bottom;
    focusEntry(this.#entries.find((entry) => entry.getBoundingClientRect().top >= toolbarBottom) ?? this.#entries[0]);
  }

  /** Returns whether the event was a shortcut. */
  #handleKey(event) {
    const key = event.key.toLowerCase();
    if (event.target.closest("dialog") || event.altKey) return false;
    if (event.target.matches("input, select")) {
      const isSearchSubmit = key === "enter" && event.target === this.browser.searchInput;
      if (isSearchSubmit) focusEntry(this.#entries[0]);
      return isSearchSubmit;
    }
    if (event.ctrlKey || event.metaKey) {
      const isUndo = key === "z" && !event.shiftKey;
      if (isUndo) this.#undoStep();
      return isUndo;
    }

    const entry = event.target.closest(".entry");
    const row = this.rowByEntry.get(entry);
    const action = ACTION_BY_KEY[key];
    // Auto-repeat is ignored for actions, since a held key would decide on rows that nobody has seen.
    const canRunAction = action && !event.repeat && entry?.querySelector(`[data-action=${action}]`);
    const direction = { j: 1, k: -1 }[key];
    if (canRunAction) this.#runAction(action, entry, { isShortcut: true });
    else if (direction && entry) this.#moveFocus(entry, direction);
    else if (direction) this.#focusFirstVisibleEntry();
    else if (key === "u") this.#undoStep();
    else if (key === "/") this.browser.searchInput.focus();
    else if (key === "e" && rowColumns.preview[row]) openPreviewDialog(row);
    else return false;
    return true;
  }
}
