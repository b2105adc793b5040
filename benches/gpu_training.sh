#!/usr/bin/env bash
# Checks and times training on a real GPU. It needs the built program, PyTorch, pyarrow and compute-sanitizer.
# usage: benches/gpu_training.sh [PROGRAM [STRUCTURES]]
# Without a directory of STRUCTURES, scenes are simulated from the models that `run` places in the demo map.
set -euo pipefail
script_directory=$(dirname "$0")
program=${1:-$script_directory/../target/release/crai-batch}
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
structures=${2:-$work_directory/placed}
if [ $# -lt 2 ]; then
    "$program" run "$script_directory/../manifests/demo.csv" --device cpu --structures pdb --quiet -o "$work_directory/demo"
    mkdir "$structures"
    for copy in 1 2 3; do
        cp "$(find "$work_directory/demo" -name '*.pdb' -print -quit)" "$structures/$copy.pdb"
    done
fi

# Runs a short training, whose start-up check compares every kernel with its reference, in the directory named $1.
# The other arguments are a command prefix.
run_short_training() {
    local log=$work_directory/$1.log
    "${@:2}" "$program" train --structures "$structures" --device cuda --side 24 --batch 3 --steps 2 --threads 3 \
        --validation-samples 1 --calibration-maps 0 --verbose -o "$work_directory/$1" >"$log" 2>&1 || { head -n 40 "$log"; return 1; }
    echo "$1: $(grep -E 'relative error|SUMMARY' "$log" | tail -n 1)"
}

echo "== Training kernels against the reference"
run_short_training self-check

echo "== Training under compute-sanitizer"
process_ids=()
for tool in memcheck racecheck initcheck synccheck; do
    run_short_training $tool compute-sanitizer --tool $tool --error-exitcode 1 &
    process_ids+=($!)
done
for process_id in "${process_ids[@]}"; do wait "$process_id"; done

echo "== Training against PyTorch"
python3 "$script_directory/peers/gpu_training.py" "$program" "$structures" "$work_directory"
