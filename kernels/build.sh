#!/usr/bin/env bash
# Compiles the kernels to the PTX and cubin files that the program embeds, failing on any register spill.
# With --check it fails if a committed file is stale, and changes nothing.
# It needs no GPU and no CUDA toolkit, only the two NVIDIA packages of tests/requirements.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
nvidia=$(python3 -c 'import nvidia.cuda_nvrtc as m; print(list(m.__path__)[0] + "/..")')
mode=${1:-}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# With --workspace, the dependencies have the same features as in the tests, and are not built again.
cargo build --quiet --workspace --example ptx

# usage: build_module SOURCE OUTPUT ARCHITECTURE PTX_VERSION ASSEMBLER_TARGET...
build_module() {
    local source=$1 output=$2 architecture=$3 version=$4 ptx=$work/${2//\//_}
    # Removing comments and white space makes the PTX a third smaller.
    LD_LIBRARY_PATH="$nvidia/cuda_nvrtc/lib" "${CARGO_TARGET_DIR:-target}/debug/examples/ptx" "$source" "$architecture" |
        sed -E "s/^\.version .*/.version $version/; s|//.*||; s/^\s+//; s/\s+/ /g; s/, /,/g; /^$/d" >"$ptx"
    for target in "${@:5}"; do
        # The assembler reports serialised wgmmas only as a remark, so any output is an error.
        if ! "$nvidia/cuda_nvcc/bin/ptxas" -arch="$target" --warn-on-spills --warn-on-local-memory-usage \
            "$ptx" -o "$ptx.cubin" 2>"$ptx.log" || [ -s "$ptx.log" ]; then
            cat "$ptx.log" >&2
            return 1
        fi
    done
    local result=$ptx
    [[ $output == *.ptx ]] || result=$ptx.cubin
    if [ "$mode" != --check ]; then
        cp "$result" "$output"
    elif ! cmp -s "$result" "$output"; then
        echo "$output is stale: run kernels/build.sh" >&2
        return 1
    fi
}

build_module kernels/forward/kernels.cu kernels/forward/sm_80.ptx compute_80 8.1 sm_80 sm_90 &
jobs=($!)
# wgmma with u8 and s8 operands needs PTX 8.4. NVRTC does not inspect inline assembly.
build_module kernels/forward/kernels.cu kernels/forward/sm_90a.cubin compute_90a 8.4 sm_90a &
jobs+=($!)
build_module kernels/backward/kernels.cu kernels/backward/kernels.ptx compute_80 8.1 sm_80 sm_90 &
jobs+=($!)
for job in "${jobs[@]}"; do wait "$job"; done
