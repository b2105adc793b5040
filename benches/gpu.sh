#!/usr/bin/env bash
# Checks and times the CUDA backend on a real GPU, and the whole command on all cores.
# It needs the built program, PyTorch and compute-sanitizer.
#
# usage: [SECTIONS="check poses ..."] benches/gpu.sh [PROGRAM [MANIFEST...]]
set -euo pipefail
benches=$(dirname "$0")
program=${1:-$benches/../target/release/crai-batch}
demo=$benches/../manifests/demo.csv
inputs=("$demo" "${@:2}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
checkpoint=$work/published.pth
export CRAI_CUDA_KERNELS=${CRAI_CUDA_KERNELS:-hopper-int8}

# Compares every kernel and both networks with the reference.
run_check() {
    "$program" devices --device cuda --all-kernels --size 0
    "$program" devices --device cuda --all-kernels --size 0 --model "$checkpoint"
}

# Compares the GPU's detections with the CPU's.
run_poses() {
    for device in cpu cuda; do
        "$program" run "${inputs[@]}" --quiet --device $device --structures pdb -o "$work/$device"
    done
    python3 "$benches/peers/same_poses.py" "$work/cpu" "$work/cuda"
}

# usage: sanitize_command TOOL ARGUMENT...
sanitize_command() {
    local log=$work/$1.$2.log status=0
    compute-sanitizer --tool "$1" --error-exitcode 1 "$program" "${@:2}" >"$log" 2>&1 || { status=1; head -n 30 "$log"; }
    echo "$1, $2: $(tail -n 1 "$log")"
    return $status
}

run_sanitizer() {
    local jobs=() status=0
    for tool in memcheck racecheck initcheck synccheck; do
        sanitize_command $tool devices --device cuda:0 --all-kernels --size 0 &
        jobs+=($!)
        sanitize_command $tool run "$demo" --device cuda:0 -o "$work/$tool" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job" || status=1; done
    return $status
}

# Times the networks, their layers and every tile size beside PyTorch.
run_networks() {
    python3 "$benches/peers/gpu.py" "$program" "$checkpoint"
}

# Times the whole command by device and by thread count.
run_command() {
    "$program" run "$demo" --quiet --device cpu --structures pdb -o "$work/demo"
    python3 "$benches/gpu_command.py" "$program" "$work/demo/structures/6zcz.pdb" "$work" --devices "$checkpoint"
}

# Times both networks on the CPU, beside OpenVINO if it is installed.
run_cpu() {
    if python3 -c 'import openvino' 2>/dev/null; then
        python3 "$benches/peers/cpu.py" "$program"
    else
        "$program" devices --device cpu --size 96
        "$program" devices --device cpu --size 96 --model "$checkpoint"
    fi
}

run_training() {
    "$benches/gpu_training.sh" "$program"
}

python3 -c 'import sys; sys.path.insert(0, sys.argv[1]); import networks, torch
torch.save(networks.published().export_checkpoint(), sys.argv[2])' "$benches/peers" "$checkpoint"

status=0
for section in ${SECTIONS:-check poses sanitizer networks command cpu training}; do
    echo "== $section, at $SECONDS s"
    # A background job stops at its first error, and the other sections still run.
    "run_$section" &
    wait $! || { status=1; echo "section $section FAILED"; }
done
exit $status
