// Descriptions of degradations, for the report on a scored file and for the live page.

// The keys are the API's: the values of `SourceSummary.harms` and the kinds of sustained alerts.
const DEGRADATION_DESCRIPTIONS = {
  foreign: "out-of-distribution rows",
  features: "a broken column",
  labels: "wrong labels",
  accuracy: "reduced accuracy",
  invalid: "invalid rows",
  unknown_labels: "unknown labels",
  repeats: "repeated rows",
  training_copies: "mostly training rows",
};
const MAX_SUMMARY_SOURCE_COUNT = 3;

function formatDegradations(kinds) {
  return new Intl.ListFormat("en").format(kinds.map((kind) => DEGRADATION_DESCRIPTIONS[kind] ?? kind));
}

/** The nodes of a summary sentence. `degradedSources` is a list of [source name, kinds], the most severe first. */
function createDegradationSummary(degradedSources, sourceCount) {
  const degradedCount = degradedSources.length;
  const verb = degradedCount === 1 ? "is" : "are";
  const listedSources = degradedSources.slice(0, MAX_SUMMARY_SOURCE_COUNT);
  const omittedCount = degradedCount - listedSources.length;
  return [
    createElement("b", `${formatInteger(degradedCount)} of ${formatCount(sourceCount, "source")} ${verb} degraded:`),
    listedSources.map(([source, kinds], index) => [
      index ? "; " : " ",
      createTag(source),
      ` has ${formatDegradations(kinds)}`,
    ]),
    omittedCount ? `; and ${formatInteger(omittedCount)} more.` : ".",
  ];
}
