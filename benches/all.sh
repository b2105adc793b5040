#!/usr/bin/env bash
# The CPU figures of docs/performance.md, peers side by side, in about ten minutes once built.
# usage: CRAI_SHARED=DIR benches/all.sh      (python3 needs the packages of benches/requirements.txt)
set -euo pipefail
cd "$(dirname "$0")/.."
cargo build --release --locked
python3 benches/peers/cpu.py "${CARGO_TARGET_DIR:-target}/release/crai-batch"
cargo bench --locked --bench batch --bench wide --bench sweep --bench store --bench structures --bench train
