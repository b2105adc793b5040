// Pooling and instance normalisation in f16. The references are `max_pool` and `normalise` in `src/nn/reference.rs`.
//
// A tile is a run of voxels in one chunk, and two threads share a voxel. blockIdx.x is the tile, blockIdx.y the chunk,
// and blockIdx.z the job.
#pragma once
#include "tensor.cuh"

DEVICE Voxel get_target_voxel(const Job& job, u32 index) {
    const u32 row = index / job.target.nx;
    return {int(index % job.target.nx), int(row % job.target.ny), int(row / job.target.ny) + job.first_plane};
}

// 2×2×2 maximum. It normalises a source that has statistics.
struct Pool {
    static constexpr int VOXELS = 128;
    static constexpr KernelInfo INFO = {POOL, false, false, {VOXELS, 1, 1}, 16, 2 * VOXELS, 0, 1};

    static DEVICE void run(const Launch& launch) {
        const Job& job = launch.jobs[blockIdx.z];
        const Tensor source = job.sources[0];
        const Voxel voxel = get_target_voxel(job, blockIdx.x * VOXELS + threadIdx.x / 2);
        const int channel = blockIdx.y * 16 + threadIdx.x % 2 * 8;
        allow_next_grid();
        wait_for_previous_grid();
        uint4 corners[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const Voxel corner = {2 * voxel.x + i % 2, 2 * voxel.y + i / 2 % 2, 2 * voxel.z + i / 4};
            corners[i] = load_global(get_vector<Float16>(source, corner, channel), voxel.z < job.end_plane);
        }
        if (source.statistics) {
            const Normalizer normalizer(source, launch.normalizations[0], blockIdx.y);
#pragma unroll
            for (int i = 0; i < 8; i++) corners[i] = normalizer.apply(corners[i]);
        }
        float maxima[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
#pragma unroll
            for (int c = 0; c < 8; c++) maxima[c] = i ? fmaxf(maxima[c], Float16::unpack(corners[i], c)) : Float16::unpack(corners[i], c);
        if (voxel.z < job.end_plane) *get_vector<Float16>(job.target, voxel, channel) = Float16::pack(maxima);
    }
};

// Normalises a whole target in place, with `normalizations[0]`.
struct Normalize {
    static constexpr int THREADS = 256, VOXELS_PER_THREAD = 4, VOXELS = THREADS / 2 * VOXELS_PER_THREAD;
    static constexpr KernelInfo INFO = {NORMALIZE, false, false, {VOXELS, 1, 1}, 16, THREADS, 0, 1};

    static DEVICE void run(const Launch& launch) {
        const Job& job = launch.jobs[blockIdx.z];
        // In reverse order, because the planes that the convolution wrote last are still in L2.
        const u32 first_index = (gridDim.x - 1 - blockIdx.x) * VOXELS + threadIdx.x / 2;
        allow_next_grid();
        wait_for_previous_grid();
        uint4 *addresses[VOXELS_PER_THREAD], vectors[VOXELS_PER_THREAD];
#pragma unroll
        for (int i = 0; i < VOXELS_PER_THREAD; i++) {
            const Voxel voxel = get_target_voxel(job, first_index + i * (THREADS / 2));
            addresses[i] = voxel.z < job.end_plane ? get_vector<Float16>(job.target, voxel, blockIdx.y * 16 + threadIdx.x % 2 * 8) : nullptr;
            vectors[i] = load_global(addresses[i], addresses[i]);
        }
        const Normalizer normalizer(job.target, launch.normalizations[0], blockIdx.y);
#pragma unroll
        for (int i = 0; i < VOXELS_PER_THREAD; i++)
            if (addresses[i]) *addresses[i] = normalizer.apply(vectors[i]);
    }
};
