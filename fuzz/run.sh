#!/usr/bin/env bash
# Usage: fuzz/run.sh SECONDS [TARGET...]
# Fuzzes each target for SECONDS. Needs stable Rust and a C++ compiler. Failing inputs are saved in fuzz/artifacts/.
set -euo pipefail
cd "$(dirname "$0")"
seconds=$1
shift
[ $# -gt 0 ] || set -- gzip mrc_header mmcif pdb manifest

[ -f Cargo.lock ] || cp ../Cargo.lock .
RUSTC_WRAPPER=$PWD/instrument.sh cargo build
status=0
for target in "$@"; do
    mkdir -p "corpus/$target" artifacts
    RAYON_NUM_THREADS=1 "target/debug/$target" "corpus/$target" "seeds/$target" -artifact_prefix="artifacts/$target-" \
        -max_total_time="$seconds" -max_len=16384 -timeout=20 -rss_limit_mb=1024 -print_final_stats=1 || status=1
done
exit $status
