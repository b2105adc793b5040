// A curator's verdicts: the controls that edit them, and their export for `crai-batch curate`.

/** The verdicts that were edited in this page, by entry id and rank. They persist in the browser for this one report. */
const editedVerdicts = new Map();
const STORAGE_KEY = `crai-batch ${data.about.directoryName} ${data.about.written}`;
const getVerdictKey = (detection) => `${detection.rank} ${entries[detection.entry].id}`;

/** Calls `access` with the local storage. A browser may deny it to a local file, and the edits then last until a reload. */
function useStorage(access) {
  try {
    access(localStorage);
  } catch (error) {
    console.warn("Verdicts are not saved in this browser", error);
  }
}

useStorage((storage) =>
  JSON.parse(storage.getItem(STORAGE_KEY) ?? "[]").forEach(([key, edit]) => editedVerdicts.set(key, edit)),
);
if (editedVerdicts.size > 0) {
  for (const detection of entries.flatMap((entry) => entry.detections))
    Object.assign(detection, editedVerdicts.get(getVerdictKey(detection)));
}

function exportVerdicts() {
  const columns = {
    id: (detection) => entries[detection.entry].id,
    kind: (detection) => detection.kind,
    x: (detection) => detection.centre[0],
    y: (detection) => detection.centre[1],
    z: (detection) => detection.centre[2],
    verdict: (detection) => detection.verdict,
    note: (detection) => detection.note,
  };
  const detections = entries.flatMap((entry) => entry.detections);
  downloadCsv(
    "verdicts.csv",
    columns,
    detections.filter((detection) => editedVerdicts.has(getVerdictKey(detection))),
  );
}

const exportVerdictsButton = createElement("button", {
  onclick: exportVerdicts,
  title: "Import the file with: crai-batch curate DIR verdicts.csv",
});

function updateExportButton() {
  exportVerdictsButton.hidden = editedVerdicts.size === 0;
  exportVerdictsButton.textContent = `Export ${formatQuantity(editedVerdicts.size, "verdict")}`;
}
updateExportButton();

function renderCurationControls(detection) {
  function saveEdit() {
    const edit = { verdict: select.value || null, note: input.value || null };
    editedVerdicts.set(getVerdictKey(Object.assign(detection, edit)), edit);
    useStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify([...editedVerdicts])));
    updateExportButton();
  }
  const select = renderSelect(
    "Your verdict",
    [
      ["", "No verdict"],
      ["confirmed", "Confirmed"],
      ["rejected", "Rejected"],
    ],
    saveEdit,
  );
  const input = createElement("input", {
    type: "text",
    placeholder: "Note",
    "aria-label": "Note",
    value: detection.note,
    oninput: saveEdit,
  });
  select.value = detection.verdict ?? "";
  return createElement("div", { class: "controls" }, select, input);
}
