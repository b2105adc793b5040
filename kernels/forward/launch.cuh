// The single argument of every kernel. `src/nn/cuda/launch.rs` declares the same structures and checks their size.
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short f16;

// The maximum number of inputs in one launch.
constexpr int MAX_BATCH_SIZE = 8;
// The number of copies of a tensor's statistics, which spreads the atomic additions over more addresses.
constexpr int STATISTICS_COPY_COUNT = 4;

// A ring buffer of planes. A plane is [chunk][y][x][32 bytes], where a chunk is 16 f16 or 32 u8 channels, and
// `channel_count` is a multiple of 32. The exceptions are the network's input, which has one f16 channel, and its
// output, whose planes are [y][x][channel] in f32, without padding.
struct Tensor {
    void* data;
    // [copy][channel][sum, sum of squares], or null. A target accumulates them, and a source is normalised by them.
    double* statistics;
    int nx, ny;
    int nz;             // the number of planes written so far; later planes read as zero
    int plane_count;    // the capacity of the ring
    int wrap_plane;     // the latest plane in slot 0
    int channel_count;  // 0 if the tensor is absent
};

// The tensors of one input of the batch.
struct Job {
    Tensor sources[2];  // concatenated along their channels
    Tensor residual;
    Tensor target;
    int first_plane, end_plane;  // the range of target planes to compute
};

// Instance normalisation and the activation that follows it.
struct Normalization {
    const float *gain, *shift;
    float slope;
};

struct Launch {
    // [input chunk][block of 8 columns][z tap][y tap][x tap][half][column][16 bytes]. Within 32 columns, column
    // 8j + 2q + e is output channel 8q + 2j + e, so that each thread accumulates 8 consecutive channels.
    const uint4* weights;
    // For each output channel: value = sum * scale + bias + residual * residual_gain. f16 kernels use only the bias.
    const float *scale, *bias, *residual_gain;
    Normalization normalizations[2];  // one for each source
    float slope;                      // of the activation, for negative values
    int phase_count;                  // along each axis: 2 for an upsampling layer, otherwise 1
    int is_output;                    // whether the target is the network's output
    int job_count;
    Job jobs[MAX_BATCH_SIZE];
};

enum Operation { STEM, FIRST, PLAIN, STRIDED, TRANSPOSED, POINTWISE, POOL, NORMALIZE };

// What the host needs to select and launch a kernel. Kernel NAME exports it as NAME_info.
struct KernelInfo {
    int operation;
    int is_int8;
    int is_wgmma;       // persistent, and able to normalise its sources
    int tile[3];        // the cells of one tile
    int channel_count;  // the output channels of one tile
    int thread_count, shared_bytes, stage_count;
};
