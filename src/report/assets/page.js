// The sections of the results page, in order.

const competition = createCompetitionSection((changes) => browser.changeView({ section: "competition", ...changes }));
const browser = createEntryBrowser((view) => competition?.restoreView(view));

function renderHeading() {
  const { directoryName, config, version, written, outdatedCount, omittedPictureCount } = data.about;
  const settings = Object.entries(config?.settings ?? {}).filter(([, value]) => value != null && value !== false);
  const options = settings.map(
    ([name, value]) =>
      name.replaceAll("_", "-") +
      (value === true ? "" : ` ${typeof value === "string" ? value : JSON.stringify(value)}`),
  );
  const renderNotice = (text) => createElement("p", { class: "notice" }, text);
  document.title = `${directoryName} · crai-batch`;
  return createElement(
    "header",
    {},
    createElement("h1", {}, `Antibodies in ${directoryName}`),
    renderNote(
      [`Detector ${config?.model_name}`, ...options, `crai-batch ${version}`, formatTime(written)].join(" · "),
    ),
    outdatedCount > 0 &&
      renderNotice(
        `Results from an earlier detector or earlier settings, not yet screened again: ${formatCount(outdatedCount)}.`,
      ),
    omittedPictureCount > 0 &&
      renderNotice(
        `Pictures omitted to keep this page small: ${formatCount(omittedPictureCount)}. Raise --pictures to include them.`,
      ),
  );
}

function renderTotals() {
  const screened = entries.filter((entry) => entry.status === "ok");
  const renderCard = (name, label, value, colorClass) =>
    createElement(
      "button",
      { class: `total ${colorClass}`, onclick: () => browser.showView({ subset: name }) },
      createElement("b", {}, formatCount(value)),
      createElement("span", { class: "muted" }, label),
    );
  const labels = { fv: "Fvs (Fabs)", vhh: "VHHs (nanobodies)", custom: CUSTOM_KINDS[0] };
  const renderCountCard = (name) => {
    const count = sumBy(screened, (entry) => entry[name]);
    return renderCard(name, `${labels[name]} found`, count, name);
  };
  const obsolete = selectSubset("obsolete").length;
  const forcedCount = sumBy(screened, countForced);
  const uncertainCount = selectSubset("uncertain").length;
  const failed = selectSubset("failed").length;
  return createElement(
    "div",
    { class: "totals" },
    renderCard("all", entries.length === 1 ? "entry" : "entries", entries.length, ""),
    renderCard("found", "with antibodies", selectSubset("found").length, "ok"),
    COUNT_COLUMNS.map(renderCountCard),
    renderCard("none", "with no antibody", selectSubset("none").length, ""),
    uncertainCount > 0 && renderCard("uncertain", "uncertain", uncertainCount, "warn"),
    forcedCount > 0 && renderCard("forced", "forced, not counted as found", forcedCount, "warn"),
    renderCard("skipped", "skipped", selectSubset("skipped").length, "skipped"),
    renderCard("failed", "failed", failed, failed ? "failed" : "neutral"),
    obsolete > 0 && renderCard("obsolete", "obsolete", obsolete, "obsolete"),
  );
}

function renderChangeSection() {
  if (data.latestJob == null) return null;
  const { command, started, isFirst, isFinished, error, newEntryCount } = data.latestJob.about;
  const changes = toRows(data.latestJob.changes);
  return renderSection(
    "changes",
    isFirst ? "Changes in the first recorded run" : "Changes since the previous run",
    renderNote(
      `The latest ${command} started at ${formatTime(started)}. `,
      error ? `It stopped early: ${error}. ` : !isFinished && "It is still running, or was killed. ",
      newEntryCount > 0
        ? `It added ${formatQuantity(newEntryCount, "entry", "entries")}.`
        : changes.length === 0 && "Nothing changed.",
    ),
    renderChangeTable(changes, renderEntryLink),
  );
}

function renderSurplusSection() {
  if (!entries.some((entry) => entry.modelled != null)) return null;
  const rows = selectSubset("surplus");
  const names = ["picture", "id", "title", "resolution", ...COUNT_COLUMNS, "modelled", "surplus", "score"];
  let view = { sort: "surplus", direction: -1, page: 0, open: [] };
  const table = createEntryTable(rows, names, 10, (changes) => table.render((view = { ...view, ...changes })));
  table.render(view);
  return renderSection(
    "surplus",
    "Antibodies that the structure lacks",
    rows.length === 0
      ? renderNote("There are none.")
      : [renderNote("Each of these maps has an antibody that nobody modelled, or a false detection."), table.nodes],
  );
}

function renderFailureSection() {
  const MAX_CAUSE_COUNT = 12;
  const renderChart = (status, title) => {
    const counts = new Map();
    for (const entry of selectSubset(status)) counts.set(getCause(entry), (counts.get(getCause(entry)) ?? 0) + 1);
    const ranked = [...counts].sort((a, b) => b[1] - a[1]);
    const createBar = (label, value) => ({ label, value, text: formatCount(value), colorClass: status });
    const renderLink = (cause) =>
      createElement("button", { class: "link", onclick: () => browser.showView({ subset: status, cause }) }, cause);
    const items = ranked.slice(0, MAX_CAUSE_COUNT).map(([cause, n]) => createBar(renderLink(cause), n));
    const rest = ranked.slice(MAX_CAUSE_COUNT);
    if (rest.length > 0)
      items.push(
        createBar(
          formatQuantity(rest.length, "more cause"),
          sumBy(rest, ([, n]) => n),
        ),
      );
    return items.length > 0 && [createElement("h3", {}, title), renderBars(items)];
  };
  const retainedCount = sumBy(entries, (entry) => entry.retryError != null);
  return renderSection(
    "failures",
    "Failures by cause",
    renderNote(
      selectSubset("failed").length > 0
        ? "A failed or skipped map says nothing about antibodies."
        : "No entry has failed.",
      retainedCount > 0 &&
        ` Entries that kept an earlier result because the latest attempt gave none: ${formatCount(retainedCount)}.`,
    ),
    renderChart("failed", "Failed"),
    renderChart("skipped", "Skipped"),
  );
}

function renderTimingSection() {
  const screened = entries.filter((entry) => entry.status === "ok");
  const items = ["Fetch", "Prepare", "Infer", "Fit"].map((label, stage) => {
    const value = sumBy(screened, (entry) => entry.seconds[stage]);
    const meanLabel = createElement(
      "span",
      { class: "muted" },
      ` · ${formatDuration(value / screened.length)} per map`,
    );
    return { label, value, text: [formatDuration(value), meanLabel], colorClass: "fv" };
  });
  return renderSection(
    "time",
    "Time by stage",
    screened.length === 0
      ? renderNote("No map has been screened.")
      : [
          renderNote(
            `Summed over ${formatQuantity(screened.length, "screened map")}. Stages overlap, so a run takes less than their sum.`,
          ),
          renderBars(items),
        ],
  );
}

const [changes, failures, timing, surplus, benchmark] = [
  renderChangeSection(),
  renderFailureSection(),
  renderTimingSection(),
  renderSurplusSection(),
  renderBenchmark(),
];
const renderSectionLink = (node) => renderViewLink({ section: node.id }, node.firstChild.textContent);
populateNode(document.body, {}, [
  renderHeading(),
  createElement(
    "nav",
    {},
    [changes, browser.node, competition?.node, surplus, benchmark, failures, timing]
      .filter(Boolean)
      .map(renderSectionLink),
  ),
  changes,
  renderTotals(),
  browser.node,
  competition?.node,
  surplus,
  benchmark,
  createElement("div", { class: "side-by-side" }, failures, timing),
]);
browser.restoreView();
addEventListener("hashchange", browser.restoreView);
