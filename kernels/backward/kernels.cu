// Every training kernel. `kernels/build.sh` compiles this file to `kernels.ptx`, which the program embeds.
#ifdef __CUDA_ARCH__
#include "instructions.cuh"

// MIN_RESIDENT_BLOCKS is the number of blocks that must fit on a multiprocessor, which bounds a thread's registers.
#define DEFINE_ENTRY(NAME, MIN_RESIDENT_BLOCKS, ...)                                 \
    __global__ void __launch_bounds__(__VA_ARGS__::THREAD_COUNT, MIN_RESIDENT_BLOCKS) \
        NAME(const __grid_constant__ __VA_ARGS__::Arguments arguments) { __VA_ARGS__::run(arguments); }
#endif

#include "loss.cuh"
#include "normalization.cuh"
#include "optimizer.cuh"
#include "weight_gradient.cuh"

namespace training {

// What the host must know to launch the kernel NAME, stored in NAME_info.
struct KernelInfo {
    u32 argument_bytes, shared_bytes;
    unsigned short thread_count, min_resident_blocks;
    unsigned short tile[2];  // rows and channels for a convolution; output and input channels for a weight gradient
};

#define TILED_KERNEL(NAME, MIN_RESIDENT_BLOCKS, ...) \
    DEFINE_KERNEL(NAME, MIN_RESIDENT_BLOCKS, (__VA_ARGS__::TILE[0]), (__VA_ARGS__::TILE[1]), __VA_ARGS__)
#define KERNEL(NAME, MIN_RESIDENT_BLOCKS, ...) DEFINE_KERNEL(NAME, MIN_RESIDENT_BLOCKS, 0, 0, __VA_ARGS__)
#define DEFINE_KERNEL(NAME, MIN_RESIDENT_BLOCKS, TILE_0, TILE_1, ...)                                            \
    extern "C" {                                                                                                  \
    __device__ KernelInfo NAME##_info = {sizeof(__VA_ARGS__::Arguments), __VA_ARGS__::SHARED_BYTES,               \
                                         __VA_ARGS__::THREAD_COUNT, MIN_RESIDENT_BLOCKS, {TILE_0, TILE_1}};       \
    DEFINE_ENTRY(NAME, MIN_RESIDENT_BLOCKS, __VA_ARGS__)                                                          \
    }

// Convolution<IS_ADJOINT, X_TAPS, ROW_TILES, PANELS, COLUMN_WARPS, STAGE_COUNT>
TILED_KERNEL(dense_256x64, 2, Convolution<false, 3, 4, 2, 1, 3>)
TILED_KERNEL(dense_256x32, 3, Convolution<false, 3, 4, 1, 1, 3>)
TILED_KERNEL(dense_128x64, 3, Convolution<false, 3, 4, 1, 2, 3>)
TILED_KERNEL(dense_64x32, 4, Convolution<false, 3, 1, 1, 1, 5>)
TILED_KERNEL(dense_adjoint_256x64, 2, Convolution<true, 3, 4, 2, 1, 3>)
TILED_KERNEL(dense_adjoint_256x32, 3, Convolution<true, 3, 4, 1, 1, 3>)
TILED_KERNEL(dense_adjoint_128x64, 3, Convolution<true, 3, 4, 1, 2, 3>)
TILED_KERNEL(dense_adjoint_64x32, 4, Convolution<true, 3, 1, 1, 1, 5>)
TILED_KERNEL(gather_128x64, 3, Convolution<false, 1, 4, 1, 2, 5>)
TILED_KERNEL(gather_128x32, 4, Convolution<false, 1, 2, 1, 1, 4>)
TILED_KERNEL(gather_64x32, 4, Convolution<false, 1, 1, 1, 1, 8>)
TILED_KERNEL(gather_adjoint_128x64, 3, Convolution<true, 1, 4, 1, 2, 5>)
TILED_KERNEL(gather_adjoint_128x32, 4, Convolution<true, 1, 2, 1, 1, 4>)
TILED_KERNEL(gather_adjoint_64x32, 4, Convolution<true, 1, 1, 1, 1, 8>)

// WeightGradient<X_TAPS, OUTPUT_PANELS, INPUT_PANELS, ROWS, STAGE_COUNT>
TILED_KERNEL(dense_weight_gradient_64x64, 3, WeightGradient<3, 2, 2, 64, 4>)
TILED_KERNEL(dense_weight_gradient_32x32, 3, WeightGradient<3, 1, 1, 128, 4>)
TILED_KERNEL(gather_weight_gradient_64x64, 3, WeightGradient<1, 2, 2, 64, 4>)
TILED_KERNEL(gather_weight_gradient_64x32, 3, WeightGradient<1, 2, 1, 64, 5>)
TILED_KERNEL(gather_weight_gradient_32x32, 3, WeightGradient<1, 1, 1, 128, 4>)
KERNEL(sum_partials, 4, SumPartials)

KERNEL(normalize, 4, Normalize)
KERNEL(sum_normalization_gradient, 2, SumNormalizationGradient)
KERNEL(backward_normalization, 2, BackwardNormalization)

KERNEL(gather_samples, 4, GatherSamples)
KERNEL(extract_stem_patches, 4, ExtractPatches<4, 2>)
KERNEL(extract_plain_patches, 4, ExtractPatches<3, 1>)
KERNEL(max_pool, 4, Pool<false>)
KERNEL(backward_max_pool, 2, Pool<true>)
KERNEL(copy_channels, 4, CopyChannels)

KERNEL(count_compact_targets, 4, CountCompactTargets)
KERNEL(compact_loss, 4, CompactLoss)

KERNEL(average_ties, 2, AverageTies)
KERNEL(sum_squares, 4, SumSquares)
KERNEL(update_parameters, 4, UpdateParameters)
KERNEL(multiply_gram_tiles, 3, MultiplyTiles<true>)
KERNEL(multiply_tiles, 3, MultiplyTiles<false>)
KERNEL(normalize_gram, 4, NormalizeGram)

}  // namespace training
