// `activation(normalization(raw + bias) + residual)` and its gradient. The f64 reference is
// `src/nn/cuda/backward/reference.rs`.
//
// The statistics are over all rows of the tensor: a batch, or one map. Without `sums`, a batch normalization uses its
// stored statistics.
// Four threads share a row's 32 channels. blockIdx.y selects the channels, and the blocks along x stride over the rows.
#pragma once
#include "common.cuh"

namespace training {

struct NormalizationArguments {
    const uint4* raw;
    const uint4* residual;     // may be null
    uint4* output;             // forward: the result; backward: its gradient, which is replaced by that of `raw`
    uint4* residual_gradient;  // may be null
    const double* sums;        // [replica][channel][sum, sum of squares] of `raw`; may be null
    double* gradient_sums;     // [replica][channel][sum, sum of products with centred `raw`], then [replica] for the slope
    const float* parameters;
    float* gradients;          // laid out like `parameters`
    u32 bias, gain, shift, slope, mean, variance;  // offsets in `parameters`, or NO_PARAMETER
                               // without a normalization, `shift` equals `bias`
    float constant_slope;      // without a learned slope: 1 for no activation, 0 for ReLU
    float epsilon;
    u32 row_count, channel_count;
    u32 is_accumulating;       // whether the residual's gradient is added to `residual_gradient`
};

constexpr u32 NO_PARAMETER = ~0u;

struct NormalizationKernel {
    typedef NormalizationArguments Arguments;
    static constexpr int THREAD_COUNT = 256, ROWS = THREAD_COUNT / 4, UNROLL = 2;
    // Shared memory holds these per-channel coefficients, and then scratch space for reductions.
    enum Coefficient { FACTOR, SHIFT, MEAN, LINEAR, CONSTANT, COEFFICIENT_COUNT };
    static constexpr int SHARED_BYTES = (COEFFICIENT_COUNT * 32 + THREAD_COUNT / 32 * 65) * 4;

    struct Statistics {
        float mean, variance, inverse_deviation, factor;
    };

    static DEVICE float* get_coefficients(Coefficient kind) { return (float*)get_shared_memory() + 32 * kind; }

    static DEVICE void load_coefficients(float (&values)[8], Coefficient kind) {
#pragma unroll
        for (int c = 0; c < 8; c++) values[c] = get_coefficients(kind)[threadIdx.x % 4 * 8 + c];
    }

    static DEVICE void sum_replicas(const Arguments& arguments, const double* sums, double& first, double& second) {
        first = second = 0;
#pragma unroll
        for (int replica = 0; replica < REPLICA_COUNT; replica++) {
            const double* pair = sums + (replica * arguments.channel_count + blockIdx.y * 32 + threadIdx.x) * 2;
            first += pair[0], second += pair[1];
        }
    }

    // Stores FACTOR, SHIFT and MEAN of the block's channel `threadIdx.x`, which must be below 32.
    static DEVICE Statistics store_affine_coefficients(const Arguments& arguments) {
        const float* parameters = arguments.parameters + blockIdx.y * 32 + threadIdx.x;
        Statistics statistics = {0, 1, 1, 1};
        float shift = parameters[arguments.shift];
        if (arguments.gain != NO_PARAMETER) {
            const float gain = parameters[arguments.gain];
            if (arguments.sums) {
                double sum, square_sum;
                sum_replicas(arguments, arguments.sums, sum, square_sum);
                const double weight = 1.0 / arguments.row_count, mean = sum * weight, variance = square_sum * weight - mean * mean;
                statistics.mean = mean;
                statistics.variance = variance < 0 ? 0 : variance;
            } else {
                statistics.mean = parameters[arguments.mean] - parameters[arguments.bias];
                statistics.variance = parameters[arguments.variance];
            }
            statistics.inverse_deviation = 1 / sqrtf(statistics.variance + arguments.epsilon);
            statistics.factor = gain * statistics.inverse_deviation;
            shift = fmaf(-statistics.mean, statistics.factor, shift);
        }
        get_coefficients(FACTOR)[threadIdx.x] = statistics.factor;
        get_coefficients(SHIFT)[threadIdx.x] = shift;
        get_coefficients(MEAN)[threadIdx.x] = statistics.mean;
        return statistics;
    }

    static DEVICE float get_slope(const Arguments& arguments) {
        return arguments.slope == NO_PARAMETER ? arguments.constant_slope : arguments.parameters[arguments.slope];
    }

    // Calls `process(index, raw, preactivation, gradient)` for each of this thread's vectors, after a barrier.
    template <bool HAS_GRADIENT, class Process> static DEVICE void for_each_vector(const Arguments& arguments, Process process) {
        __syncthreads();
        float factors[8], shifts[8];
        load_coefficients(factors, FACTOR);
        load_coefficients(shifts, SHIFT);
        const u32 pitch = arguments.channel_count / 8, column = blockIdx.y * 4 + threadIdx.x % 4;
#pragma unroll 1
        for (u32 row = blockIdx.x * UNROLL * ROWS + threadIdx.x / 4; row < arguments.row_count; row += gridDim.x * UNROLL * ROWS) {
            uint4 packed[UNROLL][3] = {};
#pragma unroll
            for (int i = 0; i < UNROLL; i++) {
                const u32 index = (row + i * ROWS) * pitch + column;
                if (row + i * ROWS >= arguments.row_count) continue;
                packed[i][0] = arguments.raw[index];
                if (arguments.residual) packed[i][1] = arguments.residual[index];
                if (HAS_GRADIENT) packed[i][2] = arguments.output[index];
            }
#pragma unroll
            for (int i = 0; i < UNROLL; i++) {
                if (row + i * ROWS >= arguments.row_count) continue;
                float raw[8], preactivation[8], gradient[8];
                unpack_vector(raw, packed[i][0]);
                unpack_vector(preactivation, packed[i][1]);
                unpack_vector(gradient, packed[i][2]);
#pragma unroll
                for (int c = 0; c < 8; c++) preactivation[c] += fmaf(raw[c], factors[c], shifts[c]);
                process((row + i * ROWS) * pitch + column, raw, preactivation, gradient);
            }
        }
    }
};

// The forward pass. A batch normalization also stores the batch's statistics in `gradients`.
struct Normalize : NormalizationKernel {
    static DEVICE void run(const Arguments& arguments) {
        const float slope = get_slope(arguments);
        if (threadIdx.x < 32) {
            const Statistics statistics = store_affine_coefficients(arguments);
            const u32 channel = blockIdx.y * 32 + threadIdx.x;
            if (blockIdx.x == 0 && arguments.mean != NO_PARAMETER) {
                // The normalization cancels the bias, so `raw` omits it, but inference adds it.
                const float* parameters = arguments.parameters + channel;
                arguments.gradients[arguments.mean + channel] =
                    arguments.sums ? statistics.mean + parameters[arguments.bias] : parameters[arguments.mean];
                arguments.gradients[arguments.variance + channel] = statistics.variance;
            }
        }
        for_each_vector<false>(arguments, [&](u32 index, float (&)[8], float (&values)[8], float (&)[8]) {
#pragma unroll
            for (int c = 0; c < 8; c++) values[c] = values[c] < 0 ? values[c] * slope : values[c];
            arguments.output[index] = pack_vector(values);
        });
    }
};

// The first backward pass, which computes `gradient_sums`.
struct SumNormalizationGradient : NormalizationKernel {
    static DEVICE void run(const Arguments& arguments) {
        const float slope = get_slope(arguments);
        if (threadIdx.x < 32) store_affine_coefficients(arguments);
        __syncthreads();
        float means[8], totals[16] = {}, slope_total = 0;
        load_coefficients(means, MEAN);
        for_each_vector<true>(arguments, [&](u32, float (&raw)[8], float (&preactivation)[8], float (&gradient)[8]) {
#pragma unroll
            for (int c = 0; c < 8; c++) {
                slope_total += gradient[c] * fminf(preactivation[c], 0);
                const float inner = preactivation[c] > 0 ? gradient[c] : gradient[c] * slope;
                totals[2 * c] += inner, totals[2 * c + 1] += inner * (raw[c] - means[c]);
            }
        });
        float* scratch = get_coefficients(COEFFICIENT_COUNT);
        const u32 replica = blockIdx.x % REPLICA_COUNT;
        add_channel_sums<THREAD_COUNT>(totals, scratch, arguments.gradient_sums + (replica * arguments.channel_count + blockIdx.y * 32) * 2);
        if (arguments.slope == NO_PARAMETER) return;
        double* slope_sums = arguments.gradient_sums + REPLICA_COUNT * arguments.channel_count * 2;
        add_block_sum<THREAD_COUNT>(slope_total, scratch + 2 * THREAD_COUNT, slope_sums + replica);
    }
};

// The second backward pass, which computes the gradients of `raw` and `residual` and adds those of the parameters.
struct BackwardNormalization : NormalizationKernel {
    static DEVICE void run(const Arguments& arguments) {
        const float slope = get_slope(arguments);
        if (threadIdx.x < 32) {
            double sum, centred_sum;
            sum_replicas(arguments, arguments.gradient_sums, sum, centred_sum);
            const Statistics statistics = store_affine_coefficients(arguments);
            const float gain_gradient = (float)centred_sum * statistics.inverse_deviation;
            // Each row also moves the mean and the variance.
            const float row_factor = arguments.sums ? statistics.factor / arguments.row_count : 0;
            const float linear = -row_factor * gain_gradient * statistics.inverse_deviation;
            get_coefficients(LINEAR)[threadIdx.x] = linear;
            get_coefficients(CONSTANT)[threadIdx.x] = -row_factor * (float)sum - linear * statistics.mean;
            if (blockIdx.x == 0) {
                float* gradients = arguments.gradients + blockIdx.y * 32 + threadIdx.x;
                gradients[arguments.shift] += (float)sum;
                if (arguments.gain != NO_PARAMETER) gradients[arguments.gain] += gain_gradient;
            }
        } else if (threadIdx.x == 32 && blockIdx.x + blockIdx.y == 0 && arguments.slope != NO_PARAMETER) {
            double sum = 0;
#pragma unroll
            for (int replica = 0; replica < REPLICA_COUNT; replica++)
                sum += arguments.gradient_sums[REPLICA_COUNT * arguments.channel_count * 2 + replica];
            arguments.gradients[arguments.slope] += (float)sum;
        }
        __syncthreads();
        float factors[8], linears[8], constants[8];
        load_coefficients(factors, FACTOR);
        load_coefficients(linears, LINEAR);
        load_coefficients(constants, CONSTANT);
        for_each_vector<true>(arguments, [&](u32 index, float (&raw)[8], float (&preactivation)[8], float (&gradient)[8]) {
#pragma unroll
            for (int c = 0; c < 8; c++) {
                gradient[c] = preactivation[c] > 0 ? gradient[c] : gradient[c] * slope;
                raw[c] = gradient[c] * factors[c] + (raw[c] * linears[c] + constants[c]);
            }
            arguments.output[index] = pack_vector(raw);
            if (!arguments.residual_gradient) return;
            const uint4 packed = pack_vector(gradient);
            arguments.residual_gradient[index] =
                arguments.is_accumulating ? add_vectors(packed, arguments.residual_gradient[index]) : packed;
        });
    }
};

}  // namespace training
