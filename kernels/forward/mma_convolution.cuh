// 3D convolution as an implicit GEMM with `mma.sync`. The reference is `convolve` in `src/nn/reference.rs`.
//
// TAPS is 3 for a plain or strided convolution, 1 for a pointwise or doubling one, and 2 for a transposed one, whose
// even outputs have one tap along an axis and whose odd outputs have two.
//
// A stage is one input chunk at one z tap. cp.async loads STAGES of them ahead, in units of 16 bytes:
//   input    [half][z][y][x], with the halo along x and y. The 8 rows of an ldmatrix are contiguous, which avoids bank
//            conflicts; for stride 2 the even x precede the odd x to preserve that.
//   weights  [block of 8 columns][y tap][x tap][half][column]
// The x and y taps are offsets into the input, and the y taps reuse the rows that a warp has loaded.
#pragma once
#include "mma_tile.cuh"

template <class Format, Operation OPERATION, int STAGES, class Tile> struct MmaConvolution {
    static constexpr int TAPS = OPERATION == POINTWISE ? 1 : OPERATION == TRANSPOSED ? 2 : 3;
    static constexpr int STRIDE = OPERATION == STRIDED ? 2 : 1, PADDING = TAPS == 3;
    static constexpr int SPAN_X = (Tile::X - 1) * STRIDE + TAPS, SPAN_Y = (Tile::Y - 1) * STRIDE + TAPS;
    static constexpr int VOXELS = SPAN_X * SPAN_Y * Tile::Z, LOADS = (2 * VOXELS + Tile::THREADS - 1) / Tile::THREADS;
    // The halves are offset by 4 units in the banks, because adjacent threads write both.
    static constexpr int HALF_UNITS = (VOXELS + 3) / 8 * 8 + 4;
    // A block of 8 columns, in shared and in global memory.
    static constexpr int BLOCK_UNITS = TAPS * TAPS * 16, GLOBAL_BLOCK_UNITS = TAPS == 1 ? 16 : 27 * 16;
    static constexpr int WEIGHT_UNITS = Tile::CHANNELS / 8 * BLOCK_UNITS, STAGE_UNITS = 2 * HALF_UNITS + WEIGHT_UNITS;
    static constexpr KernelInfo INFO = {OPERATION, Format::IS_INT8, false, {Tile::X, Tile::Y, Tile::Z}, Tile::CHANNELS,
                                        Tile::THREADS, STAGES * STAGE_UNITS * 16, STAGES};
    static_assert(INFO.shared_bytes >= Tile::STATISTICS_BYTES, "the epilogue reuses the stages");

    // Returns the index along `axis` of the weight that applies to input offset `tap`.
    static DEVICE int get_weight_index(const Tile& tile, int axis, int tap) {
        return TAPS != 2 ? tap : tile.phase >> axis & 1 ? 2 - 2 * tap : 1;
    }

    // Iterates over the stages in the order z tap, source, chunk.
    struct Loader {
        static constexpr u32 OUTSIDE = ~0u;
        const uint4 *input, *weights;
        u32 offsets[LOADS];  // of this thread's voxels from `input`
        u32 input_pitch;     // from one chunk to the next
        int remaining_chunk_count = 0, source_index = 1, tap_z = -1;

        DEVICE void select_next_source(const Launch& launch, const Job& job, const Tile& tile) {
            source_index = source_index == 0 && job.sources[1].channel_count;
            if (source_index == 0) {
                tap_z++;
                weights = launch.weights + tile.channel / 8 * GLOBAL_BLOCK_UNITS + get_weight_index(tile, 2, tap_z) * 9 * 16;
            }
            const Tensor& source = job.sources[source_index];
            remaining_chunk_count = count_chunks<Format>(source);
            input = (const uint4*)source.data + threadIdx.x % 2;
            input_pitch = 2 * source.nx * source.ny;
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                const u32 voxel = threadIdx.x / 2 + i * (Tile::THREADS / 2), column = voxel % SPAN_X;
                const u32 offset_x = STRIDE == 1 ? column : column <= Tile::X ? 2 * column : 2 * (column - Tile::X) - 1;
                const u32 x = tile.x * STRIDE - PADDING + offset_x, y = tile.y * STRIDE - PADDING + voxel / SPAN_X % SPAN_Y;
                const u32 z = (tile.z + voxel / (SPAN_X * SPAN_Y)) * STRIDE - PADDING + tap_z;
                const bool is_inside = (x < (u32)source.nx) & (y < (u32)source.ny) & (z < (u32)source.nz);
                offsets[i] = is_inside ? get_slot(source, z) * remaining_chunk_count * input_pitch + 2 * (y * source.nx + x) : OUTSIDE;
            }
        }

        DEVICE void load_stage(uint4* stage, const Launch& launch, const Job& job, const Tile& tile) {
            if (remaining_chunk_count == 0) select_next_source(launch, job, tile);
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                const int voxel = threadIdx.x / 2 + i * (Tile::THREADS / 2);
                const bool is_inside = offsets[i] != OUTSIDE;
                if ((i + 1) * (Tile::THREADS / 2) <= VOXELS || voxel < VOXELS)
                    copy_async(stage + threadIdx.x % 2 * HALF_UNITS + voxel, input + (is_inside ? offsets[i] : 0), is_inside);
            }
            // A thread copies the same unit of one block for every tap, so its offsets are constants.
            constexpr int TAP_UNITS = Tile::CHANNELS / 8 * 16;
            static_assert(Tile::THREADS % TAP_UNITS == 0, "the threads cover whole taps");
            const u32 block = threadIdx.x % TAP_UNITS / 16, unit = threadIdx.x % 16;
#pragma unroll
            for (int first_tap = 0; first_tap < TAPS * TAPS; first_tap += Tile::THREADS / TAP_UNITS) {
                const int tap = first_tap + (Tile::THREADS > TAP_UNITS ? threadIdx.x / TAP_UNITS : 0);
                const int weight_tap = TAPS == 2 ? get_weight_index(tile, 1, tap / 2) * 3 + get_weight_index(tile, 0, tap % 2) : tap;
                if (first_tap + Tile::THREADS / TAP_UNITS <= TAPS * TAPS || tap < TAPS * TAPS)
                    copy_async(stage + 2 * HALF_UNITS + block * BLOCK_UNITS + unit + tap * 16,
                               weights + block * GLOBAL_BLOCK_UNITS + unit + weight_tap * 16, true);
            }
            input += input_pitch;
            weights += (job.target.channel_count + 31u) / 32 * 4 * GLOBAL_BLOCK_UNITS;
            remaining_chunk_count--;
        }
    };

    typedef typename Format::Accumulator Sums[Tile::ROWS][4][4];

    static DEVICE void multiply_stage(const uint4* stage, const Tile& tile, Sums& sums) {
        constexpr int INPUT_ROWS = (Tile::ROWS - 1) * STRIDE + TAPS;
        const int lane = tile.lane;
        const uint4* input = stage + lane / 16 * HALF_UNITS +
                             ((tile.warp_z + lane / 8 % 2) * SPAN_Y + tile.warp_y * STRIDE) * SPAN_X + tile.warp_x + lane % 8;
        const uint4* weights = stage + 2 * HALF_UNITS + (tile.warp_channel / 8 + lane / 16) * BLOCK_UNITS + lane % 16;
#pragma unroll
        for (int dx = 0; dx < TAPS; dx++) {
            if (TAPS == 2 && dx > (tile.phase & 1)) break;
            u32 a[INPUT_ROWS][4];
#pragma unroll
            for (int row = 0; row < INPUT_ROWS; row++) load_matrices(a[row], input + row * SPAN_X + dx % STRIDE * (Tile::X + 1) + dx / STRIDE);
#pragma unroll
            for (int dy = 0; dy < TAPS; dy++) {
                if (TAPS == 2 && dy > (tile.phase >> 1 & 1)) break;
#pragma unroll
                for (int block = 0; block < 4; block += 2) {
                    u32 b[4];
                    load_matrices(b, weights + block * BLOCK_UNITS + (dy * TAPS + dx) * 16);
#pragma unroll
                    for (int row = 0; row < Tile::ROWS; row++) {
                        multiply_add(sums[row][block], a[row * STRIDE + dy], b[0], b[1]);
                        multiply_add(sums[row][block + 1], a[row * STRIDE + dy], b[2], b[3]);
                    }
                }
            }
        }
    }

    static DEVICE void run(const Launch& launch) {
        const Job& job = launch.jobs[blockIdx.z];
        const Tile tile(launch, job);
        allow_next_grid();
        if (tile.is_empty) return;
        const int chunk_count = count_chunks<Format>(job.sources[0]) + count_chunks<Format>(job.sources[1]);
        const int stage_count = chunk_count * (TAPS == 2 ? 1 + (tile.phase >> 2) : TAPS);
        uint4* shared = (uint4*)get_shared_memory();
        Loader loader;
        Sums sums = {};
        wait_for_previous_grid();
        // The first STAGES - 1 iterations only fill the pipeline.
        int stage = 1 - STAGES, slot = 0;
#pragma unroll 1
        do {
            if (stage >= 0) {
                wait_for_copies<STAGES - 2>();
                __syncthreads();
            }
            if (stage + STAGES - 1 < stage_count) loader.load_stage(shared + slot * STAGE_UNITS, launch, job, tile);
            commit_copies();
            slot = slot + 1 == STAGES ? 0 : slot + 1;
            if (stage >= 0) multiply_stage(shared + slot * STAGE_UNITS, tile, sums);
        } while (++stage < stage_count);
        tile.template write<Format, TAPS == 1>(launch, job, sums);
    }
};
