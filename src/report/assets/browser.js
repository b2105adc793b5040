// The entry tables. The main table's view is stored in the fragment of the page's URL.

const DEFAULT_VIEW = {
  section: "",
  subset: "all",
  cause: "",
  search: "",
  resolution: "",
  entry: "",
  sort: "score",
  direction: -1,
  page: 0,
  open: [],
  antigen: "",
  bin: "",
};

/** Returns the URL fragment with the members of `view` that differ from the defaults. */
function encodeView(view) {
  const members = Object.entries(view).filter(([name, value]) => value !== DEFAULT_VIEW[name]);
  return `#${new URLSearchParams(members.flatMap(([name, value]) => [value].flat().map((item) => [name, item])))}`;
}

/** Returns the view in a URL `fragment`, with defaults for missing and invalid members. */
function decodeView(fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  const view = Object.fromEntries(
    Object.entries(DEFAULT_VIEW).map(([name, value]) => [name, parameters.get(name) ?? value]),
  );
  return {
    ...view,
    subset: Object.hasOwn(SUBSETS, view.subset) ? view.subset : DEFAULT_VIEW.subset,
    sort: Object.hasOwn(COLUMNS, view.sort) && COLUMNS[view.sort].value ? view.sort : DEFAULT_VIEW.sort,
    direction: view.direction > 0 ? 1 : -1,
    page: Math.max(0, parseInt(view.page) || 0),
    open: view.entry ? [view.entry] : parameters.getAll("open"),
  };
}

const renderViewLink = (view, text) => createElement("a", { href: encodeView(view) }, text);
const renderEntryLink = (id) => renderViewLink({ entry: id }, id);

/**
 * Creates a sortable, paginated table of `rows` with the columns in `names`. `render(view, predicate)` shows the rows
 * that satisfy `predicate`, and `changeView(changes)` is called when the reader sorts, turns a page or opens a row.
 */
function createEntryTable(rows, names, pageSize, changeView) {
  const isUsed = (name) =>
    rows.some((row) => (name === "picture" ? getThumbnailCandidate(row)?.picture : COLUMNS[name].value(row)) != null);
  names = names.filter(isUsed);
  let [view, sortedRows, filteredRows] = [null, rows, []];

  function renderHeading(name) {
    const { style, value, initialDirection = style === "number" ? -1 : 1 } = COLUMNS[name];
    const sortByColumn = () =>
      changeView({ sort: name, direction: name === view.sort ? -view.direction : initialDirection, page: 0 });
    return createElement(
      "th",
      { class: style === "number" && "number" },
      value && createElement("button", { onclick: sortByColumn }, COLUMNS[name].name),
    );
  }
  function renderRow(entry) {
    const isOpen = view.open.includes(entry.id);
    const cells = names
      .map((name) => COLUMNS[name])
      .map(({ style, render, value }) => createElement("td", { class: style }, (render ?? value)(entry)));
    const row = createElement("tr", { class: "entry", tabindex: 0, "aria-expanded": String(isOpen) }, cells);
    function toggleRow() {
      const index = listRowElements().indexOf(row);
      changeView({ open: isOpen ? view.open.filter((id) => id !== entry.id) : [...view.open, entry.id] });
      listRowElements()[index]?.focus({ preventScroll: true });
    }
    row.onclick = () => void (getSelection().isCollapsed && toggleRow());
    row.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      toggleRow();
    };
    return isOpen
      ? [
          row,
          createElement(
            "tr",
            { class: "details" },
            createElement("td", { colspan: names.length }, renderDetails(entry)),
          ),
        ]
      : [row];
  }
  function focusFirstRow() {
    container.parentNode.scrollIntoView();
    listRowElements()[0]?.focus({ preventScroll: true });
  }
  function turnPage(step) {
    changeView({ page: view.page + step });
    focusFirstRow();
  }
  function render(newView, predicate = () => true) {
    if (newView.sort !== view?.sort || newView.direction !== view?.direction) {
      sortedRows = sortRows(rows, COLUMNS[newView.sort], newView.direction);
    }
    filteredRows = sortedRows.filter(predicate);
    view = { ...newView, page: Math.max(0, Math.min(newView.page, Math.ceil(filteredRows.length / pageSize) - 1)) };
    const [start, end] = [view.page * pageSize, Math.min(filteredRows.length, (view.page + 1) * pageSize)];
    body.replaceChildren(...filteredRows.slice(start, end).flatMap(renderRow));
    names.forEach((name, index) => {
      head.children[index].ariaSort = name !== view.sort ? null : view.direction > 0 ? "ascending" : "descending";
    });
    range.textContent =
      end > 0
        ? `${formatCount(start + 1)}–${formatCount(end)} of ${formatCount(filteredRows.length)}`
        : "No entry matches.";
    [previous.disabled, next.disabled] = [view.page === 0, end >= filteredRows.length];
    previous.hidden = next.hidden = filteredRows.length <= pageSize;
  }

  const [head, body] = [createElement("tr", {}, names.map(renderHeading)), createElement("tbody", {})];
  const listRowElements = () => [...body.querySelectorAll(".entry")];
  const container = createElement(
    "div",
    { class: "scroll" },
    createElement("table", {}, createElement("thead", {}, head), body),
  );
  const range = createElement("span", { class: "muted", "aria-live": "polite" });
  const previous = createElement("button", { onclick: () => turnPage(-1) }, "Previous");
  const next = createElement("button", { onclick: () => turnPage(1) }, "Next");
  const exportButton = createElement(
    "button",
    { onclick: () => downloadCsv("entries.csv", CSV_COLUMNS, filteredRows) },
    "Export CSV",
  );
  return {
    render,
    focusFirstRow,
    nodes: [container, createElement("div", { class: "controls" }, range, exportButton, previous, next)],
  };
}

const SEARCHED_FIELDS = [
  ...["id", "title", "map", "emdb", "pdb", "method"],
  ...["cause", "error", "warning", "retryError", "structureStatus", "structureError", "verdict", "verdictReason"],
];
const searchTexts = new Map();

/** Returns the lowercase text that the page shows about `entry`. */
function getSearchText(entry) {
  if (!searchTexts.has(entry)) {
    const fields = SEARCHED_FIELDS.map((name) => entry[name]);
    const tags = listStatusTags(entry).map(([, text]) => text);
    const detections = entry.detections.flatMap(({ kind, outcome, note }) => [KIND_NAMES[kind], outcome, note]);
    searchTexts.set(
      entry,
      [...fields, ...tags, ...detections, ...entry.extra.map(([, value]) => value)].join("\n").toLowerCase(),
    );
  }
  return searchTexts.get(entry);
}

/** Creates the main table with its filters. `restoreOtherSections(view)` is called when the page's URL changes. */
function createEntryBrowser(restoreOtherSections) {
  let view = DEFAULT_VIEW;

  function render() {
    const words = view.search.toLowerCase().split(/\s+/).filter(Boolean);
    const [isInSubset, maxResolution] = [SUBSETS[view.subset][1], parseFloat(view.resolution)];
    subsetSelect.value = view.subset;
    // Assigning an equal value would move the caret, and would discard a partly typed number.
    if (searchInput.value !== view.search) searchInput.value = view.search;
    if (resolutionInput.value !== view.resolution) resolutionInput.value = view.resolution;
    clearButton.hidden = !view.cause && !view.entry;
    clearButton.textContent = `${view.entry || view.cause} ✕`;
    table.render(
      view,
      (entry) =>
        isInSubset(entry) &&
        (!view.entry || entry.id === view.entry) &&
        (!view.cause || getCause(entry) === view.cause) &&
        (isNaN(maxResolution) || (entry.resolution != null && entry.resolution <= maxResolution)) &&
        words.every((word) => getSearchText(entry).includes(word)),
    );
  }
  /** Applies `changes`. Continued typing in one field, and opening a row, replace the current history entry. */
  function changeView(changes) {
    const isContinuation =
      ["search", "resolution"].some((name) => view[name] && changes[name]) || Object.keys(changes).join() === "open";
    view = { ...view, section: "", ...changes };
    history[isContinuation ? "replaceState" : "pushState"](null, "", encodeView(view));
    render();
  }
  const changeFilter = (changes) => changeView({ entry: "", page: 0, ...changes });
  function showView(changes) {
    changeView({ ...DEFAULT_VIEW, ...changes });
    table.focusFirstRow();
  }
  function restoreView() {
    view = decodeView(location.hash);
    render();
    restoreOtherSections(view);
    if (view.section) document.getElementById(view.section)?.scrollIntoView();
    else if (location.hash.length > 1) table.focusFirstRow();
  }

  const names = ["picture", "id", "title", "status", "resolution", ...COUNT_COLUMNS, "modelled", "score", "released"];
  const table = createEntryTable(entries, names, 20, changeView);
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Search ids, titles, statuses and reasons",
    "aria-label": "Search",
    oninput: () => changeFilter({ search: searchInput.value }),
  });
  const subsetOptions = Object.entries(SUBSETS).map(([name, [text]]) => [name, text]);
  const subsetSelect = renderSelect("Entries to show", subsetOptions, () =>
    changeFilter({ subset: subsetSelect.value, cause: "" }),
  );
  const resolutionInput = createElement("input", {
    type: "number",
    min: 0,
    step: 0.5,
    oninput: () => changeFilter({ resolution: resolutionInput.value }),
  });
  function clearFilter() {
    changeFilter({ cause: "" });
    table.focusFirstRow();
  }
  const clearButton = createElement("button", { title: "Remove this filter", onclick: clearFilter });
  const node = renderSection(
    "entries",
    "Entries",
    renderNote(
      "An Fv is the antigen-binding end of a Fab, and a VHH is a nanobody. The score is the detector's confidence, from 0 to 1. " +
        "“Uncertain” means that none was found, but one cannot be ruled out. A picture is the map around one antibody, outlined, " +
        "from the front and the side, with its binding site up. Open a row for all of its detections.",
    ),
    createElement(
      "div",
      { class: "controls" },
      searchInput,
      subsetSelect,
      clearButton,
      createElement("label", {}, "Resolution up to ", resolutionInput, " Å"),
      exportVerdictsButton,
    ),
    table.nodes,
  );
  return { node, changeView, showView, restoreView };
}
