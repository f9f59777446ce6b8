// The reviewer's decisions. They persist in local storage, and are saved as the table that `--labels` reads.

// A decision is a class index or one of these, or -1 for a label that an earlier labels table removed.
const DROPPED = -2;
const UNDECIDED = null;

/** Decisions are keyed by id, as in the saved table, so they apply to all rows that share one. */
const getDecisionId = (row) => rowColumns.id[row].trim();

class Decisions {
  /** The undo stack, which is the persisted state. Each step is a list of [id, decision]. */
  steps = [];
  /** By id: the decisions that result from `steps`. */
  current = new Map();
  /** By id: the decisions that the audit was given. */
  earlier = new Map(data.review.earlierDecisions);
  isPersisted = true;
  /** By id: decisions that are only copied to the saved file, such as those on rows that were dropped earlier. */
  #externalRecords = new Map(data.review.externalRecords.map((record) => [record.id, record]));
  #storageKey = `relgraph decisions ${data.review.storageKey}`;

  constructor(onChange) {
    this.onChange = onChange;
    this.#loadSteps();
    addEventListener("storage", (event) => {
      if (event.key !== this.#storageKey) return;
      this.#loadSteps();
      onChange();
    });
  }

  getDecision(row) {
    const id = getDecisionId(row);
    return this.current.get(id) ?? this.earlier.get(id) ?? UNDECIDED;
  }

  /** Records a list of [row, decision] as one undo step. */
  addStep(rowDecisions) {
    if (!rowDecisions.length) return;
    this.steps.push(rowDecisions.map(([row, decision]) => [getDecisionId(row), decision]));
    this.#storeSteps();
  }

  /** Returns the ids whose decisions were reverted. */
  undoStep() {
    const step = this.steps.pop() ?? [];
    this.#storeSteps();
    return step.map(([id]) => id);
  }

  get earlierCount() {
    return this.earlier.size + this.#externalRecords.size;
  }

  /** Adds the records of an earlier decisions file, for the ids on which the audit had no decision. */
  mergeRecords(records) {
    for (const record of records) {
      if (!this.earlier.has(record.id)) this.#externalRecords.set(record.id, record);
    }
    this.onChange();
  }

  downloadFile() {
    const recordById = new Map(this.#externalRecords);
    for (const [id, decision] of [...this.earlier, ...this.current]) {
      recordById.set(id, { id, label: getClassName(decision) ?? "", isDropped: decision === DROPPED });
    }
    downloadDecisionsFile([...recordById.values()]);
  }

  #loadSteps() {
    try {
      this.steps = JSON.parse(localStorage.getItem(this.#storageKey)) ?? [];
    } catch {
      this.steps = [];
      this.isPersisted = false;
    }
    this.#replaySteps();
  }

  #storeSteps() {
    try {
      localStorage.setItem(this.#storageKey, JSON.stringify(this.steps));
      this.isPersisted = true;
    } catch {
      this.isPersisted = false;
    }
    this.#replaySteps();
    this.onChange();
  }

  #replaySteps() {
    this.current = new Map();
    for (const [id, decision] of this.steps.flat()) {
      if (decision === UNDECIDED) this.current.delete(id);
      else this.current.set(id, decision);
    }
  }
}
