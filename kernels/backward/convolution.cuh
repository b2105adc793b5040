// A convolution, or the gradient of its input, as an implicit GEMM on tensor cores.
// The f64 reference is `src/nn/cuda/backward/reference.rs`.
//
// Every convolution type is a sum over a table of taps: the target at `phase_stride × cell + phase` sums the source at
// `stride × cell + offset`. The GEMM's rows are the cells of the whole batch, so small grids waste no work.
//
// Weights are bf16 in the order [output channel][kernel position][input channel]. The adjoint, which computes the
// gradient of the input, reads the same array with a transposing `ldmatrix`.
//
// With X_TAPS = 3, for a 3×3×3 kernel at stride 1, a tap stands for three neighbours along x. They are adjacent rows of
// the same panel, so the source is loaded 9 times instead of 27. At the ends of a line `ldmatrix` reads zeros instead,
// and the first and last row of a tile are only a halo.
#pragma once
#include "common.cuh"

namespace training {

struct Tap {
    signed char x, y, z;        // the offset in the source
    unsigned char position;     // the kernel position; with X_TAPS = 3, the first of three
    int row_offset;             // the same offset in rows
    unsigned short edge_mask;   // the bits of `get_edge_mask` that the offset requires
    unsigned short phase;       // one bit for each axis, x lowest
};

struct Geometry {
    Grid cells, source, target;
    u32 stride, phase_stride;
    u32 position_count;  // kernel positions
    u32 tap_count;
    u32 first_taps[9];   // for each phase, its first tap; then `tap_count`
    Tap taps[27];
};

// Bit `3 × axis + offset + 1` is set if the voxel at `offset` from `voxel` along `axis` lies in `grid`.
DEVICE u32 get_edge_mask(const Grid& grid, Voxel voxel) {
    u32 mask = 0;
#pragma unroll
    for (u32 i = 0; i < 3; i++) {
        mask |= (u32)(voxel.x + i - 1 < grid.nx.value) << i | (u32)(voxel.y + i - 1 < grid.ny.value) << (3 + i) |
                (u32)(voxel.z + i - 1 < grid.nz.value) << (6 + i);
    }
    return mask;
}

struct ConvolutionArguments {
    const uint4* source;
    const uint4* weights;
    uint4* target;
    double* sums;  // receives [replica][channel][sum, sum of squares] of the target, unless it is null
    u32 source_channels, target_channels;
    u32 is_accumulating;  // whether the result is added to the target
    Geometry geometry;
};

// A block has 4 warps, COLUMN_WARPS of them side by side. A warp computes 16 × ROW_TILES rows by 32 × PANELS channels.
// A stage is 32 source channels at one tap. blockIdx.x is the row tile, blockIdx.y the channels, blockIdx.z the phase.
template <bool IS_ADJOINT, int X_TAPS, int ROW_TILES, int PANELS, int COLUMN_WARPS, int STAGE_COUNT> struct Convolution {
    typedef ConvolutionArguments Arguments;
    static constexpr int THREAD_COUNT = 128, HALO = X_TAPS / 2;
    static constexpr int ROWS = 16 * ROW_TILES * 4 / COLUMN_WARPS, BLOCK_PANELS = PANELS * COLUMN_WARPS;
    static constexpr int ROWS_PER_THREAD = ROWS / 32;
    // Offsets and sizes in vectors. A stage is the source panel, 8 zero vectors, and [x tap][panel] weight panels.
    static constexpr int ZEROS = 4 * ROWS, WEIGHTS = ZEROS + 8, STAGE = WEIGHTS + X_TAPS * BLOCK_PANELS * 128;
    static constexpr int SHARED_BYTES = STAGE_COUNT * STAGE * 16;
    static constexpr unsigned short TILE[2] = {ROWS - 2 * HALO, 32 * BLOCK_PANELS};
    static_assert(SHARED_BYTES >= BLOCK_PANELS * (ROWS * 64 + 1024), "the epilogue reuses the stages");

    typedef float Accumulators[ROW_TILES][4 * PANELS][4];

    // Iterates over the stages and starts their copies. A thread copies one vector of every 32nd row.
    struct Loader {
        u32 rows[ROWS_PER_THREAD], edge_masks[ROWS_PER_THREAD];
        u32 tap_index, channel = 0;

        DEVICE Loader(const Geometry& geometry, u32 first_cell) : tap_index(geometry.first_taps[blockIdx.z]) {
#pragma unroll
            for (int i = 0; i < ROWS_PER_THREAD; i++) {
                const u32 cell = first_cell + threadIdx.x / 4 + 32 * i;
                const Voxel voxel = transform_voxel(geometry.cells.get_voxel(cell), geometry.stride, 0, 0, 0);
                rows[i] = geometry.source.get_row(voxel);
                edge_masks[i] = cell < geometry.cells.row_count ? get_edge_mask(geometry.source, voxel) : 0;
            }
        }

        DEVICE void start_stage(const Arguments& arguments, uint4* stage) {
            const Tap tap = arguments.geometry.taps[tap_index];
            const u32 row = threadIdx.x / 4, column = threadIdx.x % 4, source_pitch = arguments.source_channels / 8;
            uint4* destination = stage + get_panel_index(row, column);
#pragma unroll
            for (int i = 0; i < ROWS_PER_THREAD; i++) {
                const bool is_inside = (edge_masks[i] & tap.edge_mask) == tap.edge_mask;
                const u32 index = (rows[i] + tap.row_offset) * source_pitch + channel / 8 + column;
                start_copy(destination + 128 * i, arguments.source + (is_inside ? index : 0), is_inside);
            }
            const u32 weight_pitch = (IS_ADJOINT ? arguments.target_channels : arguments.source_channels) / 8;
#pragma unroll
            for (int panel = 0; panel < BLOCK_PANELS; panel++) {
                const u32 target_channel = (blockIdx.y * BLOCK_PANELS + panel) * 32;
                const u32 output = (IS_ADJOINT ? channel : target_channel) + row, input = IS_ADJOINT ? target_channel : channel;
                const u32 index = (output * arguments.geometry.position_count + tap.position) * weight_pitch + input / 8 + column;
#pragma unroll
                for (int x = 0; x < X_TAPS; x++) {
                    const uint4* weights = arguments.weights + (index + (IS_ADJOINT ? X_TAPS - 1 - x : x) * weight_pitch);
                    start_copy(destination + WEIGHTS + (x * BLOCK_PANELS + panel) * 128, weights, true);
                }
            }
            channel += 32;
            if (channel == arguments.source_channels) channel = 0, tap_index++;
        }
    };

    // `source_indices` are this lane's `ldmatrix` rows for the first 16 channels.
    static DEVICE void multiply_stage(const uint4* stage, const u32 (&source_indices)[X_TAPS][ROW_TILES], Accumulators& sums) {
        const u32 lane = threadIdx.x % 32;
        const uint4* weights = stage + WEIGHTS + threadIdx.x / 32 % COLUMN_WARPS * PANELS * 128;
#pragma unroll
        for (int x = 0; x < X_TAPS; x++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                u32 a[ROW_TILES][4];
#pragma unroll
                for (int m = 0; m < ROW_TILES; m++) load_fragments<false>(a[m], stage + (source_indices[x][m] ^ 2 * half));
#pragma unroll
                for (int n = 0; n < 2 * PANELS; n++) {
                    const u32 index = IS_ADJOINT ? 64 * half + get_panel_index(lane % 16, n % 2 * 2 + lane / 16)
                                                 : n % 2 * 64 + get_panel_index(lane / 16 * 8 + lane % 8, 2 * half + lane / 8 % 2);
                    u32 b[4];
                    load_fragments<IS_ADJOINT>(b, weights + (x * BLOCK_PANELS + n / 2) * 128 + index);
#pragma unroll
                    for (int m = 0; m < ROW_TILES; m++) {
                        multiply_add_bf16(sums[m][2 * n], a[m], b[0], b[1]);
                        multiply_add_bf16(sums[m][2 * n + 1], a[m], b[2], b[3]);
                    }
                }
            }
        }
    }

    // Transposes the accumulators through shared memory, so that the target is written in whole vectors.
    static DEVICE void write_target(const Arguments& arguments, u32 first_cell, u32 warp_row, const Accumulators& sums) {
        const Geometry& geometry = arguments.geometry;
        uint4* panels = (uint4*)get_shared_memory();
        const u32 lane = threadIdx.x % 32, warp_panel = threadIdx.x / 32 % COLUMN_WARPS * PANELS;
        __syncthreads();
#pragma unroll
        for (int m = 0; m < 2 * ROW_TILES; m++) {
#pragma unroll
            for (int n = 0; n < 4 * PANELS; n++) {
                uint4* vector = panels + (warp_panel + n / 4) * 4 * ROWS + 32 * m + get_panel_index(warp_row + lane / 4, n % 4);
                ((u32*)vector)[lane % 4] = pack_bf16(sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]);
            }
        }
        __syncthreads();

        constexpr u32 NO_ROW = ~0u;
        u32 indices[ROWS_PER_THREAD];
#pragma unroll
        for (int i = 0; i < ROWS_PER_THREAD; i++) {
            const u32 row = threadIdx.x / 4 + 32 * i;
            u32 target_row = first_cell + row;
            bool is_written = (row - HALO < ROWS - 2 * HALO) & (target_row < geometry.cells.row_count);
            if (X_TAPS == 1) {
                const u32 phase = blockIdx.z;
                const Voxel cell = geometry.cells.get_voxel(target_row);
                const Voxel voxel = transform_voxel(cell, geometry.phase_stride, phase & 1, phase >> 1 & 1, phase >> 2);
                target_row = geometry.target.get_row(voxel);
                is_written &= geometry.target.contains(voxel);
            }
            indices[i] = is_written ? target_row * (arguments.target_channels / 8) + threadIdx.x % 4 : NO_ROW;
        }
#pragma unroll
        for (int panel = 0; panel < BLOCK_PANELS; panel++) {
            const u32 channel = (blockIdx.y * BLOCK_PANELS + panel) * 32;
            uint4* target = arguments.target + channel / 8;
            uint4 vectors[ROWS_PER_THREAD];
#pragma unroll
            for (int i = 0; i < ROWS_PER_THREAD; i++)
                vectors[i] = panels[panel * 4 * ROWS + 128 * i + get_panel_index(threadIdx.x / 4, threadIdx.x % 4)];
            if (IS_ADJOINT && arguments.is_accumulating) {
                uint4 addends[ROWS_PER_THREAD];
#pragma unroll
                for (int i = 0; i < ROWS_PER_THREAD; i++) addends[i] = indices[i] != NO_ROW ? target[indices[i]] : uint4{};
#pragma unroll
                for (int i = 0; i < ROWS_PER_THREAD; i++) vectors[i] = add_vectors(vectors[i], addends[i]);
            }
#pragma unroll
            for (int i = 0; i < ROWS_PER_THREAD; i++)
                if (indices[i] != NO_ROW) target[indices[i]] = vectors[i];
            if (IS_ADJOINT || !arguments.sums) continue;
            float totals[16] = {};
#pragma unroll
            for (int i = 0; i < ROWS_PER_THREAD; i++) {
                float values[8];
                unpack_vector(values, indices[i] != NO_ROW ? vectors[i] : uint4{});
#pragma unroll
                for (int c = 0; c < 8; c++) totals[2 * c] += values[c], totals[2 * c + 1] += values[c] * values[c];
            }
            double* sums = arguments.sums + (blockIdx.x % REPLICA_COUNT * arguments.target_channels + channel) * 2;
            add_channel_sums<THREAD_COUNT>(totals, (float*)(panels + BLOCK_PANELS * 4 * ROWS) + 256 * panel, sums);
        }
    }

    static DEVICE void run(const Arguments& arguments) {
        const Geometry& geometry = arguments.geometry;
        uint4* stages = (uint4*)get_shared_memory();
        const u32 first_cell = blockIdx.x * (ROWS - 2 * HALO) - HALO;
        const u32 lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 / COLUMN_WARPS * 16 * ROW_TILES;
        if (HALO && threadIdx.x < 8 * STAGE_COUNT) stages[threadIdx.x / 8 * STAGE + ZEROS + threadIdx.x % 8] = uint4{};

        u32 source_indices[X_TAPS][ROW_TILES];
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++) {
            const u32 row = warp_row + 16 * m + lane % 16, cell_x = geometry.cells.nx.get_remainder(first_cell + row);
#pragma unroll
            for (int x = 0; x < X_TAPS; x++) {
                const u32 index = get_panel_index(row + x - HALO, lane / 16);
                const bool is_inside = x == HALO || ((cell_x + x - HALO < geometry.cells.nx.value) & (row + x - HALO < ROWS));
                source_indices[x][m] = is_inside ? index : ZEROS + index % 8;
            }
        }

        Loader loader(geometry, first_cell);
        Accumulators sums = {};
        const u32 tap_count = geometry.first_taps[blockIdx.z + 1] - geometry.first_taps[blockIdx.z];
        const int total_stages = tap_count * (arguments.source_channels / 32);
        // The first STAGE_COUNT - 1 iterations only fill the pipeline.
        int stage = 1 - STAGE_COUNT, slot = 0;
#pragma unroll 1
        do {
            if (stage >= 0) {
                wait_for_copy_groups<STAGE_COUNT - 2>();
                __syncthreads();
            }
            if (stage + STAGE_COUNT - 1 < total_stages) loader.start_stage(arguments, stages + slot * STAGE);
            commit_copy_group();
            slot = slot + 1 == STAGE_COUNT ? 0 : slot + 1;
            if (stage >= 0) multiply_stage(stages + slot * STAGE, source_indices, sums);
        } while (++stage < total_stages);
        write_target(arguments, first_cell, warp_row, sums);
    }
};

}  // namespace training
