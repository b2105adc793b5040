// The table of changes, which the results page and the comparison page share.

/** The color of each type of change, in the order in which they are listed. */
const CHANGE_COLORS = {
  "antibody lost": "failed",
  "antibody gained": "ok",
  "antibody moved": "warn",
  obsolete: "neutral",
  "model revised": "neutral",
  "status changed": "neutral",
};
const CHANGE_LABELS = { "model revised": "structure revised" };
const TRIGGER_LABELS = { "first result": "first result", map: "new map", setup: "new detector or settings" };

/** Returns counts and a table of `changes`, which grows on request. `renderId` renders an entry's id. */
function renderChangeTable(changes, renderId) {
  if (changes.length === 0) return null;
  const groups = Object.keys(CHANGE_COLORS).map((type) => [type, changes.filter(({ change }) => change === type)]);
  const rows = groups.flatMap(([, group]) => group);
  const renderType = (type, prefix = "") => renderTag(CHANGE_COLORS[type], prefix + (CHANGE_LABELS[type] ?? type));
  const renderRow = ({ id, change, trigger, kind, before, after }) =>
    createElement(
      "tr",
      {},
      [
        renderId(id),
        [renderType(change), KINDS[kind], trigger && `${kind ? ", " : ""}${TRIGGER_LABELS[trigger]}`],
        before,
        after,
      ].map((cell) => createElement("td", {}, cell)),
    );
  const body = createElement("tbody", {});
  function appendRows(count) {
    body.append(...rows.slice(body.children.length, body.children.length + count).map(renderRow));
    moreButton.hidden = body.children.length === rows.length;
  }
  const moreButton = createElement("button", { onclick: () => appendRows(200) }, "Show more");
  const columns = {
    id: (row) => row.id,
    change: (row) => row.change,
    kind: (row) => row.kind,
    before: (row) => row.before,
    after: (row) => row.after,
  };
  appendRows(10);
  return [
    createElement(
      "p",
      {},
      groups.map(([type, group]) => group.length > 0 && renderType(type, `${formatCount(group.length)} × `)),
    ),
    createElement(
      "table",
      {},
      createElement(
        "thead",
        {},
        createElement(
          "tr",
          {},
          ["Entry", "Change", "Before", "After"].map((name) => createElement("th", {}, name)),
        ),
      ),
      body,
    ),
    createElement(
      "div",
      { class: "controls" },
      moreButton,
      createElement("button", { onclick: () => downloadCsv("changes.csv", columns, rows) }, "Export changes"),
    ),
  ];
}
