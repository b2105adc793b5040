// A replacement for libcuda that runs the kernel sources on the host. Device memory comes from malloc and is filled
// with NaN, so AddressSanitizer detects out-of-bounds accesses. Calls complete synchronously.
//
// Environment variables:
//   EMULATOR_GPUS, EMULATOR_VERSION, EMULATOR_MAJOR   GPU count, driver version and major compute capability
//   EMULATOR_BYTES      allocation limit of each stream, from the first launch on
//   EMULATOR_LAUNCHES   number of launches after which GPU 0 fails
//   EMULATOR_BUG        value of `injected_bug`, which modified kernel sources test
//   EMULATOR_LOG        file that receives a line for each launch: kernel, GPU, batch size and first plane
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "instructions.h"
#ifdef EMULATOR_TRAINING
#include "training.h"
#else
const int injected_bug = getenv("EMULATOR_BUG") ? atoi(getenv("EMULATOR_BUG")) : -1;
#define HAS_MMA_KERNELS 1
#define HAS_WGMMA_KERNELS 1
#include "kernels.cu"
#endif

namespace emulator {
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719
};

struct Function {
    std::string name;
    // A kernel that takes a `Launch`, or else NAME_entry, which takes a pointer to the kernel's argument.
    void *kernel, *entry;
    unsigned max_shared_bytes = 48 << 10;
};

struct LaunchConfig {
    Index grid, block;
    unsigned shared_bytes;
    void* stream;
};

using Graph = std::vector<std::function<Status()>>;

std::mutex mutex;
std::map<void*, size_t> allocation_sizes, stream_allocated_bytes;
thread_local void* current_context;
thread_local Graph* captured_graph;
long handle_count, launch_count, first_gpu_launch_count;

long get_setting(const char* name, long default_value) { return getenv(name) ? atol(getenv(name)) : default_value; }

bool is_hopper() { return get_setting("EMULATOR_MAJOR", 8) == 9; }

void* allocate_poisoned(size_t bytes) { return std::memset(std::malloc(bytes), 0xff, bytes); }

void* find_symbol(const std::string& name) {
    Dl_info library;
    dladdr(&handle_count, &library);
    return dlsym(dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD), name.c_str());
}

Status create_handle(void** handle) {
    std::lock_guard guard(mutex);
    return *handle = (void*)++handle_count, SUCCESS;
}

// The real driver refuses most calls from a thread without a context.
Status check_context() { return current_context ? SUCCESS : INVALID_CONTEXT; }

// Runs `operation`, or appends it to the graph that this thread is capturing.
Status enqueue(std::function<Status()> operation) {
    if (!captured_graph) return operation();
    return captured_graph->push_back(operation), check_context();
}

Status copy_bytes(void* destination, const void* source, size_t bytes) {
    return enqueue([=] { return std::memcpy(destination, source, bytes), check_context(); });
}

Status run_grid(const Function& function, const LaunchConfig& config, int batch_size, int first_plane, std::function<void()> kernel) {
    std::lock_guard guard(mutex);
    const auto [x, y, z] = config.grid;
    const bool is_grid_valid = x && y && z && y < 65536 && z < 65536;
    const bool is_block_valid = config.block.x % 32 == 0 && config.block.x <= 1024 && config.block.y * config.block.z == 1;
    if (!is_grid_valid || !is_block_valid || config.shared_bytes > function.max_shared_bytes) return INVALID_VALUE;
    const long gpu = (long)current_context - 1;
    launch_count++;
    if (gpu == 0 && ++first_gpu_launch_count > get_setting("EMULATOR_LAUNCHES", 1L << 62)) return LAUNCH_FAILED;
    if (FILE* log = getenv("EMULATOR_LOG") ? std::fopen(getenv("EMULATOR_LOG"), "a") : nullptr) {
        std::fprintf(log, "%s %ld %d %d\n", function.name.c_str(), gpu, batch_size, first_plane);
        std::fclose(log);
    }
    block.kernel = kernel;
    gridDim = config.grid;
    for (unsigned index = 0; index < x * y * z; index++) {
        blockIdx = {index % x, index / x % y, index / x / y};
        block.shared = (char*)allocate_poisoned(config.shared_bytes);
        run_block(config.block.x);
        std::free(block.shared);
    }
    return check_context();
}
}  // namespace emulator
using namespace emulator;

extern "C" {
Status cuInit(unsigned) { return get_setting("EMULATOR_GPUS", 1) ? SUCCESS : NO_DEVICE; }
Status cuDriverGetVersion(int* version) { return *version = get_setting("EMULATOR_VERSION", 12040), SUCCESS; }
Status cuGetErrorString(int, const char** text) { return *text = "emulated error", SUCCESS; }
Status cuDeviceGetCount(int* count) { return *count = get_setting("EMULATOR_GPUS", 1), SUCCESS; }
Status cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
Status cuDeviceGetName(char* name, int length, int) { return std::snprintf(name, length, "Emulator"), SUCCESS; }

Status cuDeviceGetAttribute(int* value, int attribute, int) {
    enum { MULTIPROCESSOR_COUNT = 16, MAJOR = 75, MINOR = 76, MEMORY_POOLS_SUPPORTED = 115 };
    // With few multiprocessors, each block of a persistent Hopper kernel computes several tiles.
    const std::map<int, int> attributes = {{MULTIPROCESSOR_COUNT, is_hopper() ? 5 : 132},
                                           {MAJOR, (int)get_setting("EMULATOR_MAJOR", 8)},
                                           {MINOR, is_hopper() ? 0 : 6},
                                           {MEMORY_POOLS_SUPPORTED, 1}};
    return attributes.count(attribute) ? (*value = attributes.at(attribute), SUCCESS) : INVALID_VALUE;
}

Status cuDevicePrimaryCtxRetain(void** context, int device) { return *context = (void*)(1L + device), SUCCESS; }
Status cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
Status cuCtxGetCurrent(void** context) { return *context = current_context, SUCCESS; }
Status cuCtxSetCurrent(void* context) { return current_context = context, SUCCESS; }
Status cuDeviceGetDefaultMemPool(void** pool, int) { return create_handle(pool); }
Status cuMemPoolSetAttribute(void*, int, void*) { return SUCCESS; }
Status cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = 1L << 33, check_context(); }

Status cuStreamCreate(void** stream, unsigned) { return create_handle(stream); }
Status cuStreamSynchronize(void*) { return check_context(); }
Status cuStreamWaitEvent(void*, void*, unsigned) { return check_context(); }
Status cuStreamDestroy_v2(void*) { return SUCCESS; }
Status cuEventCreate(void** event, unsigned) { return create_handle(event); }
Status cuEventRecord(void*, void*) { return SUCCESS; }
Status cuEventSynchronize(void*) { return SUCCESS; }
Status cuEventElapsedTime(float* milliseconds, void*, void*) { return *milliseconds = 1, SUCCESS; }
Status cuEventDestroy_v2(void*) { return SUCCESS; }

Status cuStreamBeginCapture_v2(void*, int) { return captured_graph = new Graph, check_context(); }
Status cuStreamEndCapture(void*, Graph** graph) { return *graph = captured_graph, captured_graph = nullptr, SUCCESS; }
Status cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long) { return *executable = new Graph(*graph), SUCCESS; }
Status cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
Status cuGraphExecDestroy(Graph* executable) { return delete executable, SUCCESS; }

Status cuGraphLaunch(Graph* executable, void*) {
    if (FILE* log = getenv("EMULATOR_LOG") ? std::fopen(getenv("EMULATOR_LOG"), "a") : nullptr) {
        std::fputs("graph 0 0 0\n", log);
        std::fclose(log);
    }
    for (auto& operation : *executable)
        if (Status status = operation()) return status;
    return SUCCESS;
}

Status cuMemAllocAsync(void** memory, size_t bytes, void* stream) {
    std::lock_guard guard(mutex);
    if (launch_count && stream_allocated_bytes[stream] + bytes > (size_t)get_setting("EMULATOR_BYTES", 1L << 33)) return OUT_OF_MEMORY;
    stream_allocated_bytes[stream] += allocation_sizes[*memory = allocate_poisoned(bytes)] = bytes;
    return check_context();
}

Status cuMemFreeAsync(void* memory, void* stream) {
    std::lock_guard guard(mutex);
    stream_allocated_bytes[stream] -= allocation_sizes.at(memory);
    return std::free(memory), SUCCESS;
}

Status cuMemHostAlloc(void** memory, size_t bytes, unsigned) { return *memory = allocate_poisoned(bytes), check_context(); }
Status cuMemFreeHost(void* memory) { return std::free(memory), SUCCESS; }
Status cuMemcpyHtoDAsync_v2(void* destination, const void* source, size_t bytes, void*) { return copy_bytes(destination, source, bytes); }
Status cuMemcpyDtoHAsync_v2(void* destination, const void* source, size_t bytes, void*) { return copy_bytes(destination, source, bytes); }
Status cuMemcpyDtoDAsync_v2(void* destination, const void* source, size_t bytes, void*) { return copy_bytes(destination, source, bytes); }

Status cuMemsetD8Async(void* destination, unsigned char value, size_t bytes, void*) {
    return enqueue([=] { return std::memset(destination, value, bytes), check_context(); });
}

Status cuModuleLoadData(void** module, const char* image) {
    const bool is_cubin = std::strncmp(image, "\177ELF", 4) == 0;
    if (is_cubin && !is_hopper()) return NO_BINARY_FOR_GPU;
    return *module = new std::string(is_cubin ? "" : image), check_context();
}

Status cuModuleUnload(std::string* module) { return delete module, SUCCESS; }

Status cuModuleGetFunction(Function** function, const std::string* ptx, const char* name) {
    if (!ptx->empty() && ptx->find(".entry " + std::string(name) + "(") == ptx->npos) return NOT_FOUND;
    return *function = new Function{name, find_symbol(name), find_symbol(name + std::string("_entry"))}, SUCCESS;
}

Status cuModuleGetGlobal_v2(void** address, size_t* bytes, const std::string*, const char* name) {
#ifdef EMULATOR_TRAINING
    *bytes = 16;
#else
    *bytes = std::string(name) == "launch_bytes" ? sizeof(int) : sizeof(KernelInfo);
#endif
    return (*address = find_symbol(name)) ? SUCCESS : NOT_FOUND;
}

Status cuFuncSetAttribute(Function* function, int attribute, int value) {
    constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
    // sm_86 has the least shared memory of the supported GPUs.
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || value > (is_hopper() ? 227 : 99) << 10) return INVALID_VALUE;
    return function->max_shared_bytes = value, SUCCESS;
}

Status cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** arguments, void**) {
#ifdef EMULATOR_TRAINING
    return run_grid(*function, *config, 0, 0, [=] { ((void (*)(const void*))function->entry)(arguments[0]); });
#else
    return enqueue([function, config = *config, launch = *(const Launch*)arguments[0]] {
        return run_grid(*function, config, launch.job_count, launch.jobs[0].first_plane, [&] { ((void (*)(Launch))function->kernel)(launch); });
    });
#endif
}

Status cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                      unsigned block_z, unsigned shared_bytes, void* stream, void** arguments, void** extra) {
    const LaunchConfig config = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
    return cuLaunchKernelEx(&config, function, arguments, extra);
}
}
