// The convolution that reads the network's one-channel f16 input: 4×4×4 with stride 2 (STEM), or 3×3×3 with stride 1
// (FIRST). `Format` is that of its output. The reference is `convolve` in `src/nn/reference.rs`.
//
// The 16 terms of an mma are the 4 × 4 taps along y and x of one plane, with zero weights where the kernel has only 3.
// Shared memory holds the input as [z][y][x] pairs of neighbours along x, which are the words of an A fragment.
// The weights are one f16 chunk with only z taps, and are loaded straight into registers.
#pragma once
#include "mma_tile.cuh"

template <class Format, Operation OPERATION, class Tile> struct Stem {
    static_assert(Tile::CHANNELS == 32, "all warps share the weights");
    static constexpr int TAPS = OPERATION == STEM ? 4 : 3, STRIDE = OPERATION == STEM ? 2 : 1;
    static constexpr int SPAN_X = Tile::X + 2 / STRIDE, SPAN_Y = (Tile::Y - 1) * STRIDE + 4, SPAN_Z = (Tile::Z - 1) * STRIDE + TAPS;
    static constexpr int INPUT_BYTES = SPAN_X * SPAN_Y * SPAN_Z * 4;
    static constexpr KernelInfo INFO = {OPERATION, Format::IS_INT8, false, {Tile::X, Tile::Y, Tile::Z}, 32, Tile::THREADS,
                                        INPUT_BYTES > Tile::STATISTICS_BYTES ? INPUT_BYTES : Tile::STATISTICS_BYTES, 1};

    static DEVICE void run(const Launch& launch) {
        const Job& job = launch.jobs[blockIdx.z];
        const Tile tile(launch, job);
        allow_next_grid();
        if (tile.is_empty) return;
        const Tensor source = job.sources[0];
        u32* pairs = (u32*)get_shared_memory();
#pragma unroll 1
        for (u32 i = threadIdx.x; i < SPAN_X * SPAN_Y; i += Tile::THREADS) {
            const u32 x = (tile.x + i % SPAN_X) * STRIDE - 1, y = tile.y * STRIDE - 1 + i / SPAN_X;
            u32 column[SPAN_Z];
#pragma unroll
            for (int k = 0; k < SPAN_Z; k++) {
                const u32 z = tile.z * STRIDE - 1 + k;
                const f16* pair = (const f16*)source.data + ((long long)(int)(get_slot(source, z) * source.ny + y) * source.nx + (int)x);
                const bool is_inside = (y < (u32)source.ny) & (z < (u32)source.nz);
                const u32 low = is_inside & (x < (u32)source.nx) ? __ldg(pair) : 0;
                const u32 high = is_inside & (x + 1 < (u32)source.nx) ? __ldg(pair + 1) : 0;
                column[k] = low | high << 16;
            }
#pragma unroll
            for (int k = 0; k < SPAN_Z; k++) pairs[k * SPAN_X * SPAN_Y + i] = column[k];
        }
        __syncthreads();
        const int lane = tile.lane;
        const u32* input = pairs + (tile.warp_z * STRIDE * SPAN_Y + tile.warp_y * STRIDE + lane / 2 % 2) * SPAN_X +
                           tile.warp_x + lane / 4 + lane % 2 * (2 / STRIDE);
        const u32* weights = (const u32*)(launch.weights + tile.channel / 8 * TAPS * 16) + lane;
        float sums[Tile::ROWS][4][4] = {};
#pragma unroll
        for (int dz = 0; dz < TAPS; dz++) {
            u32 b[8];
#pragma unroll
            for (int i = 0; i < 8; i++) b[i] = __ldg(weights + (i / 2 * TAPS + dz) * 64 + i % 2 * 32);
#pragma unroll
            for (int row = 0; row < Tile::ROWS; row++) {
                u32 a[4];
#pragma unroll
                for (int i = 0; i < 4; i++) a[i] = input[((dz + i % 2 * STRIDE) * SPAN_Y + row * STRIDE + i / 2 * 2) * SPAN_X];
#pragma unroll
                for (int block = 0; block < 4; block++) multiply_add(sums[row][block], a, b[2 * block], b[2 * block + 1]);
            }
        }
        // No kernel writes the network's input, so only the epilogue depends on the previous one.
        wait_for_previous_grid();
        tile.template write<Format, false>(launch, job, sums);
    }
};
