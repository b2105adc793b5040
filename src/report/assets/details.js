// The content of an opened row.

const formatCentre = (centre) => `${centre.map((x) => formatFixed(x, 1)).join(", ")} Å`;

function listFacts(entry) {
  const renderLink = (root, id) => [
    createElement("a", { href: root + encodeURIComponent(id), target: "_blank" }, id),
    " ",
  ];
  // Rows from format 1 have only some of their warnings in `warning`.
  const structureProblem = entry.structureError ?? (entry.structureStatus && "It does not overlay the map.");
  return [
    ["Title", entry.title],
    ["Verdict", [entry.verdict, entry.verdictReason].filter(Boolean).join(": ")],
    ["Reason", entry.error && `${getCause(entry)}: ${entry.error}`],
    ["Warning", entry.warning],
    ["Hand", !entry.warning && entry.wrongHand && "The mirrored map has an antibody that this one does not."],
    ["Latest attempt", entry.retryError && `${entry.retryError} (the earlier result is shown)`],
    ["Structure", !entry.warning && structureProblem],
    ["Map", entry.map],
    ["ChimeraX script", entry.script && `structures/${entry.script}`],
    ["EMDB", entry.emdb && renderLink("https://www.ebi.ac.uk/emdb/", entry.emdb)],
    ["PDB", entry.pdb?.split(",").map((id) => renderLink("https://www.rcsb.org/structure/", id))],
    ["Method", entry.method],
    ["Box", entry.box && `${entry.box.join(" × ")} voxels of ${entry.voxel} Å`],
    ["Estimated resolution", entry.estimatedResolution && `${formatFixed(entry.estimatedResolution, 1)} Å`],
    ["Finished", `${formatTime(entry.finished)}, in ${formatDuration(sumBy(entry.seconds, Number))}`],
    ...entry.extra,
    ["Link", renderEntryLink(entry.id)],
  ].filter(([, value]) => value);
}

function renderCandidate(candidate) {
  const { rank, kind, score, centre, outcome, isAccepted, isForced, rejection } = candidate;
  return createElement(
    "figure",
    {},
    renderPicture(candidate),
    createElement(
      "figcaption",
      {},
      `${rank}. `,
      renderTag(kind, KINDS[kind]),
      isForced && renderTag("warn", "forced"),
      !isAccepted && renderTag("uncertain", "near miss"),
      outcome && renderTag(outcome, outcome),
      ` score ${formatFixed(score, 3)}`,
      createElement(
        "div",
        { class: "muted" },
        `at ${formatCentre(centre)}`,
        !isAccepted && rejection && `; not accepted: ${rejection}`,
      ),
    ),
    isAccepted && renderCurationControls(candidate),
  );
}

const renderMiss = ({ kind, structure, chains, centre, nearest }) =>
  createElement(
    "p",
    { class: "miss" },
    renderTag("missed", "missed"),
    ` ${KINDS[kind]} in ${chains.length === 1 ? "chain" : "chains"} ${chains.join(" and ")} of ${structure}, at ${formatCentre(centre)}. `,
    nearest == null
      ? "The map has no candidate."
      : [
          `Nearest candidate: ${KINDS[nearest.kind]}, ${formatFixed(nearest.distance, 1)} Å away, score ${formatFixed(nearest.score, 3)}`,
          nearest.rejection && ` (${nearest.rejection})`,
          ".",
        ],
  );

const renderUnmatchedVerdict = ({ kind, centre, verdict, note }) =>
  createElement(
    "p",
    { class: "miss" },
    renderTag(verdict ?? "neutral", verdict ?? "note"),
    ` The curated ${KINDS[kind]} at ${formatCentre(centre)} is no longer detected. `,
    note,
  );

const renderDetails = (entry) => [
  createElement(
    "dl",
    {},
    listFacts(entry).map(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]),
  ),
  entry.misses.map(renderMiss),
  entry.unmatchedVerdicts.map(renderUnmatchedVerdict),
  createElement("div", { class: "gallery" }, [...entry.detections, ...entry.nearMisses].map(renderCandidate)),
  entry.detections.map(renderEpitope),
];
