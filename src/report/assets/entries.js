// The entries, and the subsets and columns that tables of them offer.

const entries = toRows(data.entries);
for (const entry of entries)
  Object.assign(entry, { detections: [], nearMisses: [], misses: [], unmatchedVerdicts: [] });
for (const candidate of toRows(data.candidates)) {
  entries[candidate.entry]?.[candidate.isAccepted ? "detections" : "nearMisses"].push(candidate);
}
for (const miss of toRows(data.misses)) entries[miss.entry]?.misses.push(miss);
for (const row of toRows(data.curation)) {
  const detection = entries[row.entry]?.detections.find(({ rank }) => rank === row.rank);
  if (detection) Object.assign(detection, { verdict: row.verdict, note: row.note });
  else entries[row.entry]?.unmatchedVerdicts.push(row);
}

/** A forced detection is accepted only because a count was requested, so it does not count as found. */
const countForced = (entry) => sumBy(entry.detections, (detection) => detection.isForced === true);
const countFound = (entry) => entry.detections.length - countForced(entry);
const isSurplus = (detection) => !detection.isForced && detection.outcome != null && detection.outcome !== "hit";
const countSurplus = (entry) => (entry.modelled == null ? null : sumBy(entry.detections, isSurplus));
const hasOutcome = (entry, outcome) => entry.detections.some((detection) => detection.outcome === outcome);
const hasVerdict = (entry, verdict) => entry.detections.some((detection) => detection.verdict === verdict);
const getCause = (entry) => entry.cause ?? "other";
const hasWarning = (entry) => Boolean(entry.warning || entry.retryError || entry.structureStatus || entry.wrongHand);
const isUncertain = (entry) => entry.status === "ok" && entry.verdict === "uncertain";

const SUBSETS = {
  all: ["All entries", () => true],
  found: ["With antibodies", (entry) => entry.status === "ok" && countFound(entry) > 0],
  fv: ["With an Fv (Fab)", (entry) => entry.status === "ok" && entry.fv > 0],
  vhh: ["With a VHH (nanobody)", (entry) => entry.status === "ok" && entry.vhh > 0],
  ...(CUSTOM_KINDS.length > 0 && {
    custom: [`With ${CUSTOM_KINDS[0]}`, (entry) => entry.status === "ok" && entry.custom > 0],
  }),
  none: ["With no antibody", (entry) => entry.status === "ok" && countFound(entry) === 0 && !isUncertain(entry)],
  uncertain: ["Uncertain", isUncertain],
  nearMiss: ["With a near miss", (entry) => entry.nearMisses.length > 0],
  surplus: ["With a detection that the structure lacks", (entry) => countSurplus(entry) > 0],
  hit: ["With a hit", (entry) => hasOutcome(entry, "hit")],
  missed: ["With a missed antibody", (entry) => entry.misses.length > 0],
  false: ["With a false detection", (entry) => hasOutcome(entry, "false")],
  unmodelled: ["With an unmodelled detection", (entry) => hasOutcome(entry, "unmodelled")],
  confirmed: ["With a confirmed detection", (entry) => hasVerdict(entry, "confirmed")],
  rejected: ["With a rejected detection", (entry) => hasVerdict(entry, "rejected")],
  unreviewed: ["With a detection to review", (entry) => entry.detections.some((detection) => !detection.verdict)],
  forced: ["With a forced detection", (entry) => countForced(entry) > 0],
  warning: ["With a warning", hasWarning],
  skipped: ["Skipped", (entry) => entry.status === "skipped"],
  failed: ["Failed", (entry) => entry.status === "failed"],
  obsolete: ["Obsolete", (entry) => entry.status === "obsolete"],
};
const selectSubset = (name) => entries.filter(SUBSETS[name][1]);

/** Returns the tags of the status column, as pairs of a color and a text. */
const listStatusTags = (entry) =>
  [
    [entry.status, entry.status],
    isUncertain(entry) && ["uncertain", "uncertain"],
    entry.misses.length > 0 && ["missed", "missed"],
    countForced(entry) > 0 && ["warn", "forced"],
    hasWarning(entry) && ["warn", entry.wrongHand ? "wrong hand" : "warning"],
    ...["confirmed", "rejected"].map((verdict) => hasVerdict(entry, verdict) && [verdict, verdict]),
  ].filter(Boolean);
/** Returns the reason without a leading path or URL, which would hide it in a truncated cell. */
const getReason = (entry) =>
  entry.error?.replace(`${entry.map ?? entry.id}: `, "").replace(/^\S*\/\S*: /, "") ?? entry.verdictReason;
/** The title and the reason are truncated separately, so that a long title cannot hide the reason. */
const renderTitleCell = (entry) => [
  entry.title && createElement("div", { class: "clamped" }, entry.title),
  getReason(entry) && createElement("div", { class: "clamped muted" }, getReason(entry)),
];
const getThumbnailCandidate = (entry) =>
  [...entry.detections, ...entry.nearMisses].find(({ isThumbnail }) => isThumbnail);
const createNumericColumn = (name, value, digits = 0) => ({
  name,
  value,
  style: "number",
  render: (entry) => formatFixed(value(entry), digits),
});

/** The columns that count the detections of the model's classes. */
const COUNT_COLUMNS = CUSTOM_KINDS.length > 0 ? ["custom"] : ["fv", "vhh"];

/** A column is sorted by `value`, and shown by `render`. */
const COLUMNS = {
  picture: { name: "", render: (entry) => renderPicture(getThumbnailCandidate(entry)) },
  id: { name: "Entry", style: "id", value: (entry) => entry.id },
  title: {
    name: "Title or reason",
    style: "title",
    value: (entry) => entry.title ?? getReason(entry),
    render: renderTitleCell,
  },
  status: {
    name: "Status",
    value: (entry) => entry.status,
    render: (entry) => listStatusTags(entry).map((tag) => [renderTag(...tag), " "]),
  },
  resolution: { ...createNumericColumn("Resolution, Å", (entry) => entry.resolution, 2), initialDirection: 1 },
  fv: createNumericColumn("Fv", (entry) => entry.fv),
  vhh: createNumericColumn("VHH", (entry) => entry.vhh),
  custom: createNumericColumn(CUSTOM_KINDS[0] ?? "Custom", (entry) => entry.custom),
  modelled: createNumericColumn("In structure", (entry) => entry.modelled),
  surplus: createNumericColumn("Extra", countSurplus),
  score: createNumericColumn("Best score", (entry) => entry.detections[0]?.score, 3),
  released: { name: "Released", style: "number", value: (entry) => entry.released },
};

const CSV_COLUMNS = {
  id: (entry) => entry.id,
  status: (entry) => entry.status,
  verdict: (entry) => entry.verdict,
  title: (entry) => entry.title,
  resolution: (entry) => entry.resolution,
  n_fv: (entry) => entry.fv,
  n_vhh: (entry) => entry.vhh,
  ...(CUSTOM_KINDS.length > 0 && { n_custom: (entry) => entry.custom }),
  n_in_structure: (entry) => entry.modelled,
  n_missed: (entry) => (entry.modelled == null ? null : entry.misses.length),
  n_extra: countSurplus,
  best_score: (entry) => entry.detections[0]?.score,
  released: (entry) => entry.released,
  map: (entry) => entry.map ?? entry.id,
  pdb_id: (entry) => entry.pdb,
  cause: (entry) => entry.cause,
  reason: getReason,
  warning: (entry) => entry.warning,
};

/** Returns a key by which numbers within `text` sort by value, so that EMD-9999 precedes EMD-10000. */
const getNaturalSortKey = (text) => text.toLowerCase().replace(/\d+/g, (digits) => digits.padStart(12, "0"));

/** Returns `rows` sorted by `column`, with empty cells last in either `direction`. */
function sortRows(rows, column, direction) {
  const keyed = rows.map((row) => {
    const value = column.value(row);
    return { row, key: typeof value === "string" ? getNaturalSortKey(value) : value };
  });
  const filled = keyed.filter(({ key }) => key != null);
  filled.sort((a, b) => (a.key < b.key ? -direction : a.key > b.key ? direction : 0));
  return filled.concat(keyed.filter(({ key }) => key == null)).map(({ row }) => row);
}
