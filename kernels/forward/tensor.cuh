// Element formats, tensor addressing and instance normalisation. A thread handles 8 channels of a voxel at a time.
#pragma once
#include "launch.cuh"

struct Float16 {
    static constexpr bool IS_INT8 = false;
    static constexpr int CHUNK_CHANNELS = 16;
    typedef float Accumulator;
    typedef uint4 Vector;

    static DEVICE Vector pack(const float (&v)[8]) {
        return {pack_f16(v[0], v[1]), pack_f16(v[2], v[3]), pack_f16(v[4], v[5]), pack_f16(v[6], v[7])};
    }

    static DEVICE float unpack(Vector vector, int channel) {
        const u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
        return unpack_f16((f16)(pairs[channel / 2] >> 16 * (channel % 2)));
    }
};

// u8 activations and s8 weights. Packing saturates, which applies the ReLU.
struct Int8 {
    static constexpr bool IS_INT8 = true;
    static constexpr int CHUNK_CHANNELS = 32;
    typedef int Accumulator;
    typedef uint2 Vector;

    static DEVICE Vector pack(const float (&v)[8]) { return {pack_u8(v[0], v[1], v[2], v[3]), pack_u8(v[4], v[5], v[6], v[7])}; }

    static DEVICE float unpack(Vector vector, int channel) { return unpack_u8(channel < 4 ? vector.x : vector.y, channel % 4); }
};

struct Voxel {
    int x, y, z;
};

// Returns the slot of plane `z`, which must be one of the last `plane_count` planes written.
DEVICE u32 get_slot(const Tensor& tensor, int z) { return z - tensor.wrap_plane + (z < tensor.wrap_plane ? tensor.plane_count : 0); }

template <class Format> DEVICE u32 count_chunks(const Tensor& tensor) { return (u32)tensor.channel_count / Format::CHUNK_CHANNELS; }

// Returns the address of the 8 channels of `voxel` that start at `channel`.
template <class Format> DEVICE typename Format::Vector* get_vector(const Tensor& tensor, Voxel voxel, u32 channel) {
    const u32 plane = get_slot(tensor, voxel.z) * count_chunks<Format>(tensor) + channel / Format::CHUNK_CHANNELS;
    const u32 index = (plane * tensor.ny + voxel.y) * tensor.nx + voxel.x;
    return (typename Format::Vector*)tensor.data + channel % Format::CHUNK_CHANNELS / 8 + (u64)index * (Format::CHUNK_CHANNELS / 8);
}

// Unlike fmaxf, this propagates NaN, so that the host detects an overflow.
DEVICE float activate(float value, float slope) { return value < 0 ? value * slope : value; }

// Instance normalisation and activation of one f16 chunk. Even lanes get its first 8 channels, and odd lanes the rest.
struct Normalizer {
    static constexpr double EPSILON = 1e-5;
    float factors[8], shifts[8], slope;

    // The whole warp must call this, with the same arguments.
    DEVICE Normalizer(const Tensor& tensor, const Normalization& normalization, int chunk) : slope(normalization.slope) {
        const int channel = 16 * chunk + threadIdx.x % 16;
        double sum = 0, square_sum = 0;
#pragma unroll
        for (int copy = 0; copy < STATISTICS_COPY_COUNT; copy++) {
            const uint4 bits = load_global((const uint4*)tensor.statistics + copy * tensor.channel_count + channel, true);
            sum += __hiloint2double(bits.y, bits.x), square_sum += __hiloint2double(bits.w, bits.z);
        }
        // One Newton step refines the f32 reciprocal, whose error the subtraction would amplify.
        const double count = (double)(tensor.nx * tensor.ny) * tensor.nz, estimate = __fdividef(1, (float)count);
        const double reciprocal = estimate * (2 - count * estimate);
        const double mean = sum * reciprocal, variance = square_sum * reciprocal - mean * mean;
        const float factor = __ldg(normalization.gain + channel) * rsqrtf((float)((variance < 0 ? 0 : variance) + EPSILON));
        const float shift = __ldg(normalization.shift + channel) - (float)mean * factor;
#pragma unroll
        for (int c = 0; c < 8; c++) {
            factors[c] = __shfl_sync(~0u, factor, threadIdx.x % 2 * 8 + c);
            shifts[c] = __shfl_sync(~0u, shift, threadIdx.x % 2 * 8 + c);
        }
    }

    DEVICE uint4 apply(uint4 vector) const {
        float values[8];
#pragma unroll
        for (int c = 0; c < 8; c++) values[c] = activate(fmaf(Float16::unpack(vector, c), factors[c], shifts[c]), slope);
        return Float16::pack(values);
    }
};
