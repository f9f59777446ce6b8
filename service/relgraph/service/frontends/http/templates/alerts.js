// Rendering of drift alerts and their attribution. Times are Unix timestamps in seconds.

const ALERT_DESCRIPTIONS = {
  foreign: "More rows are out of distribution",
  features: "The feature distribution has shifted",
  class_mix: "The class distribution has shifted",
  labels: "More labels conflict with the training set",
  accuracy: "Accuracy has dropped",
  invalid: "Many rows are invalid",
  unknown_labels: "Many labels are not classes of the model",
  repeats: "One sample is sent again and again",
};

const formatTime = (seconds) => new Date(1000 * seconds).toLocaleTimeString([], { hourCycle: "h23" });
const formatDate = (seconds) => new Date(1000 * seconds).toLocaleDateString([], { month: "short", day: "numeric" });

/** The date is omitted for today. */
function formatTimestamp(seconds) {
  const isToday = formatDate(seconds) === formatDate(Date.now() / 1000);
  return isToday ? formatTime(seconds) : `${formatDate(seconds)}, ${formatTime(seconds)}`;
}

/** Only "recovery" means that the traffic is back at its baseline. Other reasons are shown under their API name. */
function createAlertBadge({ sustained, firing, ended_by: resolutionReason }) {
  if (firing && sustained) return createElement("span.badge.alert", "degradation");
  if (firing) return createElement("span.badge.caution", "drift");
  if (resolutionReason === "recovery") return createElement("span.badge.good", "recovered");
  return createElement("span.badge.muted", `ended: ${resolutionReason.replaceAll("_", " ")}`);
}

function createAttribution(alert) {
  const createTagList = (title, values) => values.length > 0 && createElement("span", `${title} `, createTags(values));
  const onset = `Since ${formatTimestamp(alert.onset_time)}, row ${formatInteger(alert.onset_row)}`;
  const statistic = `Divergence ${formatSignificant(alert.divergence)}, threshold ${formatSignificant(alert.threshold)}`;
  return createElement(
    "div.attribution",
    createElement("span", onset),
    alert.threshold > 0 && createElement("span", statistic),
    createTagList("Columns", alert.columns),
    createTagList("Classes", alert.classes),
    createTagList("Rows", alert.ids),
  );
}

function renderAlert(alert) {
  const description = ALERT_DESCRIPTIONS[alert.kind] ?? alert.kind;
  return [
    createAlertBadge(alert),
    " ",
    createElement(alert.firing ? "span" : "span.muted", description),
    alert.firing && createAttribution(alert),
  ];
}
