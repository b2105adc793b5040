// The accumulators of one block of an `mma.sync` kernel.
//
// The 16 rows of an mma are 8 cells along x in each of 2 planes. A warp holds ROWS such tiles along y, for 32 output
// channels. A block has WARPS_X × WARPS_Y × WARPS_Z warps in space, and WARPS_N along the channels.
//
// blockIdx.x is the tile, blockIdx.y the phase and the channels, and blockIdx.z the job.
#pragma once
#include "epilogue.cuh"

template <int ROWS_, int WARPS_X, int WARPS_Y, int WARPS_Z, int WARPS_N> struct MmaTile {
    static constexpr int ROWS = ROWS_, SPATIAL_WARPS = WARPS_X * WARPS_Y * WARPS_Z;
    static constexpr int X = 8 * WARPS_X, Y = ROWS * WARPS_Y, Z = 2 * WARPS_Z, CHANNELS = 32 * WARPS_N;
    static constexpr int THREADS = 32 * SPATIAL_WARPS * WARPS_N;
    static constexpr int STATISTICS_BYTES = SPATIAL_WARPS * CHANNELS * 2 * sizeof(float);

    int x, y, z, channel;                      // the block's first cell and channel
    int warp_x, warp_y, warp_z, warp_channel;  // the warp's offset from them
    int lane, phase;
    bool is_empty;  // the grid is sized for the largest job

    DEVICE MmaTile(const Launch& launch, const Job& job) {
        const int shift = launch.phase_count - 1;
        const u32 count_x = ((job.target.nx >> shift) + X - 1) / X, count_y = ((job.target.ny >> shift) + Y - 1) / Y;
        x = blockIdx.x % count_x * X;
        y = blockIdx.x / count_x % count_y * Y;
        z = blockIdx.x / count_x / count_y * Z + (job.first_plane >> shift);
        is_empty = z << shift >= job.end_plane;
        phase = shift ? blockIdx.y % 8 : 0;
        channel = (blockIdx.y >> 3 * shift) * CHANNELS;
        const int warp = threadIdx.x / 32;
        lane = threadIdx.x % 32;
        warp_x = warp % WARPS_X * 8;
        warp_y = warp / WARPS_X % WARPS_Y * ROWS;
        warp_z = warp / (WARPS_X * WARPS_Y) % WARPS_Z * 2;
        warp_channel = warp / SPATIAL_WARPS * 32;
    }

    // Runs the epilogue on `sums`, which is [row][block of 8 columns][fragment]. It overwrites shared memory.
    template <class Format, bool CAN_BE_OUTPUT, class Accumulator>
    DEVICE void write(const Launch& launch, const Job& job, const Accumulator (&sums)[ROWS][4][4]) const {
        const int step = launch.phase_count, own_channel = channel + warp_channel + lane % 4 * 8;
        const auto get_voxel = [&](int row) {
            return Voxel{(x + warp_x + lane / 4) * step + (phase & 1), (y + warp_y + row % ROWS) * step + (phase >> 1 & 1),
                         (z + warp_z + row / ROWS) * step + (phase >> 2)};
        };
        const auto get_sum = [&](int row, int c) { return (float)sums[row % ROWS][c / 2][row / ROWS * 2 + c % 2]; };
        if (CAN_BE_OUTPUT && launch.is_output) {
            write_output<Format, 2 * ROWS>(launch, job, own_channel, get_voxel, get_sum);
        } else if (!Format::IS_INT8 && job.target.statistics) {
            float statistics[2] = {};
            write_with_statistics<2 * ROWS>(job, own_channel, get_voxel, get_sum, statistics);
            float* shared = (float*)get_shared_memory();
            const int index = threadIdx.x / 32 % SPATIAL_WARPS * CHANNELS + own_channel - channel + lane / 4;
            __syncthreads();
            shared[2 * index] = statistics[0], shared[2 * index + 1] = statistics[1];
            __syncthreads();
            for (int i = threadIdx.x; i < 2 * CHANNELS; i += THREADS) {
                float total = 0;
#pragma unroll
                for (int warp = 0; warp < SPATIAL_WARPS; warp++) total += shared[warp * 2 * CHANNELS + i];
                add_statistic(job, 2 * channel + i, total);
            }
        } else {
            // One plane at a time, which bounds the registers that hold residuals.
#pragma unroll
            for (int first = 0; first < 2 * ROWS; first += ROWS)
                write_activations<Format, ROWS>(launch, job, own_channel, [&](int row) { return get_voxel(first + row); },
                                                [&](int row, int c) { return get_sum(first + row, c); });
        }
    }
};
