// The gradient of a convolution's weights, on tensor cores. The f64 reference is `src/nn/cuda/backward/reference.rs`.
//
// For one tap it is the product of the transposed output gradient and the shifted input, summed over all cells. That sum
// is split among blocks, which write partial results; `SumPartials` adds them in a fixed order.
// `convolution.cuh` describes the taps and X_TAPS.
#pragma once
#include "convolution.cuh"

namespace training {

struct WeightGradientArguments {
    const uint4* source;
    const uint4* target_gradient;
    float* partials;  // [split][repeat][depth warp][output channel][kernel position][input channel]
    u32 source_channels, target_channels;
    u32 repeat_count;  // the number of taps that share a kernel position
    Geometry geometry;
};

// A warp computes 32 × 32 channels for X_TAPS kernel positions. A block has 4 warps: OUTPUT_PANELS × INPUT_PANELS of them
// cover its tile, and the rest divide the ROWS cells of a stage.
// blockIdx.x is the tap and the tile, and blockIdx.y the split, so that concurrent blocks read the same rows.
template <int X_TAPS, int OUTPUT_PANELS, int INPUT_PANELS, int ROWS, int STAGE_COUNT> struct WeightGradient {
    typedef WeightGradientArguments Arguments;
    static constexpr int THREAD_COUNT = 128, HALO = X_TAPS / 2;
    static constexpr int DEPTH_WARPS = 4 / (OUTPUT_PANELS * INPUT_PANELS), WARP_ROWS = ROWS / DEPTH_WARPS;
    // Offsets and sizes in vectors. A stage is the gradient panels, the source panels, and 8 zero vectors.
    static constexpr int PANEL = 4 * ROWS, SOURCE = OUTPUT_PANELS * PANEL, ZEROS = SOURCE + INPUT_PANELS * PANEL;
    static constexpr int STAGE = ZEROS + 8, SHARED_BYTES = STAGE_COUNT * STAGE * 16;
    static constexpr int CELLS_PER_STAGE = ROWS - 2 * HALO;
    static constexpr unsigned short TILE[2] = {32 * OUTPUT_PANELS, 32 * INPUT_PANELS};

    typedef float Accumulators[X_TAPS][2][4][4];

    static DEVICE void start_stage(const Arguments& arguments, Tap tap, u32 output, u32 input, u32 first_cell, uint4* stage) {
        const Geometry& geometry = arguments.geometry;
        const u32 column = threadIdx.x % 4;
        uint4* destination = stage + get_panel_index(threadIdx.x / 4, column);
#pragma unroll
        for (int i = 0; i < ROWS / 32; i++) {
            const u32 row = threadIdx.x / 4 + 32 * i, cell = first_cell + row;
            const Voxel voxel = geometry.cells.get_voxel(cell);
            const Voxel source = transform_voxel(voxel, HALO ? 1 : geometry.stride, HALO ? 0 : tap.x, tap.y, tap.z);
            const Voxel target = transform_voxel(voxel, geometry.phase_stride, tap.phase & 1, tap.phase >> 1 & 1, tap.phase >> 2);
            const u32 source_row = HALO ? cell + tap.row_offset : geometry.source.get_row(source);
            const u32 target_row = HALO ? cell : geometry.target.get_row(target);
            const bool has_source = (cell < geometry.cells.row_count) & geometry.source.contains(source);
            const bool has_target = has_source & (row - HALO < CELLS_PER_STAGE);
            const uint4* gradient = arguments.target_gradient +
                                    (has_target ? target_row * (arguments.target_channels / 8) + output / 8 + column : 0);
            const uint4* values =
                arguments.source + (has_source ? source_row * (arguments.source_channels / 8) + input / 8 + column : 0);
#pragma unroll
            for (int p = 0; p < OUTPUT_PANELS; p++) start_copy(destination + p * PANEL + 128 * i, gradient + 4 * p, has_target);
#pragma unroll
            for (int p = 0; p < INPUT_PANELS; p++)
                start_copy(destination + SOURCE + p * PANEL + 128 * i, values + 4 * p, has_source);
        }
    }

    static DEVICE void multiply_stage(const Grid& cells, u32 first_cell, const uint4* stage, Accumulators& sums) {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        const u32 gradient_panel = warp % OUTPUT_PANELS * PANEL, source_panel = SOURCE + warp / OUTPUT_PANELS % INPUT_PANELS * PANEL;
        const u32 warp_row = warp / (OUTPUT_PANELS * INPUT_PANELS) * WARP_ROWS;
#pragma unroll
        for (int depth = 0; depth < WARP_ROWS; depth += 16) {
            u32 a[2][4];
#pragma unroll
            for (int m = 0; m < 2; m++) {
                const u32 index = get_panel_index(warp_row + lane / 16 * 8 + lane % 8, 2 * m + lane / 8 % 2);
                load_fragments<true>(a[m], stage + gradient_panel + index + 4 * depth);
            }
            const u32 row = warp_row + depth + lane % 16, cell_x = cells.nx.get_remainder(first_cell + row);
#pragma unroll
            for (int x = 0; x < X_TAPS; x++) {
                const bool is_inside = x == HALO || ((cell_x + x - HALO < cells.nx.value) & (row + x - HALO < ROWS));
#pragma unroll
                for (int n = 0; n < 2; n++) {
                    const u32 index = get_panel_index(warp_row + lane % 16 + x - HALO, 2 * n + lane / 16);
                    u32 b[4];
                    load_fragments<true>(b, stage + (is_inside ? source_panel + index + 4 * depth : ZEROS + index % 8));
#pragma unroll
                    for (int m = 0; m < 2; m++) {
                        multiply_add_bf16(sums[x][m][2 * n], a[m], b[0], b[1]);
                        multiply_add_bf16(sums[x][m][2 * n + 1], a[m], b[2], b[3]);
                    }
                }
            }
        }
    }

    static DEVICE void run(const Arguments& arguments) {
        const Geometry& geometry = arguments.geometry;
        uint4* stages = (uint4*)get_shared_memory();
        if (HALO && threadIdx.x < 8 * STAGE_COUNT) stages[threadIdx.x / 8 * STAGE + ZEROS + threadIdx.x % 8] = uint4{};
        const u32 tap_index = blockIdx.x % geometry.tap_count, tile = blockIdx.x / geometry.tap_count;
        const u32 input_tiles = arguments.source_channels / (32 * INPUT_PANELS);
        const u32 input = tile % input_tiles * 32 * INPUT_PANELS, output = tile / input_tiles * 32 * OUTPUT_PANELS;
        const Tap tap = geometry.taps[tap_index];

        // The splits take the stages in turn.
        const int all_stages = (geometry.cells.row_count + CELLS_PER_STAGE - 1) / CELLS_PER_STAGE;
        const int total_stages = (all_stages - blockIdx.y + gridDim.y - 1) / gridDim.y;
        const u32 cell_step = gridDim.y * CELLS_PER_STAGE;
        u32 load_cell = blockIdx.y * CELLS_PER_STAGE - HALO;
        Accumulators sums = {};
        int stage = 1 - STAGE_COUNT, slot = 0;
#pragma unroll 1
        do {
            if (stage >= 0) {
                wait_for_copy_groups<STAGE_COUNT - 2>();
                __syncthreads();
            }
            if (stage + STAGE_COUNT - 1 < total_stages) start_stage(arguments, tap, output, input, load_cell, stages + slot * STAGE);
            commit_copy_group();
            slot = slot + 1 == STAGE_COUNT ? 0 : slot + 1;
            if (stage >= 0) multiply_stage(geometry.cells, load_cell - (STAGE_COUNT - 1) * cell_step, stages + slot * STAGE, sums);
            load_cell += cell_step;
        } while (++stage < total_stages);

        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        const u32 repeat = blockIdx.y * arguments.repeat_count + tap_index % arguments.repeat_count;
        const u32 partial = repeat * DEPTH_WARPS + warp / (OUTPUT_PANELS * INPUT_PANELS);
        const u32 pitch = geometry.position_count * arguments.source_channels;
        float* partials = arguments.partials + (u64)(partial * arguments.target_channels + output + warp % OUTPUT_PANELS * 32) * pitch +
                          tap.position * arguments.source_channels + input + warp / OUTPUT_PANELS % INPUT_PANELS * 32;
#pragma unroll
        for (int x = 0; x < X_TAPS; x++) {
#pragma unroll
            for (int m = 0; m < 4; m++) {
                float2* row = (float2*)(partials + (8 * m + lane / 4) * pitch + x * arguments.source_channels) + lane % 4;
#pragma unroll
                for (int n = 0; n < 4; n++) row[4 * n] = float2{sums[x][m / 2][n][m % 2 * 2], sums[x][m / 2][n][m % 2 * 2 + 1]};
            }
        }
    }
};

// Adds `partial_count` arrays of `length` float4 values to `total`. A value's partials are divided among `lane_count` threads.
struct SumPartials {
    struct Arguments {
        const float4* partials;
        float4* total;
        u32 length, partial_count, lane_count;
    };
    static constexpr int THREAD_COUNT = 256, SHARED_BYTES = THREAD_COUNT * 16;

    static DEVICE void add_to(float4& sum, float4 addend) { sum.x += addend.x, sum.y += addend.y, sum.z += addend.z, sum.w += addend.w; }

    // `length` is a multiple of THREAD_COUNT, since both channel counts are multiples of 32.
    static DEVICE void run(const Arguments& arguments) {
        const u32 width = THREAD_COUNT / arguments.lane_count, lane = threadIdx.x / width;
        const u32 index = blockIdx.x * width + threadIdx.x % width;
        float4 sum = lane == 0 ? arguments.total[index] : float4{};
#pragma unroll 4
        for (u32 partial = lane; partial < arguments.partial_count; partial += arguments.lane_count)
            add_to(sum, arguments.partials[(u64)partial * arguments.length + index]);
        float4* lane_sums = (float4*)get_shared_memory();
        lane_sums[threadIdx.x] = sum;
        __syncthreads();
        if (lane != 0) return;
        for (u32 other = 1; other < arguments.lane_count; other++) add_to(sum, lane_sums[other * width + threadIdx.x]);
        arguments.total[index] = sum;
    }
};

}  // namespace training
