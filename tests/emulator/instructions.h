// CUDA's built-in functions and `kernels/forward/instructions.cuh` for the host, following the PTX manual.
#pragma once
#include <immintrin.h>

#include <cmath>
#include <cstring>
#include <map>

#include "threads.h"

#define DEVICE inline
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
// For code that touches only registers, where the sanitizer would cost much time and find nothing.
#define UNCHECKED __attribute__((no_sanitize("address", "alignment")))

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

inline char* get_shared_memory() { return block.shared; }
inline unsigned get_shared_address(const void* pointer) { return (const char*)pointer - block.shared; }
inline void __syncthreads() { wait_at_barrier(block.barrier, block.threads.size()); }
inline void __syncwarp() { wait_at_barrier(block.warps[threadIdx.x / 32].barrier, 32); }

// Kernels run one after another, so they never overlap.
inline void allow_next_grid() {}
inline void wait_for_previous_grid() {}

template <class T> T __ldg(const T* source) { return *source; }
template <class T> T load_global(const T* source, bool is_valid) { return is_valid ? *source : T{}; }
template <class T> void store_global(T* target, T value, bool is_valid) {
    if (is_valid) *target = value;
}
inline void atomicAdd(double* target, double value) { *target += value; }
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline double __hiloint2double(unsigned high, unsigned low) { return __builtin_bit_cast(double, (unsigned long)high << 32 | low); }

// The copy takes effect when it is waited for, and its destination holds NaN until then. That exposes an early read,
// and a copy over data that another thread has yet to read.
inline void copy_async(void* destination, const void* source, bool is_valid) {
    Thread& thread = get_current_thread();
    *(uint4*)destination = uint4{~0u, ~0u, ~0u, ~0u};
    thread.pending_copies.push_back({destination, is_valid ? source : nullptr, thread.copy_group_count});
}

inline void commit_copies() { get_current_thread().copy_group_count++; }

template <int PENDING> void wait_for_copies() {
    Thread& thread = get_current_thread();
    for (auto& copies = thread.pending_copies; !copies.empty() && copies.front().group < thread.copy_group_count - PENDING; copies.pop_front())
        *(uint4*)copies.front().destination = load_global((const uint4*)copies.front().source, copies.front().source);
}

inline float unpack_f16(unsigned short bits) { return _cvtsh_ss(bits); }
inline unsigned pack_f16(float low, float high) { return _cvtss_sh(low, 0) | (unsigned)_cvtss_sh(high, 0) << 16; }
inline float unpack_u8(unsigned bytes, int index) { return bytes >> 8 * index & 255; }

inline unsigned pack_u8(float a, float b, float c, float d) {
    // With a NaN, the maximum returns its second operand.
    const __m128i integers = _mm_cvtps_epi32(_mm_min_ps(_mm_max_ps(_mm_setr_ps(a, b, c, d), _mm_setzero_ps()), _mm_set1_ps(255)));
    const __m128i words = _mm_packs_epi32(integers, integers);
    return _mm_cvtsi128_si32(_mm_packus_epi16(words, words));
}

template <class T> T __shfl_sync(unsigned, T value, int source_lane) {
    struct Operands {
        T value, result;
        int source_lane;
    } operands{value, {}, source_lane};
    run_warp_collective(operands, [](Operands** lanes) {
        for (int lane = 0; lane < 32; lane++) lanes[lane]->result = lanes[lanes[lane]->source_lane]->value;
    });
    return operands.result;
}

inline float __shfl_xor_sync(unsigned mask, float value, int lane_mask) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ lane_mask); }

// Lane l receives word l % 4 of row l / 4 of each matrix.
inline void load_matrices(unsigned (&a)[4], const void* row) {
    struct Operands {
        uint4 row;
        unsigned* a;
    } operands{*(const uint4*)row, a};
    run_warp_collective(operands, [](Operands** lanes) UNCHECKED {
        for (int lane = 0; lane < 32; lane++)
            for (int matrix = 0; matrix < 4; matrix++) lanes[lane]->a[matrix] = (&lanes[8 * matrix + lane / 4]->row.x)[lane % 4];
    });
}

// 32 bytes along K: a row of A or a column of B.
struct Terms {
    __m128i halves[2];
};

// Adds the dot product of 16 f16 terms.
UNCHECKED inline void add_dot_product(float& sum, const Terms& a, const Terms& b) {
    const __m256 products = _mm256_cvtph_ps(a.halves[0]) * _mm256_cvtph_ps(b.halves[0]) + _mm256_cvtph_ps(a.halves[1]) * _mm256_cvtph_ps(b.halves[1]);
    const __m128 sums = _mm256_castps256_ps128(products) + _mm256_extractf128_ps(products, 1);
    sum += sums[0] + sums[1] + (sums[2] + sums[3]);
}

// Adds the dot product of 32 u8 terms and 32 s8 terms.
UNCHECKED inline void add_dot_product(int& sum, const Terms& a, const Terms& b) {
    const __v8si products = (__v8si)_mm256_madd_epi16(_mm256_cvtepu8_epi16(a.halves[0]), _mm256_cvtepi8_epi16(b.halves[0])) +
                            (__v8si)_mm256_madd_epi16(_mm256_cvtepu8_epi16(a.halves[1]), _mm256_cvtepi8_epi16(b.halves[1]));
    const __v4si sums = (__v4si)_mm256_castsi256_si128((__m256i)products) + (__v4si)_mm256_extracti128_si256((__m256i)products, 1);
    sum += sums[0] + sums[1] + sums[2] + sums[3];
}

// mma.m16n8k16 for f16 and mma.m16n8k32 for 8-bit integers, whose fragments have the same layout in bytes.
template <class Accumulator> void multiply_add(Accumulator (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Operands {
        Accumulator* c;
        unsigned a[4], b[2];
    } operands{c, {a[0], a[1], a[2], a[3]}, {b0, b1}};
    run_warp_collective(operands, [](Operands** lanes) UNCHECKED {
        Terms rows[16], columns[8];
        for (int lane = 0; lane < 32; lane++) {
            for (int i = 0; i < 4; i++) ((unsigned*)&rows[lane / 4 + i % 2 * 8])[i / 2 * 4 + lane % 4] = lanes[lane]->a[i];
            for (int i = 0; i < 2; i++) ((unsigned*)&columns[lane / 4])[i * 4 + lane % 4] = lanes[lane]->b[i];
        }
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++) add_dot_product(lanes[lane]->c[i], rows[lane / 4 + i / 2 * 8], columns[lane % 4 * 2 + i % 2]);
    });
}

// An mbarrier. Its bulk copies take effect when its phase completes, and their destinations hold NaN until then.
struct TransactionBarrier : Barrier {
    unsigned expected_arrival_count;
    std::vector<std::function<void()>> pending_copies;
};
inline std::map<const void*, TransactionBarrier> transaction_barriers;

inline void initialize_barrier(unsigned long long* address, unsigned arrival_count) {
    *address = 0;
    transaction_barriers[address] = {{}, arrival_count, {}};
}

inline void arrive_at_barrier(unsigned long long* address) {
    TransactionBarrier& barrier = transaction_barriers.at(address);
    if (++barrier.arrival_count < barrier.expected_arrival_count) return;
    for (auto& copy : barrier.pending_copies) copy();
    barrier.pending_copies.clear();
    barrier.arrival_count = 0;
    barrier.phase++;
}

inline void wait_for_phase(unsigned long long* address, unsigned parity) {
    const Barrier& barrier = transaction_barriers.at(address);
    while (barrier.phase % 2 == parity) wait_for_next_phase(barrier);
}

inline void copy_bulk(void* destination, const void* source, unsigned bytes, unsigned long long* address) {
    std::memset(destination, 0xff, bytes);
    transaction_barriers.at(address).pending_copies.push_back([=] { std::memcpy(destination, source, bytes); });
}

inline void fence_async_proxy() {}
inline void fence_wgmma() {}
template <class Accumulator> void pin_register(Accumulator&) {}

// Reads row `index` of the K-major matrix without swizzling that `descriptor` describes.
inline Terms read_terms(unsigned long long descriptor, int index) {
    const __m128i* row = (const __m128i*)block.shared + (descriptor & 0x3fff) + index / 8 * (descriptor >> 32 & 0x3fff) + index % 8;
    return {{row[0], row[descriptor >> 16 & 0x3fff]}};
}

// The wgmma takes effect when it is waited for. Each thread computes its own accumulators.
template <class Accumulator, int COUNT>
__attribute__((noinline)) void multiply_add_async(Accumulator (&d)[COUNT], unsigned long long a, unsigned long long b) {
    Thread& thread = get_current_thread();
    thread.pending_mmas.emplace_back(thread.mma_group_count, [&d, a, b] {
        const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
        const Terms rows[2] = {read_terms(a, row), read_terms(a, row + 8)};
        for (int i = 0; i < COUNT / 2; i++) {
            const Terms column = read_terms(b, i / 2 * 8 + lane % 4 * 2 + i % 2);
            for (int half = 0; half < 2; half++) add_dot_product(d[i / 2 * 4 + 2 * half + i % 2], rows[half], column);
        }
    });
}

inline void commit_wgmmas() { get_current_thread().mma_group_count++; }

template <int PENDING> void wait_for_wgmmas() {
    Thread& thread = get_current_thread();
    for (auto& mmas = thread.pending_mmas; !mmas.empty() && mmas.front().first < thread.mma_group_count - PENDING; mmas.pop_front())
        mmas.front().second();
    __syncwarp();
}
