// The training kernels for `driver.cpp`, which includes this file after `instructions.h`. It defines
// `kernels/backward/instructions.cuh` for the host, after the PTX manual.
//
// The kernel named by the environment variable EMULATOR_SKIPPED_KERNEL does nothing, which the self-check must detect.
#pragma once

namespace training {

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline void start_copy(void* destination, const void* source, bool is_valid) { copy_async(destination, source, is_valid); }
inline void commit_copy_group() { commit_copies(); }
template <int PENDING_COUNT> void wait_for_copy_groups() { wait_for_copies<PENDING_COUNT>(); }

// Rounds to nearest, with ties to even.
inline unsigned round_to_bf16(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

// With IS_TRANSPOSED, lane l receives, of each matrix, element l / 4 of rows 2(l % 4) and the next.
template <bool IS_TRANSPOSED> void load_fragments(unsigned (&fragments)[4], const void* row) {
    if (!IS_TRANSPOSED) return load_matrices(fragments, row);
    struct Lane {
        uint4 row;
        unsigned* fragments;
    } operands{*(const uint4*)row, fragments};
    run_warp_collective(operands, [](Lane** lanes) __attribute__((no_sanitize("address", "alignment"))) {
        for (int lane = 0; lane < 32; lane++) {
            for (int matrix = 0; matrix < 4; matrix++) {
                Lane** rows = lanes + 8 * matrix + lane % 4 * 2;
                const unsigned low = ((unsigned short*)&rows[0]->row)[lane / 4], high = ((unsigned short*)&rows[1]->row)[lane / 4];
                lanes[lane]->fragments[matrix] = low | high << 16;
            }
        }
    });
}

// "Matrix Fragments for mma.m16n8k16 with floating point type".
inline void multiply_add_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Lane {
        float* c;
        unsigned words[6];
    } operands{c, {a[0], a[1], a[2], a[3], b0, b1}};
    // It accesses only the lanes' registers, so the sanitizer would only slow it down.
    run_warp_collective(operands, [](Lane** lanes) __attribute__((no_sanitize("address", "alignment"))) {
        float left[16][16], right[16][8], product[16][8] = {};
        for (int lane = 0; lane < 32; lane++) {
            const int group = lane / 4, k = lane % 4 * 2;
            for (int i = 0; i < 12; i++) {
                const float value = __builtin_bit_cast(float, lanes[lane]->words[i / 2] >> i % 2 * 16 << 16);
                (i < 8 ? left[group + i / 2 % 2 * 8][k + i % 2 + i / 4 * 8] : right[k + i % 2 + i / 10 * 8][group]) = value;
            }
        }
        for (int row = 0; row < 16; row++)
            for (int k = 0; k < 16; k++)
                for (int column = 0; column < 8; column++) product[row][column] += left[row][k] * right[k][column];
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++) lanes[lane]->c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    });
}

inline bool is_kernel_skipped(const char* name) {
    static const char* skipped_name = std::getenv("EMULATOR_SKIPPED_KERNEL");
    return skipped_name && std::strcmp(name, skipped_name) == 0;
}

}  // namespace training

#define DEFINE_ENTRY(NAME, MIN_RESIDENT_BLOCKS, ...)                                                \
    void NAME##_entry(const void* arguments) {                                                      \
        if (!is_kernel_skipped(#NAME)) __VA_ARGS__::run(*(const __VA_ARGS__::Arguments*)arguments); \
    }

#include "backward/kernels.cu"

extern "C" int cuStreamCreateWithPriority(void** stream, unsigned, int) { return *stream = new char, 0; }
