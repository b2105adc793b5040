#!/usr/bin/env bash
# A rustc wrapper that adds libFuzzer's coverage instrumentation to this project's crates, but not to dependencies.
if [[ ${CARGO_PKG_NAME:-} == crai-batch* && ${CARGO_CRATE_NAME:-} != build_script_build ]]; then
    exec "$@" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=3,inline-8bit-counters,pc-table,trace-compares}
fi
exec "$@"
