// Kernels that move values without arithmetic: sample rotation, patch extraction, pooling and channel concatenation.
// The f64 reference is `src/nn/cuda/backward/reference.rs`. A thread writes one vector, unless stated otherwise.
#pragma once
#include "common.cuh"

namespace training {

struct ElementwiseKernel {
    static constexpr int THREAD_COUNT = 256, SHARED_BYTES = 0;

    static DEVICE u32 get_thread_index() { return blockIdx.x * THREAD_COUNT + threadIdx.x; }
};

// A one-channel bf16 volume under a cube rotation: the value at (x, y, z) is `origin[x, y, z · strides]`.
struct VolumeView {
    const bf16* origin;
    int strides[3];
    int unused;
};

// Copies the samples of a batch, each rotated, to one array. A thread writes one value.
struct GatherSamples : ElementwiseKernel {
    struct Arguments {
        const VolumeView* samples;
        bf16* target;
        Grid grid;
    };

    static DEVICE void run(const Arguments& arguments) {
        const u32 row = get_thread_index();
        if (row >= arguments.grid.row_count) return;
        const Voxel voxel = arguments.grid.get_voxel(row);
        const VolumeView& view = arguments.samples[voxel.sample];
        arguments.target[row] = view.origin[(int)(voxel.x * view.strides[0] + voxel.y * view.strides[1] + voxel.z * view.strides[2])];
    }
};

// Expands the one-channel input to a channel for each kernel position, which makes the first layer pointwise.
// Positions are ordered [z][y][x], and the padding is one voxel.
template <int KERNEL_SIDE, int STRIDE> struct ExtractPatches : ElementwiseKernel {
    struct Arguments {
        const bf16* source;
        uint4* target;
        Grid source_grid, target_grid;
    };
    static constexpr int POSITION_COUNT = KERNEL_SIDE * KERNEL_SIDE * KERNEL_SIDE, PITCH = (POSITION_COUNT + 31) / 32 * 4;

    static DEVICE void run(const Arguments& arguments) {
        const u32 index = get_thread_index();
        if (index / PITCH >= arguments.target_grid.row_count) return;
        const Voxel cell = arguments.target_grid.get_voxel(index / PITCH);
        u32 pairs[4] = {};
#pragma unroll
        for (int c = 0; c < 8; c++) {
            const u32 position = index % PITCH * 8 + c, line = position / KERNEL_SIDE;
            const Voxel voxel = transform_voxel(cell, STRIDE, position % KERNEL_SIDE - 1, line % KERNEL_SIDE - 1, line / KERNEL_SIDE - 1);
            if ((position < POSITION_COUNT) & arguments.source_grid.contains(voxel))
                pairs[c / 2] |= (u32)arguments.source[arguments.source_grid.get_row(voxel)] << c % 2 * 16;
        }
        arguments.target[index] = uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};

struct PoolArguments {
    const uint4* input;
    uint4* output;          // forward: the result; backward: its gradient
    uint4* input_gradient;
    Grid input_grid, output_grid;
    Grid blocks;            // the 2×2×2 blocks that cover the input, including incomplete ones
    Divisor pitch;          // vectors in a row
    u32 is_accumulating;    // whether the result is added to `input_gradient`
};

// 2×2×2 maximum, or its gradient, which goes to the first maximum of each block. A thread handles one block's vector.
template <bool IS_BACKWARD> struct Pool : ElementwiseKernel {
    typedef PoolArguments Arguments;

    static DEVICE void run(const Arguments& arguments) {
        const u32 row = arguments.pitch.divide(get_thread_index()), pitch = arguments.pitch.value;
        const u32 column = get_thread_index() - row * pitch;
        if (row >= arguments.blocks.row_count) return;
        const Voxel block = arguments.blocks.get_voxel(row);
        const auto get_corner = [&](int corner) { return transform_voxel(block, 2, corner & 1, corner >> 1 & 1, corner >> 2); };
        float maxima[8], gradient[8] = {};
        int maximum_corners[8] = {};
        if (arguments.output_grid.contains(block)) {
#pragma unroll
            for (int corner = 0; corner < 8; corner++) {
                float values[8];
                unpack_vector(values, arguments.input[arguments.input_grid.get_row(get_corner(corner)) * pitch + column]);
#pragma unroll
                for (int c = 0; c < 8; c++)
                    if (corner == 0 || values[c] > maxima[c]) maxima[c] = values[c], maximum_corners[c] = corner;
            }
            uint4& output = arguments.output[arguments.output_grid.get_row(block) * pitch + column];
            if (IS_BACKWARD)
                unpack_vector(gradient, output);
            else
                output = pack_vector(maxima);
        }
#pragma unroll
        for (int corner = 0; corner < 8; corner++) {
            if (!IS_BACKWARD || !arguments.input_grid.contains(get_corner(corner))) continue;
            uint4& target = arguments.input_gradient[arguments.input_grid.get_row(get_corner(corner)) * pitch + column];
            float values[8];
            unpack_vector(values, arguments.is_accumulating ? target : uint4{});
#pragma unroll
            for (int c = 0; c < 8; c++) values[c] += maximum_corners[c] == corner ? gradient[c] : 0;
            target = pack_vector(values);
        }
    }
};

// Copies a range of channels between tensors. Target voxels outside the source's grid get zeros.
struct CopyChannels : ElementwiseKernel {
    struct Arguments {
        const uint4* source;  // both pointers address the first channel of the range
        uint4* target;
        Grid source_grid, target_grid;
        Divisor width;        // vectors in the range
        u32 source_pitch, target_pitch;
        u32 is_accumulating;
    };

    static DEVICE void run(const Arguments& arguments) {
        const u32 row = arguments.width.divide(get_thread_index()), column = get_thread_index() - row * arguments.width.value;
        if (row >= arguments.target_grid.row_count) return;
        const Voxel voxel = arguments.target_grid.get_voxel(row);
        uint4 vector = {};
        if (arguments.source_grid.contains(voxel))
            vector = arguments.source[arguments.source_grid.get_row(voxel) * arguments.source_pitch + column];
        uint4& target = arguments.target[row * arguments.target_pitch + column];
        target = arguments.is_accumulating ? add_vectors(vector, target) : vector;
    }
};

}  // namespace training
