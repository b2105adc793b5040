// Data layouts and reductions that the training kernels share.
//
// A tensor is a bf16 matrix. It has a row for each voxel, in the order [sample][z][y][x], and its channels are padded
// with zeros to a multiple of 32. A vector is 8 consecutive channels of one row: the 16 bytes that a thread moves at once.
// `src/nn/cuda/backward/arguments.rs` declares the same argument structures, and their sizes are compared on loading.
#pragma once

namespace training {

typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short bf16;

// The number of copies of each per-channel sum. Blocks add to different copies, which reduces contention.
constexpr int REPLICA_COUNT = 8;

// Division of a value below 2^31 by a run-time constant, as a multiplication and a shift.
struct Divisor {
    u32 value, multiplier, shift;

    DEVICE u32 divide(u32 dividend) const { return (u64)dividend * multiplier >> shift; }
    DEVICE u32 get_remainder(u32 dividend) const { return dividend - divide(dividend) * value; }
};

struct Voxel {
    u32 x, y, z, sample;
};

// The voxels of a batch of equal-sized samples.
struct Grid {
    Divisor nx, ny, nz;
    u32 row_count;

    DEVICE Voxel get_voxel(u32 row) const {
        const u32 line = nx.divide(row), plane = ny.divide(line), sample = nz.divide(plane);
        return {row - line * nx.value, line - plane * ny.value, plane - sample * nz.value, sample};
    }
    DEVICE u32 get_row(Voxel voxel) const {
        return ((voxel.sample * nz.value + voxel.z) * ny.value + voxel.y) * nx.value + voxel.x;
    }
    DEVICE bool contains(Voxel voxel) const { return (voxel.x < nx.value) & (voxel.y < ny.value) & (voxel.z < nz.value); }
};

// Returns `scale × voxel + (x, y, z)`. A negative coordinate wraps around, and so lies outside every grid.
DEVICE Voxel transform_voxel(Voxel voxel, u32 scale, int x, int y, int z) {
    return {voxel.x * scale + x, voxel.y * scale + y, voxel.z * scale + z, voxel.sample};
}

DEVICE void unpack_vector(float (&values)[8], uint4 packed) {
    const u32 pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int c = 0; c < 8; c++) values[c] = __uint_as_float(c % 2 ? pairs[c / 2] & 0xffff0000 : pairs[c / 2] << 16);
}

DEVICE uint4 pack_vector(const float (&v)[8]) {
    return uint4{pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])};
}

DEVICE uint4 add_vectors(uint4 first, uint4 second) {
    float sums[8], addends[8];
    unpack_vector(sums, first);
    unpack_vector(addends, second);
#pragma unroll
    for (int c = 0; c < 8; c++) sums[c] += addends[c];
    return pack_vector(sums);
}

// A panel is a matrix in shared memory with 4 vectors in each row. Returns the index of one of its vectors. The swizzle
// puts the same column of any 8 consecutive rows in different banks, so that `ldmatrix` has no conflicts.
DEVICE u32 get_panel_index(u32 row, u32 column) { return row * 4 + (column ^ (row >> 1 & 3)); }

// Sums per-thread totals over a block in a fixed order, and adds the results to `sums`, which is [32 channels][2].
// `totals` is [8 channels][2] for the vector `threadIdx.x % 4`. `scratch` holds 64 floats for each warp.
// Blocks add in any order, but sums of f32 values in f64 are almost always exact.
template <int THREAD_COUNT> DEVICE void add_channel_sums(float (&totals)[16], float* scratch, double* sums) {
    const int lane = threadIdx.x % 32;
    // In each round a lane sends half of its totals to a partner, and receives the partner's other half.
#pragma unroll
    for (int round = 0; round < 3; round++) {
        const int half = 8 >> round;
        const bool is_upper = lane & 2 * half;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (i >= half) continue;
            const float low = totals[i], high = totals[half + i];
            totals[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, 2 * half);
        }
    }
    float* channel_totals = scratch + threadIdx.x / 32 * 64 + (lane % 4 * 8 + lane / 4) * 2;
    channel_totals[0] = totals[0];
    channel_totals[1] = totals[1];
    __syncthreads();
    if (threadIdx.x < 64) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < THREAD_COUNT / 32; warp++) total += scratch[warp * 64 + threadIdx.x];
        atomicAdd(sums + threadIdx.x, (double)total);
    }
}

// Sums `value` over a block in a fixed order, and adds the result to `sum`. `scratch` holds a float for each warp.
template <int THREAD_COUNT> DEVICE void add_block_sum(float value, float* scratch, double* sum) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x == 0) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < THREAD_COUNT / 32; warp++) total += scratch[warp];
        atomicAdd(sum, (double)total);
    }
}

}  // namespace training
