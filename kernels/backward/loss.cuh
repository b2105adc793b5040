// The compact network's loss and its gradient. It mirrors the f64 version in `src/train/loss/`, with which it is
// compared at start-up. A thread handles one output cell.
#pragma once
#include "common.cuh"

namespace training {

struct Label {
    float position[3];  // in cells
    float peak[3];      // the nearest cell
    float z_axis[3], x_axis[3];
    float class_target;
};

struct SampleTruth {
    const float* contents;  // the three grids at the origin of a rotated view, as in `VolumeView`; may be null
    int strides[3];
    u32 grid_length;
    u32 first_label, end_label;
};

struct LossArguments {
    const uint4* output;
    uint4* gradient;
    const SampleTruth* samples;
    const Label* labels;
    double* totals;  // indexed by `CompactLossKernel::Total`
    Grid grid;
    float inverse_sample_count;
};

struct CompactLossKernel {
    typedef LossArguments Arguments;
    enum Total { OCCUPANCY, OFFSET, DIRECTION, TWIST, KIND, CONTENTS, PEAK_COUNT, POSE_WEIGHT };
    static constexpr int THREAD_COUNT = 128, WARP_COUNT = THREAD_COUNT / 32, SHARED_BYTES = 8 * WARP_COUNT * 4;
    // In cells of 8 Å: the deviation of the occupancy peak, the radius of the pose terms, and the deviation of their weights.
    static constexpr float PEAK_SIGMA = 5.0f / 8, POSE_RADIUS = 14.0f / 8, POSE_SIGMA = 1;
    static constexpr float CONTENTS_WEIGHT = 0.004f;

    struct Target {
        float occupancy;  // exactly 1 in a peak cell
        float pose_weight;  // 0 unless `label` is within POSE_RADIUS
        const Label* label;
    };

    static DEVICE float get_squared_distance(const float (&position)[3], float x, float y, float z) {
        x -= position[0], y -= position[1], z -= position[2];
        return fmaf(x, x, fmaf(y, y, z * z));
    }

    static DEVICE Target get_target(const Arguments& arguments, Voxel cell) {
        const SampleTruth& sample = arguments.samples[cell.sample];
        float min_excess = 1e30f, min_distance = POSE_RADIUS * POSE_RADIUS;
        const Label* nearest = nullptr;
        for (const Label* label = arguments.labels + sample.first_label; label < arguments.labels + sample.end_label; label++) {
            const float distance = get_squared_distance(label->position, cell.x, cell.y, cell.z);
            const float excess = distance - get_squared_distance(label->position, label->peak[0], label->peak[1], label->peak[2]);
            min_excess = fminf(min_excess, excess);
            if (distance < min_distance) min_distance = distance, nearest = label;
        }
        return {min_excess <= 0 ? 1 : fminf(expf(-0.5f / (PEAK_SIGMA * PEAK_SIGMA) * min_excess), 0.9999999f),
                nearest ? expf(-0.5f / (POSE_SIGMA * POSE_SIGMA) * min_distance) : 0, nearest};
    }

    static DEVICE void add_total(const Arguments& arguments, int total, float value) {
        add_block_sum<THREAD_COUNT>(value, (float*)get_shared_memory() + total * WARP_COUNT, arguments.totals + total);
    }
};

// Computes the two totals by which the batch's terms are divided.
struct CountCompactTargets : CompactLossKernel {
    static DEVICE void run(const Arguments& arguments) {
        const u32 row = blockIdx.x * THREAD_COUNT + threadIdx.x;
        const Target target = row < arguments.grid.row_count ? get_target(arguments, arguments.grid.get_voxel(row)) : Target{};
        add_total(arguments, PEAK_COUNT, target.occupancy == 1);
        add_total(arguments, POSE_WEIGHT, target.pose_weight);
    }
};

struct CompactLoss : CompactLossKernel {
    // Each of these returns `weight` times a term, and replaces the term's outputs by their gradients.

    // `−positive · (1 − p)^EXPONENT · log p − negative · p^EXPONENT · log(1 − p)`, for an EXPONENT of 0 or 2.
    template <int EXPONENT> static DEVICE float apply_focal_loss(float& logit, float weight, float positive, float negative) {
        const float exponential = expf(-fabsf(logit)), log_sum = log1pf(exponential), larger = 1 / (1 + exponential);
        const float p = logit > 0 ? larger : exponential * larger, q = logit > 0 ? exponential * larger : larger;
        const float log_p = fminf(logit, 0) - log_sum, log_q = fminf(-logit, 0) - log_sum;
        positive *= EXPONENT ? q * q : 1, negative *= EXPONENT ? p * p : 1;
        logit = weight * (positive * (EXPONENT * p * log_p - q) - negative * (EXPONENT * q * log_q - p));
        return weight * (-positive * log_p - negative * log_q);
    }

    // The Euclidean distance, smoothed at zero.
    template <int LENGTH> static DEVICE float apply_distance_loss(float* values, float weight, const float (&target)[LENGTH]) {
        float squared_distance = 1e-6f;
#pragma unroll
        for (int i = 0; i < LENGTH; i++) values[i] -= target[i], squared_distance += values[i] * values[i];
        const float distance = sqrtf(squared_distance);
#pragma unroll
        for (int i = 0; i < LENGTH; i++) values[i] *= weight / distance;
        return weight * distance;
    }

    static DEVICE void apply_cell_loss(const Arguments& arguments, u32 row, float (&terms)[PEAK_COUNT]) {
        float values[24], vector[8];
#pragma unroll
        for (int i = 0; i < 24; i++) {
            if (i % 8 == 0) unpack_vector(vector, arguments.output[4 * row + i / 8]);
            values[i] = vector[i % 8];
        }
        const Voxel cell = arguments.grid.get_voxel(row);
        const Target target = get_target(arguments, cell);
        const float vacancy = (1 - target.occupancy) * (1 - target.occupancy), peak_count = fmaxf(arguments.totals[PEAK_COUNT], 1);
        terms[OCCUPANCY] = apply_focal_loss<2>(values[0], 1 / peak_count, target.occupancy == 1, vacancy * vacancy);
        if (target.label) {
            const Label label = *target.label;
            const float weight = target.pose_weight / fmaxf(arguments.totals[POSE_WEIGHT], 1);
            const float offset[3] = {label.position[0] - cell.x, label.position[1] - cell.y, label.position[2] - cell.z};
            const float x = label.x_axis[0], y = label.x_axis[1], z = label.x_axis[2], third = 1.0f / 3;
            const float axis_tensor[6] = {x * x - third, x * y, x * z, y * y - third, y * z, z * z - third};
            terms[OFFSET] = apply_distance_loss(values + 1, weight, offset);
            terms[DIRECTION] = apply_distance_loss(values + 4, 2 * weight, label.z_axis);
            terms[TWIST] = apply_distance_loss(values + 7, 1.5f * weight, label.x_axis) +
                           apply_distance_loss(values + 10, 2 * weight, axis_tensor);
            terms[KIND] = apply_focal_loss<0>(values[16], weight, label.class_target, 1 - label.class_target);
        }
        const SampleTruth sample = arguments.samples[cell.sample];
        if (sample.contents) {
            const float* contents = sample.contents + (int)(cell.x * sample.strides[0] + cell.y * sample.strides[1] + cell.z * sample.strides[2]);
#pragma unroll
            for (int i = 0; i < 3; i++) {
                const float fraction = contents[i * sample.grid_length], weight = CONTENTS_WEIGHT * arguments.inverse_sample_count;
                terms[CONTENTS] += apply_focal_loss<0>(values[17 + i], weight, fraction, 1 - fraction);
            }
        }
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const bool has_term = i == 0 || (i < 17 ? target.label != nullptr : i < 20 && sample.contents);
            vector[i % 8] = has_term ? values[i % 24] : 0;
            if (i % 8 == 7) arguments.gradient[4 * row + i / 8] = pack_vector(vector);
        }
    }

    static DEVICE void run(const Arguments& arguments) {
        const u32 row = blockIdx.x * THREAD_COUNT + threadIdx.x;
        float terms[PEAK_COUNT] = {};
        if (row < arguments.grid.row_count) apply_cell_loss(arguments, row, terms);
#pragma unroll
        for (int term = 0; term < PEAK_COUNT; term++) add_total(arguments, term, terms[term]);
    }
};

}  // namespace training
