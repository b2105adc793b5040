// Every inference kernel, with its tile. `kernels/build.sh` compiles this file to `sm_80.ptx` and `sm_90a.cubin`,
// which the program embeds. The host finds the kernels by their names in those files.
#ifdef __CUDA_ARCH__
#include "instructions.cuh"
#define HAS_MMA_KERNELS (__CUDA_ARCH__ < 900)
#define HAS_WGMMA_KERNELS (__CUDA_ARCH__ == 900)
#endif
#include "elementwise.cuh"
#include "mma_convolution.cuh"
#include "stem.cuh"

// RESIDENT_BLOCKS is the number of blocks that must fit on a multiprocessor, which bounds a thread's registers.
#define KERNEL(NAME, RESIDENT_BLOCKS, ...)                                             \
    extern "C" {                                                                       \
    __device__ KernelInfo NAME##_info = __VA_ARGS__::INFO;                             \
    __global__ void __launch_bounds__(__VA_ARGS__::INFO.thread_count, RESIDENT_BLOCKS) \
        NAME(const __grid_constant__ Launch launch) { __VA_ARGS__::run(launch); }      \
    }

#define KERNEL_PAIR(NAME, RESIDENT_BLOCKS, TEMPLATE, ...)               \
    KERNEL(NAME##_f16, RESIDENT_BLOCKS, TEMPLATE<Float16, __VA_ARGS__>) \
    KERNEL(NAME##_int8, RESIDENT_BLOCKS, TEMPLATE<Int8, __VA_ARGS__>)

extern "C" {
__device__ int launch_bytes = sizeof(Launch);
}

KERNEL_PAIR(stem, 3, Stem, STEM, MmaTile<4, 1, 2, 2, 1>)
KERNEL_PAIR(first, 3, Stem, FIRST, MmaTile<4, 1, 2, 2, 1>)
KERNEL_PAIR(pointwise_64, 3, MmaConvolution, POINTWISE, 5, MmaTile<4, 1, 2, 1, 2>)
KERNEL_PAIR(pointwise_32, 4, MmaConvolution, POINTWISE, 5, MmaTile<2, 1, 4, 1, 1>)
KERNEL(pool, 3, Pool)
KERNEL(normalize, 4, Normalize)

#if HAS_MMA_KERNELS
KERNEL_PAIR(plain_64, 2, MmaConvolution, PLAIN, 3, MmaTile<8, 1, 1, 2, 2>)
KERNEL_PAIR(plain_32, 2, MmaConvolution, PLAIN, 3, MmaTile<4, 1, 2, 2, 1>)
KERNEL_PAIR(plain_small, 3, MmaConvolution, PLAIN, 4, MmaTile<4, 1, 2, 1, 1>)
KERNEL_PAIR(strided_64, 2, MmaConvolution, STRIDED, 2, MmaTile<4, 1, 2, 1, 2>)
KERNEL_PAIR(strided_32, 2, MmaConvolution, STRIDED, 3, MmaTile<4, 1, 2, 1, 1>)
KERNEL_PAIR(transposed, 2, MmaConvolution, TRANSPOSED, 4, MmaTile<4, 1, 2, 2, 1>)
#endif

#if HAS_WGMMA_KERNELS
#include "wgmma_convolution.cuh"
// Names give the output channels and planes of a tile. Arguments: N, PLANES, CONSUMERS, PRODUCERS, STAGES.
KERNEL_PAIR(plain_64x6, 1, WgmmaConvolution, PLAIN, 64, 2, 3, 1, 2)
KERNEL_PAIR(plain_64x4, 1, WgmmaConvolution, PLAIN, 64, 2, 2, 2, 2)
KERNEL_PAIR(plain_64x2, 1, WgmmaConvolution, PLAIN, 64, 1, 2, 2, 2)
KERNEL_PAIR(plain_32x8, 1, WgmmaConvolution, PLAIN, 32, 4, 2, 1, 2)
KERNEL_PAIR(plain_32x4, 1, WgmmaConvolution, PLAIN, 32, 2, 2, 2, 4)
KERNEL_PAIR(plain_32x2, 1, WgmmaConvolution, PLAIN, 32, 1, 2, 2, 4)
KERNEL_PAIR(strided_64x2, 1, WgmmaConvolution, STRIDED, 64, 1, 2, 1, 2)
KERNEL_PAIR(strided_32x2, 1, WgmmaConvolution, STRIDED, 32, 1, 2, 1, 2)
KERNEL_PAIR(transposed_32x2, 1, WgmmaConvolution, TRANSPOSED, 32, 1, 2, 1, 4)
#endif
