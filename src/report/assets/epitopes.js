// Epitopes along the sequences of their antigens.

const SEQUENCE_BLOCK_LENGTH = 10;
/** The number of residues around a marked one that are shown. */
const SEQUENCE_CONTEXT_LENGTH = 10;

for (const epitope of data.epitopes.antibodies) {
  const detection = entries[epitope.entry]?.detections.find(({ rank }) => rank === epitope.rank);
  if (detection) detection.epitope = epitope;
}

/** Returns the author's number of each residue of `sequence` as text, which is empty where there is none. */
function listResidueNumbers(sequence) {
  const discontinuities = new Map(sequence.numbering);
  let number = null;
  return (sequence.numbers ??= Array.from(sequence.letters, (_, index) => {
    number = discontinuities.has(index) ? discontinuities.get(index) : number == null ? null : number + 1;
    return number == null ? "" : `${number}${sequence.codes?.[index].trim() ?? ""}`;
  }));
}

/** Returns the residues of `sequence` at `indices` as text, such as "K417 Y453". */
const formatResidues = (sequence, indices) =>
  indices.map((index) => sequence.letters[index] + (listResidueNumbers(sequence)[index] || "?")).join(" ");

/** Returns all of `sequence` as a track, and its letters around `marks`, which maps residue indices to colour classes. */
function renderSequence(sequence, marks) {
  const { letters } = sequence;
  const numbers = listResidueNumbers(sequence);
  const isShown = (start) =>
    [...marks.keys()].some(
      (index) =>
        index >= start - SEQUENCE_CONTEXT_LENGTH && index < start + SEQUENCE_BLOCK_LENGTH + SEQUENCE_CONTEXT_LENGTH,
    );
  const renderLetter = (index) =>
    marks.has(index)
      ? createElement("mark", { class: marks.get(index), title: formatResidues(sequence, [index]) }, letters[index])
      : letters[index];
  // A block also ends at a break in the numbering, so that its label holds for all of its residues.
  const [breaks, blocks] = [new Map(sequence.numbering), []];
  for (let index = 0; index < letters.length; index++) {
    if (index === 0 || breaks.has(index) || blocks.at(-1).length === SEQUENCE_BLOCK_LENGTH) blocks.push([]);
    blocks.at(-1).push(index);
  }
  const renderBlock = (indices, position) =>
    isShown(indices[0])
      ? createElement("span", { "data-number": numbers[indices[0]] }, indices.map(renderLetter))
      : (position === 0 || isShown(blocks[position - 1][0])) && createElement("span", { class: "gap" }, "…");
  const renderTick = ([index, colorClass]) =>
    createSvgElement("rect", { class: `mark ${colorClass}`, x: index, width: 1, height: 1 });
  return [
    createSvgElement(
      "svg",
      {
        class: "track",
        viewBox: `0 0 ${letters.length} 1`,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": `Positions among ${letters.length} residues`,
      },
      [...marks].map(renderTick),
    ),
    createElement(
      "div",
      { class: "track-ends muted" },
      [numbers.find(Boolean), numbers.findLast(Boolean)].map((number) => createElement("span", {}, number)),
    ),
    createElement("div", { class: "sequence" }, blocks.map(renderBlock)),
  ];
}

/** Returns the epitope of `detection` along each chain that it touches, in that chain's own numbering. */
function renderEpitope({ rank, kind, epitope, binning }) {
  if (epitope == null) return null;
  const renderChain = ({ chain, copy, sequence: sequenceIndex, residues }) => {
    const sequence = data.epitopes.sequences[sequenceIndex];
    const name = `Chain ${chain}${copy == null ? "" : `, copy ${copy}`}`;
    return [
      createElement(
        "p",
        {},
        createElement(
          "span",
          { class: "muted" },
          `${name}, ${residues.length} of ${sequence.letters.length} residues: `,
        ),
        formatResidues(sequence, residues),
      ),
      renderSequence(sequence, new Map(residues.map((index) => [index, kind]))),
    ];
  };
  return createElement(
    "div",
    { class: "epitope" },
    createElement(
      "h3",
      {},
      `Epitope of detection ${rank}`,
      binning && [" · ", renderViewLink({ section: "competition", ...binning }, `bin ${binning.bin}`)],
    ),
    epitope.chains.map(renderChain),
    epitope.otherContacts.length > 0 && renderNote(`Other contacts: ${epitope.otherContacts.join(", ")}`),
  );
}
