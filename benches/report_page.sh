#!/bin/bash
# Times a report in headless Chromium: loading it, then sorting and searching as a user would.
# Usage: benches/report_page.sh REPORT.html    (`CRAI_KEEP=DIR cargo bench --bench store` leaves large ones)
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

{
    cat "$1"
    echo "<script>{"
    cat "$(dirname "$0")/../tests/store/browser.js"
    cat <<'JS'
function timed(action) {
  const start = performance.now();
  action();
  document.body.offsetHeight;
  return Math.round(performance.now() - start);
}
const steps = () => ({
  loaded_ms: Math.round(performance.now()),
  sort_by_title_ms: timed(() => click("#entries th button", "Title")),
  sort_by_id_ms: timed(() => click("#entries th button", "Entry")),
  sort_by_resolution_ms: timed(() => click("#entries th button", "Resolution")),
  first_search_ms: timed(() => enter("[type=search]", "spike")),
  next_search_ms: timed(() => enter("[type=search]", "spike fab")),
  next_page_ms: timed(() => click("#entries button", "Next")),
});
}</script>
JS
} >"$scratch/page.html"

flags=(--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom "--user-data-dir=$scratch/profile")
if [ "$(id -u)" = 0 ]; then flags+=(--no-sandbox); fi
answer=$(chromium "${flags[@]}" "file://$scratch/page.html" 2>/dev/null | cut -s -d@ -f2)
printf '%b\n' "${answer//%/\\x}"
