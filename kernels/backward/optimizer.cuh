// Weight tying, gradient clipping, Adam and Muon. Their CPU version is `src/train/backend/optimizer.rs`.
//
// Parameters, gradients and moments are flat f32 arrays with one layout, whose padding stays zero.
#pragma once
#include "rearrange.cuh"

namespace training {

// Replaces the gradients in each group of tied parameters by their mean. A thread handles one group.
struct AverageTies : ElementwiseKernel {
    static constexpr u32 MAX_GROUP_SIZE = 24, NO_MEMBER = ~0u;
    struct Arguments {
        float* gradients;
        const u32* members;  // [MAX_GROUP_SIZE][group]: indices in `gradients`, or NO_MEMBER
        u32 group_count;
    };

    static DEVICE void run(const Arguments& arguments) {
        const u32 group = get_thread_index();
        if (group >= arguments.group_count) return;
        u32 members[MAX_GROUP_SIZE];
        float sum = 0, count = 0;
#pragma unroll
        for (u32 i = 0; i < MAX_GROUP_SIZE; i++) members[i] = arguments.members[i * arguments.group_count + group];
#pragma unroll
        for (u32 i = 0; i < MAX_GROUP_SIZE; i++) {
            sum += members[i] != NO_MEMBER ? arguments.gradients[members[i]] : 0;
            count += members[i] != NO_MEMBER;
        }
#pragma unroll
        for (u32 i = 0; i < MAX_GROUP_SIZE; i++)
            if (members[i] != NO_MEMBER) arguments.gradients[members[i]] = sum / count;
    }
};

// Adds the squares of `length` float4 values to `sum`.
struct SumSquares : ElementwiseKernel {
    static constexpr int SHARED_BYTES = THREAD_COUNT / 32 * 4;
    struct Arguments {
        const float4* values;
        double* sum;
        u32 length;
    };

    static DEVICE void run(const Arguments& arguments) {
        float sum = 0;
#pragma unroll 4
        for (u32 index = get_thread_index(); index < arguments.length; index += gridDim.x * THREAD_COUNT) {
            const float4 v = arguments.values[index];
            sum += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        }
        add_block_sum<THREAD_COUNT>(sum, (float*)get_shared_memory(), arguments.sum);
    }
};

// Updates Adam's parameters and the running statistics. For Muon's parameters it updates the momentum, and replaces the
// gradient by the Nesterov direction. A thread handles two values.
struct UpdateParameters : ElementwiseKernel {
    struct Arguments {
        float2 *parameters, *gradients, *first_moments, *second_moments;
        u32* rounded_parameters;  // bf16 pairs
        const double* squared_norm;
        u32 muon_end, adam_end, statistics_end;  // the three consecutive ranges, in pairs
        float max_gradient_norm, momentum, second_decay, epsilon;
        float adam_rate;          // divided by the first moment's bias correction
        float second_correction;  // the inverse root of the second moment's bias correction
        float statistics_weight;
    };

    static DEVICE void apply_adam(const Arguments& arguments, float gradient, float& value, float& first, float& second) {
        first += (1 - arguments.momentum) * (gradient - first);
        second += (1 - arguments.second_decay) * (gradient * gradient - second);
        value -= arguments.adam_rate * first / (sqrtf(second) * arguments.second_correction + arguments.epsilon);
    }

    static DEVICE void run(const Arguments& arguments) {
        const u32 index = get_thread_index();
        if (index >= arguments.statistics_end) return;
        float2 gradient = arguments.gradients[index];
        if (index >= arguments.adam_end) {
            float2& value = arguments.parameters[index];
            value.x += arguments.statistics_weight * (gradient.x - value.x);
            value.y += arguments.statistics_weight * (gradient.y - value.y);
            return;
        }
        const float clip_factor = fminf(arguments.max_gradient_norm / sqrtf((float)*arguments.squared_norm), 1);
        gradient = {gradient.x * clip_factor, gradient.y * clip_factor};
        float2 first = arguments.first_moments[index];
        if (index < arguments.muon_end) {
            first = {arguments.momentum * first.x + gradient.x, arguments.momentum * first.y + gradient.y};
            arguments.gradients[index] = {gradient.x + arguments.momentum * first.x, gradient.y + arguments.momentum * first.y};
        } else {
            float2 value = arguments.parameters[index], second = arguments.second_moments[index];
            apply_adam(arguments, gradient.x, value.x, first.x, second.x);
            apply_adam(arguments, gradient.y, value.y, first.y, second.y);
            arguments.parameters[index] = value;
            arguments.second_moments[index] = second;
            arguments.rounded_parameters[index] = pack_bf16(value.x, value.y);
        }
        arguments.first_moments[index] = first;
    }
};

// One 32×32 tile of `result = alpha × product + beta × addend + gamma × identity`. Pointers address the tile's origin.
struct TileProduct {
    const float *left, *right;
    const float* addend;  // may be null
    float* result;
    bf16* rounded_result;  // may be null
    u32 left_pitch, right_pitch, result_pitch;
    u32 depth;  // a multiple of 32
    float alpha, beta, gamma;
    u32 unused;
};

// Muon's matrix products in f32, which the iteration on the Gram matrix needs. blockIdx.x selects a `TileProduct`.
// The product is `left · rightᵀ` with IS_GRAM, and `leftᵀ · right` otherwise.
// Four groups of 64 threads divide the depth, and a thread computes 4×4 values.
template <bool IS_GRAM> struct MultiplyTiles {
    struct Arguments {
        const TileProduct* tiles;
        float alpha_factor, beta_offset;  // applied to each tile's `alpha` and `beta`
    };
    static constexpr int THREAD_COUNT = 256, STAGE_DEPTH = 128, SHARED_BYTES = 2 * STAGE_DEPTH * 32 * 4;

    // Loads the part of an operand that this thread stores in round `round`.
    static DEVICE float4 load_operand(const float* operand, u32 pitch, u32 first_depth, int round) {
        if (IS_GRAM) return *(const float4*)(operand + threadIdx.x % 32 * pitch + first_depth + 32 * round + threadIdx.x / 32 * 4);
        return *(const float4*)(operand + (first_depth + 32 * round + threadIdx.x / 8) * pitch + threadIdx.x % 8 * 4);
    }

    // A stage is [depth][32].
    static DEVICE void store_operand(float4* stage, int round, float4 values) {
        if (IS_GRAM) {
            float* column = (float*)stage + (32 * round + threadIdx.x / 32 * 4) * 32 + threadIdx.x % 32;
            column[0] = values.x, column[32] = values.y, column[64] = values.z, column[96] = values.w;
        } else {
            stage[256 * round + threadIdx.x] = values;
        }
    }

    static DEVICE void run(const Arguments& arguments) {
        const TileProduct tile = arguments.tiles[blockIdx.x];
        float4 *left = (float4*)get_shared_memory(), *right = left + STAGE_DEPTH * 8;
        const u32 group = threadIdx.x / 64, row = threadIdx.x / 8 % 8, column = threadIdx.x % 8;
        float sums[4][4] = {};
        for (u32 first_depth = 0; first_depth < tile.depth; first_depth += STAGE_DEPTH) {
            const u32 depth = tile.depth - first_depth < STAGE_DEPTH ? tile.depth - first_depth : STAGE_DEPTH;
            float4 loaded[4][2] = {};
#pragma unroll
            for (int round = 0; round < 4; round++) {
                if (32 * round >= depth) continue;
                loaded[round][0] = load_operand(tile.left, tile.left_pitch, first_depth, round);
                loaded[round][1] = load_operand(tile.right, tile.right_pitch, first_depth, round);
            }
#pragma unroll
            for (int round = 0; round < 4; round++) {
                store_operand(left, round, loaded[round][0]);
                store_operand(right, round, loaded[round][1]);
            }
            __syncthreads();
#pragma unroll 8
            for (u32 k = 0; k < depth / 4; k++) {
                const float4 a = left[(4 * k + group) * 8 + row], b = right[(4 * k + group) * 8 + column];
                const float a_values[4] = {a.x, a.y, a.z, a.w}, b_values[4] = {b.x, b.y, b.z, b.w};
#pragma unroll
                for (int i = 0; i < 16; i++) sums[i / 4][i % 4] += a_values[i / 4] * b_values[i % 4];
            }
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < 4; i++) left[256 * group + (4 * row + i) * 8 + column] = float4{sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
        __syncthreads();

        const u32 result_row = threadIdx.x / 8, index = result_row * tile.result_pitch + 4 * column;
        const float4 addend = tile.addend ? *(const float4*)(tile.addend + index) : float4{};
        float values[4] = {}, addends[4] = {addend.x, addend.y, addend.z, addend.w};
#pragma unroll
        for (int other = 0; other < 4; other++) {
            const float4 partial = left[256 * other + threadIdx.x];
            values[0] += partial.x, values[1] += partial.y, values[2] += partial.z, values[3] += partial.w;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = arguments.alpha_factor * tile.alpha * values[i] + arguments.beta_offset * addends[i] + tile.beta * addends[i];
            if (result_row == 4 * column + i) values[i] += tile.gamma;
        }
        *(float4*)(tile.result + index) = float4{values[0], values[1], values[2], values[3]};
        if (tile.rounded_result) *(uint2*)(tile.rounded_result + index) = uint2{pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3])};
    }
};

struct GramMatrix {
    const float* partials;  // [partial][size][size]
    float *gram, *product;
    u32 size, partial_count;
};

// Starts the Newton-Schulz iteration: sums a Gram matrix's partials, scales it to unit trace, and sets `product` to the
// identity over the direction's norm. blockIdx.y selects the matrix, and a thread handles one value.
struct NormalizeGram : ElementwiseKernel {
    static constexpr int SHARED_BYTES = THREAD_COUNT / 32 * 4;
    struct Arguments {
        const GramMatrix* matrices;
    };

    static DEVICE void run(const Arguments& arguments) {
        const GramMatrix matrix = arguments.matrices[blockIdx.y];
        const u32 length = matrix.size * matrix.size, index = get_thread_index();
        // `length` is a multiple of THREAD_COUNT, so whole blocks return.
        if (index >= length) return;
        float trace = 0, sum = 0, *warp_traces = (float*)get_shared_memory();
#pragma unroll 4
        for (u32 i = threadIdx.x; i < matrix.partial_count * matrix.size; i += THREAD_COUNT)
            trace += matrix.partials[i * matrix.size + i % matrix.size];
#pragma unroll 4
        for (u32 partial = 0; partial < matrix.partial_count; partial++) sum += matrix.partials[partial * length + index];
#pragma unroll
        for (int distance = 16; distance; distance /= 2) trace += __shfl_xor_sync(~0u, trace, distance);
        if (threadIdx.x % 32 == 0) warp_traces[threadIdx.x / 32] = trace;
        __syncthreads();
        trace = 0;
#pragma unroll
        for (int warp = 0; warp < THREAD_COUNT / 32; warp++) trace += warp_traces[warp];
        const float inverse_norm = 1 / (sqrtf(trace) + 1e-12f);
        matrix.gram[index] = sum * inverse_norm * inverse_norm;
        matrix.product[index] = index % (matrix.size + 1) == 0 ? inverse_norm : 0;
    }
};

}  // namespace training
