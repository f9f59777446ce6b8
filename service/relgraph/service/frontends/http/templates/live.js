// The live page. It is read-only, and polls the same routes as any other HTTP client.

const MIN_POLL_INTERVAL_MILLISECONDS = 2000;
const MAX_POLL_INTERVAL_MILLISECONDS = 15_000;
// The interval is this multiple of the last poll's duration, which bounds the load that a page puts on the server.
const POLL_BACKOFF_FACTOR = 10;
const REQUEST_TIMEOUT_MILLISECONDS = 15_000;
const SOURCES_PER_PAGE = 6;
const TABLE_ROWS_PER_PAGE = 10;
const MAX_HISTORY_ALERTS = 500;
const MIN_TIME_RANGE_SECONDS = 60;
// Sources are sorted by accuracy in steps of this size, so that similar ones do not swap positions at every poll.
const ACCURACY_SORT_STEP = 0.05;
const TOKEN_STORAGE_KEY = "relgraph token";
const RATE_NAMES = ["estimated_accuracy", "measured_accuracy", "outlier_rate", "wrong_label_rate"];
// In order of decreasing severity.
const STATE_BADGES = {
  degraded: { text: "Degraded", tone: "alert" },
  drifting: { text: "Drifting", tone: "caution" },
  stale: { text: "Stale", tone: "muted" },
  ok: { text: "OK", tone: "good" },
  warming_up: { text: "Warming up", tone: "muted" },
};

class UnauthorizedError extends Error {}

const pageState = {
  report: null,
  alerts: [],
  timelines: new Map(),
  visibleSourceNames: [],
  serverTime: 0,
  pollTimer: null,
  // Identifies the latest poll, so that the results of an older one can be discarded.
  pollId: 0,
};

async function fetchJson(path) {
  const token = sessionStorage.getItem(TOKEN_STORAGE_KEY);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MILLISECONDS) });
  const body = await response.json();
  if (response.status === 401) throw new UnauthorizedError(body.error);
  if (!response.ok) throw new Error(body.error);
  // The charts use the server's clock, because the browser's may differ.
  pageState.serverTime = Date.parse(response.headers.get("Date")) / 1000;
  return body;
}

const getDegradations = (status) => status.alerts.filter((alert) => alert.sustained).map((alert) => alert.kind);

function getDisplayState(status) {
  return status.state === "drifting" && getDegradations(status).length > 0 ? "degraded" : status.state;
}

function compareBySeverity(first, second) {
  const getStateRank = (status) => Object.keys(STATE_BADGES).indexOf(getDisplayState(status));
  const getAccuracyRank = (status) =>
    Math.round((status.measured_accuracy ?? status.estimated_accuracy ?? 1) / ACCURACY_SORT_STEP);
  return getStateRank(first) - getStateRank(second) || getAccuracyRank(first) - getAccuracyRank(second);
}

function createSourceCharts(status) {
  const timeline = pageState.timelines.get(status.source) ?? { time: [] };
  // The Date header is truncated to whole seconds.
  const endTime = pageState.serverTime + 1;
  const firstTime = Math.min(timeline.time[0] ?? endTime, endTime - MIN_TIME_RANGE_SECONDS);
  const startTime = Math.max(endTime - Number(getById("time-range").value), firstTime);
  const selectVisible = (values = []) => values.filter((_, index) => timeline.time[index] >= startTime);

  const times = selectVisible(timeline.time);
  if (times.length === 0) {
    const accuracy = formatPercent(status.estimated_accuracy);
    return createElement("p", `Estimated accuracy: ${accuracy}. There are no samples in this time range.`);
  }
  const xAxis = { xValues: times, xRange: [startTime, endTime], formatX: formatTimestamp };
  const series = Object.fromEntries(RATE_NAMES.map((name) => [name, selectVisible(timeline[name])]));
  const currentRates = { ...status, outlier_rate: series.outlier_rate.at(-1) };
  return createElement("div.charts", createRateCharts(xAxis, series, currentRates, { labelLineName: "estimated" }));
}

function createSourceCard(status) {
  const badge = STATE_BADGES[getDisplayState(status)];
  const details = [
    formatCount(status.rows_seen, "row"),
    status.invalid_rows && `${formatInteger(status.invalid_rows)} invalid`,
    status.own_baseline && "own baseline",
    `last seen ${formatTimestamp(status.last_seen)}`,
  ];
  const header = createElement(
    "header",
    createElement("h3", createElement("bdi", status.source)),
    createElement(`span.badge.${badge.tone}`, badge.text),
    createElement("span.detail", details.filter(Boolean).join(" · ")),
  );
  const alertItems = status.alerts
    .toSorted((first, second) => second.sustained - first.sustained)
    .map((alert) => createElement("li", renderAlert(alert)));
  return createElement(
    `article.card.source.${badge.tone}`,
    header,
    createSourceCharts(status),
    alertItems.length > 0 && createElement("ul.alerts", alertItems),
  );
}

const showSources = createPagedView(getById("sources"), SOURCES_PER_PAGE, (statuses) => {
  pageState.visibleSourceNames = statuses.map((status) => status.source);
  if (statuses.length === 0) return createElement("p.card.muted", "There are no sources to show.");
  return statuses.map(createSourceCard);
});

const showComparison = createPagedView(getById("comparison"), TABLE_ROWS_PER_PAGE, (statuses) => {
  if (statuses.length === 0) return createElement("p.card.muted", "A source is compared once it has warmed up.");
  const divergences = pageState.report.sources.flatMap((status) => [status.divergence, status.divergence_from_others]);
  const maxDivergence = Math.max(1, ...divergences);
  const createCell = (divergence) => createBar(divergence?.toFixed(2) ?? MISSING_VALUE_TEXT, divergence / maxDivergence);
  const rows = statuses.map((status) => [
    createElement("bdi", status.source),
    createCell(status.divergence),
    createCell(status.divergence_from_others),
  ]);
  return createTable(["Source", "From calibration", "From other sources"], rows, { firstNumericColumn: 1 });
});

const showHistory = createPagedView(getById("history"), TABLE_ROWS_PER_PAGE, (alerts) => {
  if (alerts.length === 0) return createElement("p.card.muted", "There have been no alerts.");
  const rows = alerts.map((alert) => [
    createElement("bdi", alert.source),
    createElement("time", formatTimestamp(alert.time)),
    renderAlert(alert),
  ]);
  return createTable(["Source", "Time", "Alert"], rows, { isStacked: true });
});

function showSummary({ sources: statuses, global_divergence: globalDivergence }) {
  const { degraded = [], drifting = [], stale = [] } = Object.groupBy(statuses, getDisplayState);
  const banner = getById("summary");
  if (degraded.length > 0) {
    const degradations = degraded.map((status) => [status.source, getDegradations(status)]);
    setChildren(banner, createDegradationSummary(degradations, statuses.length));
    banner.dataset.tone = "alert";
  } else if (statuses.length > 0) {
    setChildren(banner, createElement("b", "No source is degraded."));
    banner.dataset.tone = drifting.length + stale.length > 0 ? "caution" : "good";
  } else {
    setChildren(banner, createElement("b", "No rows have been received yet."));
    banner.dataset.tone = "";
  }

  const titlePrefix = degraded.length > 0 ? `(${degraded.length}) ` : "";
  document.title = `${titlePrefix}Live traffic · relgraph serve`;
  const rowCount = statuses.reduce((sum, status) => sum + status.rows_seen, 0);
  setChildren(
    getById("tiles"),
    createTile("Sources", formatInteger(statuses.length), `${formatInteger(stale.length)} stale`),
    createTile("Degraded", formatInteger(degraded.length), `${formatInteger(drifting.length)} more drifting`),
    createTile("Rows", formatInteger(rowCount), "observed by this replica"),
    createTile("Global divergence", globalDivergence.toFixed(2), "over all pairs of sources"),
  );
}

function showStoreInfo(store) {
  const details = [
    `Replica ${store.replica}`,
    `store ${store.store_id}`,
    store.model_id && `model ${store.model_id}`,
    `updated ${formatTime(pageState.serverTime)}`,
  ];
  setChildren(getById("store"), details.filter(Boolean).join(" · "));
}

/** Pass null to clear the error. */
function showError(error) {
  const needsToken = error instanceof UnauthorizedError;
  let message = "";
  if (needsToken) {
    if (sessionStorage.getItem(TOKEN_STORAGE_KEY)) message = "The token was rejected.";
  } else if (error) {
    message = `The server does not respond (${error.message}).`;
    if (pageState.report) message += " The data below is out of date.";
  }
  setChildren(getById("error"), message);
  getById("error").hidden = !message;
  getById("login").hidden = !needsToken;
  getById("traffic").hidden = needsToken || !pageState.report;
  getById("traffic").classList.toggle("stale", Boolean(error));
  if (needsToken) getById("token").focus();
}

/** Without `pageIndex`, each list stays on its current page. */
function renderTraffic(pageIndex) {
  const searchText = getById("search").value.trim().toLowerCase();
  const isMatch = ({ source }) => source.toLowerCase().includes(searchText);
  const statuses = pageState.report.sources.filter(isMatch);
  const comparedStatuses = statuses
    .filter((status) => status.divergence != null)
    .sort((first, second) => second.divergence - first.divergence);
  showSummary(pageState.report);
  showSources(statuses, pageIndex);
  showComparison(comparedStatuses, pageIndex);
  showHistory(pageState.alerts.filter(isMatch), pageIndex);
}

/** Rendering would discard a text selection, or a page number that is being typed. */
const isUserInteracting = () => !getSelection().isCollapsed || document.activeElement.matches(".pager input");

async function fetchVisibleTimelines() {
  const names = pageState.visibleSourceNames;
  const query = new URLSearchParams(names.map((name) => ["source", name]));
  const { timelines } = names.length > 0 ? await fetchJson(`v1/timeline?${query}`) : { timelines: [] };
  pageState.timelines = new Map(timelines.map((timeline) => [timeline.source, timeline]));
}

/** Rendering determines which sources are visible, so it is repeated if that needs other timelines. */
async function renderWithTimelines() {
  const previousNames = JSON.stringify(pageState.visibleSourceNames);
  renderTraffic();
  if (JSON.stringify(pageState.visibleSourceNames) !== previousNames) {
    await fetchVisibleTimelines();
    renderTraffic();
  }
}

async function pollServer() {
  clearTimeout(pageState.pollTimer);
  pageState.pollId += 1;
  const { pollId } = pageState;
  const isSuperseded = () => pollId !== pageState.pollId;
  const startTime = performance.now();
  try {
    const paths = ["v1/store", "v1/drift", `v1/history?limit=${MAX_HISTORY_ALERTS}`];
    const [store, report, history] = await Promise.all(paths.map(fetchJson));
    await fetchVisibleTimelines();
    if (isSuperseded()) return;
    report.sources.sort(compareBySeverity);
    pageState.report = report;
    pageState.alerts = history.alerts.toReversed();
    if (!isUserInteracting()) {
      await renderWithTimelines();
      showStoreInfo(store);
    }
    showError(null);
  } catch (error) {
    if (isSuperseded()) return;
    showError(error);
    if (error instanceof UnauthorizedError) return;
  }
  const backoff = POLL_BACKOFF_FACTOR * (performance.now() - startTime);
  const interval = Math.min(MAX_POLL_INTERVAL_MILLISECONDS, Math.max(MIN_POLL_INTERVAL_MILLISECONDS, backoff));
  if (!isSuperseded()) pageState.pollTimer = setTimeout(pollServer, interval);
}

getById("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const tokenInput = getById("token");
  // Tokens are printable ASCII, and fetch would throw for a header with other characters.
  const token = tokenInput.value.trim().replace(/[^ -~]/g, "?");
  sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
  tokenInput.value = "";
  pollServer();
});
getById("search").addEventListener("input", () => renderTraffic(0));
getById("time-range").addEventListener("input", () => renderTraffic());
// These two events make other sources visible, so their timelines are fetched immediately.
getById("search").addEventListener("change", pollServer);
getById("sources").addEventListener("click", (event) => {
  if (event.target.closest(".pager button")) pollServer();
});
pollServer();
