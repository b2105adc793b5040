// The threads of one block, as coroutines on one host thread (x86-64 only).
//
// A warp runs until it blocks before the next one is scheduled, and the warp order is reversed for every other block.
// A missing barrier therefore gives a wrong result deterministically.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <vector>

struct Index {
    unsigned x, y, z;
};
inline Index threadIdx, blockIdx, gridDim;

// A cp.async that has not been waited for. A null `source` writes zeros.
struct PendingCopy {
    void* destination;
    const void* source;
    int group;
};

struct Barrier {
    unsigned arrival_count = 0, phase = 0;
};

struct Thread {
    void* stack_pointer;
    bool is_done = false;
    // The thread is blocked while `awaited_barrier` is in `awaited_phase`.
    const Barrier* awaited_barrier = nullptr;
    unsigned awaited_phase = 0;
    std::deque<PendingCopy> pending_copies;
    int copy_group_count = 0;
    // The wgmmas that have not been waited for, each with its group.
    std::deque<std::pair<int, std::function<void()>>> pending_mmas;
    int mma_group_count = 0;
};

struct Warp {
    Barrier barrier;
    void* lane_operands[32];
};

inline struct {
    std::vector<Thread> threads;
    std::vector<Warp> warps;
    Barrier barrier;
    char* shared;
    void* scheduler_stack_pointer;
    std::function<void()> kernel;
} block;

inline Thread& get_current_thread() { return block.threads[threadIdx.x]; }

[[noreturn]] inline void abort_emulation(const char* message) {
    std::fprintf(stderr, "emulator: %s\n", message);
    std::_Exit(1);
}

// Replaces swapcontext, whose system call would dominate the millions of switches.
extern "C" void switch_stack(void** saved, void* resumed);
asm(".text\n.hidden switch_stack\n.globl switch_stack\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "pop %rax; jmp *%rax\n");

// Blocks the current thread until `barrier` enters its next phase.
inline void wait_for_next_phase(const Barrier& barrier) {
    Thread& thread = get_current_thread();
    thread.awaited_barrier = &barrier;
    thread.awaited_phase = barrier.phase;
    switch_stack(&thread.stack_pointer, block.scheduler_stack_pointer);
    thread.awaited_barrier = nullptr;
}

// Waits for `thread_count` threads. The last to arrive calls `complete` before the others resume.
template <class Complete = void (*)()>
void wait_at_barrier(Barrier& barrier, unsigned thread_count, Complete complete = [] {}) {
    if (++barrier.arrival_count < thread_count) return wait_for_next_phase(barrier);
    complete();
    barrier.arrival_count = 0;
    barrier.phase++;
}

// Calls `instruction` once with the `operands` of all 32 lanes of the current warp.
template <class Operands, class Instruction> void run_warp_collective(Operands& operands, Instruction instruction) {
    Warp& warp = block.warps[threadIdx.x / 32];
    warp.lane_operands[threadIdx.x % 32] = &operands;
    wait_at_barrier(warp.barrier, 32, [&] { instruction((Operands**)warp.lane_operands); });
}

inline void run_thread() {
    block.kernel();
    get_current_thread().is_done = true;
    switch_stack(&get_current_thread().stack_pointer, block.scheduler_stack_pointer);
}

// Resumes each runnable lane of `warp` once, and returns whether there was one.
inline bool run_lanes(unsigned warp) {
    bool has_progressed = false;
    for (unsigned index = 32 * warp; index < 32 * warp + 32; index++) {
        const Thread& thread = block.threads[index];
        if (thread.is_done || (thread.awaited_barrier && thread.awaited_barrier->phase == thread.awaited_phase)) continue;
        threadIdx = {index, 0, 0};
        switch_stack(&block.scheduler_stack_pointer, thread.stack_pointer);
        has_progressed = true;
    }
    return has_progressed;
}

inline void run_block(unsigned thread_count) {
    constexpr size_t STACK_WORDS = 8192;
    static std::vector<void*> stacks(1024 * STACK_WORDS);
    static bool is_reversed;
    is_reversed = !is_reversed;
    const unsigned warp_count = thread_count / 32;
    block.threads = std::vector<Thread>(thread_count);
    block.warps.assign(warp_count, {});
    block.barrier = {};
    for (unsigned index = 0; index < thread_count; index++) {
        // Six saved registers and the entry address, with the stack aligned as after a call.
        void** top = stacks.data() + (index + 1) * STACK_WORDS;
        top[-2] = (void*)run_thread;
        block.threads[index].stack_pointer = top - 8;
    }
    for (bool has_progressed = true; has_progressed;) {
        has_progressed = false;
        for (unsigned warp = 0; warp < warp_count; warp++)
            while (run_lanes(is_reversed ? warp_count - 1 - warp : warp)) has_progressed = true;
    }
    for (const Thread& thread : block.threads)
        if (!thread.is_done) abort_emulation("deadlock at a barrier");
}
