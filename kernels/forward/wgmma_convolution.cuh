// Plain, strided and transposed 3×3×3 convolution with `wgmma`, for sm_90a. The reference is `convolve` in
// `src/nn/reference.rs`.
//
// A tile is 8 × 8 × (CONSUMERS × PLANES) cells by N output channels, and one wgmma covers one plane of it, with
// row 8y + x. Blocks are persistent: blockIdx.y selects the channels, and a block takes every gridDim.x-th tile of
// all jobs.
//
// A stage is one input chunk with all 27 taps, in units of 16 bytes:
//   input    [half][z][y][x], with the halo, so that a tap only moves the start address of the descriptor. For
//            stride 2 the even x precede the odd x.
//   weights  [block of 8 columns][tap][half][column], as in global memory
//
// PRODUCERS warpgroups fill the stages in turn. The input passes through their registers, where it is prefetched
// before the stage is free, and normalised if the source has statistics. CONSUMERS warpgroups multiply PLANES planes
// each and run the epilogue. Each stage has one mbarrier that signals full and one that signals empty.
#pragma once
#include "epilogue.cuh"

template <class Format, Operation OPERATION, int N, int PLANES, int CONSUMERS, int PRODUCERS, int STAGES> struct WgmmaConvolution {
    static_assert(STAGES % PRODUCERS == 0, "each stage belongs to one producer");
    static constexpr bool IS_TRANSPOSED = OPERATION == TRANSPOSED;
    static_assert(!IS_TRANSPOSED || PLANES == 1, "the 8 phases take the place of the planes");
    static constexpr int STRIDE = OPERATION == STRIDED ? 2 : 1, TAPS = IS_TRANSPOSED ? 2 : 3, PADDING = !IS_TRANSPOSED;
    static constexpr int Z = CONSUMERS * PLANES, SPAN = 7 * STRIDE + TAPS, SPAN_Z = (Z - 1) * STRIDE + TAPS;
    static constexpr int PLANE_UNITS = SPAN * SPAN, LOADS_PER_PLANE = (2 * PLANE_UNITS + 127) / 128;
    // The halves are offset by 4 units in the banks, because adjacent threads write both.
    static constexpr int HALF_UNITS = (PLANE_UNITS * SPAN_Z + 3) / 8 * 8 + 4;
    static constexpr int BLOCK_UNITS = 27 * 16, WEIGHT_UNITS = N / 8 * BLOCK_UNITS, STAGE_UNITS = 2 * HALF_UNITS + WEIGHT_UNITS;
    static constexpr int ACCUMULATORS = IS_TRANSPOSED ? 8 : PLANES;
    static constexpr KernelInfo INFO = {OPERATION, Format::IS_INT8, true, {8, 8, Z}, N, 128 * (CONSUMERS + PRODUCERS),
                                        STAGES * (STAGE_UNITS + 1) * 16, STAGES};

    static DEVICE uint4* get_stage(u32 slot) { return (uint4*)get_shared_memory() + slot * STAGE_UNITS; }
    static DEVICE u64* get_full_barrier(u32 slot) { return (u64*)get_stage(STAGES) + slot; }
    static DEVICE u64* get_empty_barrier(u32 slot) { return get_full_barrier(STAGES + slot); }

    // Describes a K-major matrix without swizzling, whose core matrices are 8 contiguous units. `k_stride` separates
    // the two halves, and `row_stride` the groups of 8 rows. Adding n to the result advances it by n units.
    static DEVICE u64 make_descriptor(const uint4* start, u32 k_stride, u32 row_stride) {
        return (get_shared_address(start) / 16 & 0x3fff) | k_stride << 16 | (u64)row_stride << 32;
    }

    // Calls `process_tile(first cell)` for this block's tiles of `job`. `index` carries over to the next job.
    template <class ProcessTile> static DEVICE void for_each_tile(const Job& job, u32& index, ProcessTile process_tile) {
        constexpr int SHIFT = IS_TRANSPOSED;
        const u32 count_x = ((job.target.nx >> SHIFT) + 7u) / 8, count_y = ((job.target.ny >> SHIFT) + 7u) / 8;
        const u32 first_z = job.first_plane >> SHIFT, end_z = (job.end_plane + SHIFT) >> SHIFT;
        const u32 tile_count = count_x * count_y * ((end_z - first_z + Z - 1) / Z);
#pragma unroll 1
        for (; index < tile_count; index += gridDim.x) {
            const u32 row = index / count_x;
            process_tile(Voxel{int(index % count_x * 8), int(row % count_y * 8), int(row / count_y * Z + first_z)});
        }
        index -= tile_count;
    }

    // Fills the stage of `iteration` with `chunk` of the tile at `origin`.
    static DEVICE void produce_stage(const Launch& launch, const Job& job, Voxel origin, u32 chunk, u32 chunk_count, u32 iteration) {
        const u32 thread = threadIdx.x % 128, slot = iteration % STAGES;
        uint4* stage = get_stage(slot);
        const auto load_weights = [&] {
            const uint4* weights = launch.weights + (chunk * gridDim.y + blockIdx.y) * WEIGHT_UNITS;
            if (thread == 0) copy_bulk(stage + 2 * HALF_UNITS, weights, 16 * WEIGHT_UNITS, get_full_barrier(slot));
        };
        if (iteration < STAGES) {
            load_weights();
            wait_for_previous_grid();
        }

        const u32 first_chunk_count = count_chunks<Format>(job.sources[0]), source_index = chunk >= first_chunk_count;
        const u32 source_chunk = chunk - source_index * first_chunk_count;
        const Tensor source = job.sources[source_index];
        const u32 chunk_pitch = 2 * source.nx * source.ny, plane_pitch = chunk_pitch * count_chunks<Format>(source);
        const auto get_z = [&](int plane) { return u32(origin.z * STRIDE - PADDING + plane); };
        uint4 vectors[LOADS_PER_PLANE][SPAN_Z];
        bool is_inside[LOADS_PER_PLANE];
#pragma unroll
        for (int i = 0; i < LOADS_PER_PLANE; i++) {
            const u32 voxel = thread / 2 + 64 * i, column = voxel % SPAN;
            const u32 offset_x = STRIDE == 1 ? column : column <= 8 ? 2 * column : 2 * (column - 8) - 1;
            const u32 x = origin.x * STRIDE - PADDING + offset_x, y = origin.y * STRIDE - PADDING + voxel / SPAN;
            const u32 offset = source_chunk * chunk_pitch + 2 * (y * source.nx + x) + thread % 2;
            is_inside[i] = (voxel < PLANE_UNITS) & (x < (u32)source.nx) & (y < (u32)source.ny);
#pragma unroll
            for (int plane = 0; plane < SPAN_Z; plane++)
                vectors[i][plane] = load_global((const uint4*)source.data + (get_slot(source, get_z(plane)) * plane_pitch + offset),
                                                is_inside[i] & (get_z(plane) < (u32)source.nz));
        }
        if (!Format::IS_INT8 && source.statistics) {
            const Normalizer normalizer(source, launch.normalizations[source_index], source_chunk);
#pragma unroll
            for (int i = 0; i < LOADS_PER_PLANE; i++)
#pragma unroll
                for (int plane = 0; plane < SPAN_Z; plane++)
                    if (is_inside[i] & (get_z(plane) < (u32)source.nz)) vectors[i][plane] = normalizer.apply(vectors[i][plane]);
        }

        if (iteration >= STAGES) {
            wait_for_phase(get_empty_barrier(slot), (iteration / STAGES - 1) % 2);
            // If `chunk_count` divides STAGES, a slot always holds the same chunk, and its weights stay resident.
            if (STAGES % chunk_count) load_weights();
        }
#pragma unroll
        for (int i = 0; i < LOADS_PER_PLANE; i++)
#pragma unroll
            for (int plane = 0; plane < SPAN_Z; plane++)
                if (thread / 2 + 64 * i < PLANE_UNITS) stage[thread % 2 * HALF_UNITS + plane * PLANE_UNITS + thread / 2 + 64 * i] = vectors[i][plane];
        fence_async_proxy();
        __syncwarp();
        if (thread % 32 == 0) arrive_at_barrier(get_full_barrier(slot));
    }

    typedef typename Format::Accumulator Sums[ACCUMULATORS][N / 2];

    static DEVICE void pin_sums(Sums& sums) {
#pragma unroll
        for (int i = 0; i < ACCUMULATORS * N / 2; i++) pin_register(sums[i / (N / 2)][i % (N / 2)]);
    }

    static DEVICE void consume_stage(Sums& sums, int consumer, u32 iteration) {
        const u32 slot = iteration % STAGES;
        const u64 a = make_descriptor(get_stage(slot) + consumer * PLANES * STRIDE * PLANE_UNITS, HALF_UNITS, STRIDE * SPAN);
        const u64 b = make_descriptor(get_stage(slot) + 2 * HALF_UNITS, 8, BLOCK_UNITS);
        wait_for_phase(get_full_barrier(slot), iteration / STAGES % 2);
        pin_sums(sums);
        fence_wgmma();
#pragma unroll
        for (int tap = 0; tap < 27; tap++) {
            const int dx = tap % 3, dy = tap / 3 % 3, dz = tap / 9;
            if (IS_TRANSPOSED) {
                // Along an axis, weight 1 gives the even output; weights 2 and 0 give the odd one from this cell and the next.
                const int phase = (dx != 1) + 2 * (dy != 1) + 4 * (dz != 1);
                multiply_add_async(sums[phase % ACCUMULATORS], a + (dz == 0) * PLANE_UNITS + (dy == 0) * SPAN + (dx == 0), b + 16 * tap);
            } else {
#pragma unroll
                for (int plane = 0; plane < PLANES; plane++)
                    multiply_add_async(sums[plane], a + (plane * STRIDE + dz) * PLANE_UNITS + dy * SPAN + dx % STRIDE * 9 + dx / STRIDE, b + 16 * tap);
            }
        }
        commit_wgmmas();
        wait_for_wgmmas<0>();
        pin_sums(sums);
        if (threadIdx.x % 32 == 0) arrive_at_barrier(get_empty_barrier(slot));
    }

    static DEVICE int get_own_channel(int group) { return blockIdx.y * N + 32 * group + threadIdx.x % 4 * 8; }

    // A thread holds two voxels of each accumulator, in adjacent rows. `origin` is the first cell of its warpgroup.
    static DEVICE void write_tile(const Launch& launch, const Job& job, Voxel origin, const Sums& sums, float (&statistics)[N / 32][2]) {
        const int x = origin.x + threadIdx.x % 32 / 4, y = origin.y + threadIdx.x / 32 % 4 * 2;
        const auto get_voxel = [&](int row) {
            const int index = row / 2;
            return IS_TRANSPOSED ? Voxel{2 * x + index % 2, 2 * (y + row % 2) + index / 2 % 2, 2 * origin.z + index / 4}
                                 : Voxel{x, y + row % 2, origin.z + index};
        };
        const auto get_sum = [&](int group, int row, int c) { return (float)sums[row / 2][16 * group + c / 2 * 4 + row % 2 * 2 + c % 2]; };
        if (!Format::IS_INT8 && job.target.statistics) {
#pragma unroll
            for (int group = 0; group < N / 32; group++)
                write_with_statistics<2 * ACCUMULATORS>(job, get_own_channel(group), get_voxel,
                                                        [&](int row, int c) { return get_sum(group, row, c); }, statistics[group]);
            return;
        }
        // The registers that the accumulators leave free limit the residuals that are loaded together.
        constexpr int ROWS = ACCUMULATORS * N < 192 ? 2 * ACCUMULATORS : Format::IS_INT8 && ACCUMULATORS % 2 == 0 ? 4 : 2;
#pragma unroll
        for (int group = 0; group < N / 32; group++)
#pragma unroll
            for (int first = 0; first < 2 * ACCUMULATORS; first += ROWS)
                write_activations<Format, ROWS>(launch, job, get_own_channel(group), [&](int row) { return get_voxel(first + row); },
                                                [&](int row, int c) { return get_sum(group, first + row, c); });
    }

    static DEVICE void run(const Launch& launch) {
        allow_next_grid();
        if (threadIdx.x < STAGES) {
            initialize_barrier(get_full_barrier(threadIdx.x), 4);
            initialize_barrier(get_empty_barrier(threadIdx.x), 4 * CONSUMERS);
            fence_async_proxy();
        }
        __syncthreads();
        // The shuffle tells the compiler that the value is uniform in the warp.
        const int warpgroup = __shfl_sync(~0u, (int)threadIdx.x / 128, 0);
        const u32 chunk_count = count_chunks<Format>(launch.jobs[0].sources[0]) + count_chunks<Format>(launch.jobs[0].sources[1]);
        u32 tile_index = blockIdx.x, iteration = 0;
        if (warpgroup >= CONSUMERS) {
#pragma unroll 1
            for (int job_index = 0; job_index < launch.job_count; job_index++) {
                const Job& job = launch.jobs[job_index];
                for_each_tile(job, tile_index, [&](Voxel origin) {
#pragma unroll 1
                    for (u32 chunk = 0; chunk < chunk_count; chunk++, iteration++)
                        if (iteration % PRODUCERS == warpgroup - CONSUMERS) produce_stage(launch, job, origin, chunk, chunk_count, iteration);
                });
            }
            return;
        }
        wait_for_previous_grid();
#pragma unroll 1
        for (int job_index = 0; job_index < launch.job_count; job_index++) {
            const Job& job = launch.jobs[job_index];
            float statistics[N / 32][2] = {};
            for_each_tile(job, tile_index, [&](Voxel origin) {
                Sums sums = {};
#pragma unroll 1
                for (u32 chunk = 0; chunk < chunk_count; chunk++) consume_stage(sums, warpgroup, iteration++);
                write_tile(launch, job, {origin.x, origin.y, origin.z + warpgroup * PLANES}, sums, statistics);
            });
            if (!Format::IS_INT8 && job.target.statistics)
#pragma unroll
                for (int i = 0; i < N / 16; i++)
                    add_statistic(job, 2 * (get_own_channel(i / 2) + threadIdx.x % 32 / 4) + i % 2, statistics[i / 2][i % 2]);
        }
    }
};
