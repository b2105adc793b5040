// The PTX instructions that the training kernels use. `tests/emulator/training.h` defines the same functions for the host.
#pragma once

#define DEVICE __device__ __forceinline__

namespace training {

DEVICE char* get_shared_memory() {
    extern __shared__ __align__(128) char memory[];
    return memory;
}

DEVICE unsigned get_shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes to shared memory. If `is_valid` is false, it reads nothing and writes zeros.
DEVICE void start_copy(void* destination, const void* source, bool is_valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(get_shared_address(destination)), "l"(source),
                 "r"(is_valid ? 16 : 0));
}

DEVICE void commit_copy_group() { asm volatile("cp.async.commit_group;"); }

// Waits until at most PENDING_COUNT of this thread's copy groups are in flight.
template <int PENDING_COUNT> DEVICE void wait_for_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_COUNT) : "memory");
}

// Loads four 8×8 matrices of 16-bit values. Lane i supplies the address of row i % 8 of matrix i / 8.
template <bool IS_TRANSPOSED> DEVICE void load_fragments(unsigned (&fragments)[4], const void* row) {
    if (IS_TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                     : "r"(get_shared_address(row)));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                     : "r"(get_shared_address(row)));
}

// c (16×8, f32) += a (16×16, bf16) · b (16×8, bf16)
DEVICE void multiply_add_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds two values to bf16, with `low` in the low bits.
DEVICE unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

}  // namespace training
