// Wrappers of the PTX instructions that the kernels use. `tests/emulator/instructions.h` defines them for the host.
#pragma once
#include "launch.cuh"

#define DEVICE __device__ __forceinline__

DEVICE char* get_shared_memory() {
    extern __shared__ __align__(128) char memory[];
    return memory;
}

DEVICE u32 get_shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Loads through L2 only, so that no stale L1 line of an overlapping kernel is read. Returns zeros unless `is_valid`.
DEVICE uint4 load_global(const uint4* source, bool is_valid) {
    uint4 value = {};
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
                 : "l"(source), "r"((int)is_valid));
    return value;
}

DEVICE uint2 load_global(const uint2* source, bool is_valid) {
    uint2 value = {};
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.cg.v2.b32 {%0, %1}, [%2];}"
                 : "+r"(value.x), "+r"(value.y)
                 : "l"(source), "r"((int)is_valid));
    return value;
}

DEVICE void store_global(uint4* target, uint4 value, bool is_valid) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3};}" ::"r"(value.x), "r"(value.y), "r"(value.z),
                 "r"(value.w), "l"(target), "r"((int)is_valid));
}

DEVICE void store_global(uint2* target, uint2 value, bool is_valid) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%2], {%0, %1};}" ::"r"(value.x), "r"(value.y), "l"(target), "r"((int)is_valid));
}

// Starts a copy of 16 bytes to shared memory. Unless `is_valid`, it reads nothing and writes zeros.
DEVICE void copy_async(void* destination, const void* source, bool is_valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(get_shared_address(destination)), "l"(source), "r"(is_valid ? 16 : 0));
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until at most PENDING of this thread's copy groups are in flight.
template <int PENDING> DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Loads four 8×8 matrices of 16-bit elements. Lane i supplies the address of row i % 8 of matrix i / 8.
DEVICE void load_matrices(u32 (&a)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(get_shared_address(row)));
}

// c (16×8, f32) += a (16×16, f16) · b (16×8, f16)
DEVICE void multiply_add(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// c (16×8, s32) += a (16×32, u8) · b (32×8, s8). In bytes, the fragments have the same layout as for f16.
DEVICE void multiply_add(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE u32 pack_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float unpack_f16(f16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds four values to the nearest even integer and saturates them to u8, with `a` in the lowest byte.
DEVICE u32 pack_u8(float a, float b, float c, float d) {
    u32 high, bytes;
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(__float2int_rn(d)), "r"(__float2int_rn(c)));
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(__float2int_rn(b)), "r"(__float2int_rn(a)), "r"(high));
    return bytes;
}

// Converts byte `index` of `bytes` through the mantissa of 2²³, which is faster than the conversion instruction.
DEVICE float unpack_u8(u32 bytes, int index) { return __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7650 + index)) - 8388608.0f; }

#if __CUDA_ARCH__ < 900
DEVICE void allow_next_grid() {}
DEVICE void wait_for_previous_grid() {}
#else
// Programmatic dependent launch: the next kernel may start, but must wait before it accesses any tensor.
DEVICE void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE void initialize_barrier(u64* barrier, u32 arrival_count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(get_shared_address(barrier)), "r"(arrival_count) : "memory");
}

DEVICE void arrive_at_barrier(u64* barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(get_shared_address(barrier)) : "memory");
}

// Waits until the phase with `parity` has completed. On a new barrier, parity 1 counts as completed.
DEVICE void wait_for_phase(u64* barrier, u32 parity) {
    asm volatile("{.reg .pred p; RETRY: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra RETRY;}" ::"r"(get_shared_address(barrier)), "r"(parity) : "memory");
}

// Starts a copy to shared memory, which the current phase of `barrier` also waits for.
DEVICE void copy_bulk(void* destination, const void* source, u32 bytes, u64* barrier) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared.b64 [%0], %1;" ::"r"(get_shared_address(barrier)), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(get_shared_address(destination)),
                 "l"(source), "r"(bytes), "r"(get_shared_address(barrier)) : "memory");
}

// Makes this thread's writes to shared memory visible to wgmma and to bulk copies.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving accesses to an accumulator across the asynchronous instructions.
DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin_register(int& value) { asm volatile("" : "+r"(value)::"memory"); }

#define OPERANDS_4(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define OPERANDS_16(C, i) OPERANDS_4(C, i), OPERANDS_4(C, i + 4), OPERANDS_4(C, i + 8), OPERANDS_4(C, i + 12)
#define REGISTERS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define REGISTERS_32 REGISTERS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"

// d (64×N) += a (64×32 bytes) · b (32 bytes×N), where a and b are shared-memory descriptors, and d has N / 2 elements.
// d[4j + 2h + e] is row 16 * warp + 8h + lane / 4 and column 8j + 2 * (lane % 4) + e.
#define DEFINE_WGMMA(TYPE, CONSTRAINT, SHAPE, FLAGS)                                                          \
    DEVICE void multiply_add_async(TYPE (&d)[16], u64 a, u64 b) {                                             \
        asm volatile("wgmma.mma_async.sync.aligned.m64n32" SHAPE " {" REGISTERS_16 "},%16,%17,1" FLAGS ";"    \
                     : OPERANDS_16(CONSTRAINT, 0) : "l"(a), "l"(b));                                          \
    }                                                                                                         \
    DEVICE void multiply_add_async(TYPE (&d)[32], u64 a, u64 b) {                                             \
        asm volatile("wgmma.mma_async.sync.aligned.m64n64" SHAPE " {" REGISTERS_32 "},%32,%33,1" FLAGS ";"    \
                     : OPERANDS_16(CONSTRAINT, 0), OPERANDS_16(CONSTRAINT, 16) : "l"(a), "l"(b));             \
    }
DEFINE_WGMMA(float, "+f", "k16.f32.f16.f16", ",1,1,0,0")
DEFINE_WGMMA(int, "+r", "k32.s32.u8.s8", "")
#endif
