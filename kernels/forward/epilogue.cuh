// The epilogue of every convolution: scale, bias, residual, activation and statistics, straight from registers.
//
// Each function handles the 8 channels from `channel` on, for ROWS voxels. `get_voxel(row)` returns a voxel, which
// may lie outside the job's planes, and `get_sum(row, c)` returns its accumulator for `channel + c`.
// `job` is passed by value, because the compiler would otherwise reload its fields after every store.
#pragma once
#include "tensor.cuh"

DEVICE bool is_computed(const Job& job, Voxel voxel) {
    return (voxel.x < job.target.nx) & (voxel.y < job.target.ny) & (voxel.z >= job.first_plane) & (voxel.z < job.end_plane);
}

DEVICE void load_parameters(float (&values)[8], const float* source) {
    const float4 low = __ldg((const float4*)source), high = __ldg((const float4*)source + 1);
    values[0] = low.x, values[1] = low.y, values[2] = low.z, values[3] = low.w;
    values[4] = high.x, values[5] = high.y, values[6] = high.z, values[7] = high.w;
}

// Writes a hidden layer that has no instance normalisation.
template <class Format, int ROWS, class GetVoxel, class GetSum>
DEVICE void write_activations(const Launch& launch, const Job job, int channel, GetVoxel get_voxel, GetSum get_sum) {
    const float slope = launch.slope;
    const bool has_residual = job.residual.channel_count;
    typename Format::Vector residuals[ROWS] = {};
    if (has_residual)
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            residuals[row] = load_global(get_vector<Format>(job.residual, get_voxel(row), channel), is_computed(job, get_voxel(row)));
    float scale[8], bias[8], gain[8];
    load_parameters(bias, launch.bias + channel);
    if (Format::IS_INT8) load_parameters(scale, launch.scale + channel), load_parameters(gain, launch.residual_gain + channel);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        float values[8];
#pragma unroll
        for (int c = 0; c < 8; c++) values[c] = Format::IS_INT8 ? fmaf(get_sum(row, c), scale[c], bias[c]) : get_sum(row, c) + bias[c];
        if (has_residual)
#pragma unroll
            for (int c = 0; c < 8; c++) values[c] = fmaf(Format::unpack(residuals[row], c), Format::IS_INT8 ? gain[c] : 1, values[c]);
#pragma unroll
        for (int c = 0; c < 8; c++) values[c] = Format::IS_INT8 ? values[c] : activate(values[c], slope);
        store_global(get_vector<Format>(job.target, get_voxel(row), channel), Format::pack(values), is_computed(job, get_voxel(row)));
    }
}

// Writes the network's f32 output.
template <class Format, int ROWS, class GetVoxel, class GetSum>
DEVICE void write_output(const Launch& launch, const Job job, int channel, GetVoxel get_voxel, GetSum get_sum) {
    const Tensor& target = job.target;
    float scale[8], bias[8];
    load_parameters(scale, launch.scale + channel), load_parameters(bias, launch.bias + channel);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const Voxel voxel = get_voxel(row);
        if (!is_computed(job, voxel)) continue;
        float* cell = (float*)target.data + (u64)((get_slot(target, voxel.z) * target.ny + voxel.y) * target.nx + voxel.x) * target.channel_count;
        float values[8];
#pragma unroll
        for (int c = 0; c < 8; c++) values[c] = activate(fmaf(get_sum(row, c), scale[c], bias[c]), launch.slope);
        if (target.channel_count % 4 == 0) {
#pragma unroll
            for (int c = 0; c < 8; c += 4)
                if (channel + c < target.channel_count) *(float4*)(cell + channel + c) = {values[c], values[c + 1], values[c + 2], values[c + 3]};
        } else {
#pragma unroll
            for (int c = 0; c < 8; c++)
                if (channel + c < target.channel_count) cell[channel + c] = values[c];
        }
    }
}

// Writes the f16 sums of a layer with instance normalisation, which has no bias or residual. Adds the warp's sum and
// sum of squares of channel `channel + lane / 4` to `statistics`.
template <int ROWS, class GetVoxel, class GetSum>
DEVICE void write_with_statistics(const Job job, int channel, GetVoxel get_voxel, GetSum get_sum, float (&statistics)[2]) {
    float totals[16] = {};
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const bool is_valid = is_computed(job, get_voxel(row));
        float values[8];
#pragma unroll
        for (int c = 0; c < 8; c++) {
            values[c] = get_sum(row, c);
            if (is_valid) totals[2 * c] += values[c], totals[2 * c + 1] += values[c] * values[c];
        }
        store_global(get_vector<Float16>(job.target, get_voxel(row), channel), Float16::pack(values), is_valid);
    }
    // A reduce-scatter over the 8 lanes that share the channels: each step halves the totals that a lane holds.
#pragma unroll
    for (int step = 0; step < 3; step++) {
        const int count = 8 >> step;
        const bool is_upper = threadIdx.x & 2 * count;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (i >= count) continue;
            const float low = totals[i], high = totals[count + i];
            totals[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, 2 * count);
        }
    }
    statistics[0] += totals[0], statistics[1] += totals[1];
}

// Adds `value` to element `index` of the target's statistics. In f64 the order of the additions is negligible.
DEVICE void add_statistic(const Job& job, int index, float value) {
    atomicAdd(job.target.statistics + blockIdx.x % STATISTICS_COPY_COUNT * 2 * job.target.channel_count + index, (double)value);
}
