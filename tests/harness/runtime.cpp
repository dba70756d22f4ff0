// Runs a grid on fibers, and checks every load and store that the compiler reports from the kernel.
//
// Between barriers, threads run one after another, forwards or backwards at random, so code that
// lacks a barrier reads stale or poisoned data.

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

struct Index {
    unsigned x;
};
struct Span {
    uintptr_t start, stop;
};
constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16, FINISHED = -1;

Index threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned long long shared[32 << 10];

static void (*run_thread)(void** arguments);
alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
static jmp_buf scheduler, fibers[MAX_THREADS];
static bool started[MAX_THREADS];
static int stopped_at;
static void** arguments;
static const Span* spans;
static size_t n_spans, shared_bytes;
static char fault[200];
static uint64_t luck = 1;

static bool coin() { return (luck = luck * 6364136223846793005ull + 1) >> 63; }

void barrier(int line) {
    stopped_at = line;
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

void fail(const char* problem) {
    strcpy(fault, problem);
    _longjmp(scheduler, 1);
}

static void fiber() {
    for (;;) {
        run_thread(arguments);
        barrier(FINISHED);
    }
}

static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (started[thread]) _longjmp(fibers[thread], 1);
    static ucontext_t context;
    started[thread] = true;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, fiber, 0);
    setcontext(&context);
}

static void check(uintptr_t address, size_t size, size_t alignment) {
    auto within = [=](const void* start, size_t length) {
        return address >= (uintptr_t)start && address + size <= (uintptr_t)start + length;
    };
    if (within(stacks[threadIdx.x], STACK_BYTES)) return;
    bool inside = within(shared, shared_bytes);
    for (size_t i = 0; i < n_spans && !inside; ++i)
        inside = address >= spans[i].start && address + size <= spans[i].stop;
    inside = inside || within(&threadIdx, 4) || within(&blockIdx, 4) || within(&blockDim, 4) ||
             within(&gridDim, 4);
    if (inside && address % alignment == 0) return;
    snprintf(fault, sizeof fault, "%s access of %zu bytes by thread %u of block %u",
             inside ? "misaligned" : "out-of-bounds", size, threadIdx.x, blockIdx.x);
    _longjmp(scheduler, 1);
}

static void run_block() {
    memset(shared, 0xCD, shared_bytes);
    for (int line = 0; line != FINISHED;) {
        bool backwards = coin();
        for (unsigned turn = 0; turn < blockDim.x; ++turn) {
            resume(backwards ? blockDim.x - 1 - turn : turn);
            if (!*fault && turn && stopped_at != line)
                strcpy(fault, "threads reach different barriers");
            if (*fault) return;
            line = stopped_at;
        }
    }
}

extern "C" {

const char* launch(void (*kernel)(void**), size_t n_blocks, size_t n_threads, size_t n_shared,
                   void** values, const Span* arrays, size_t n_arrays) {
    if (*fault) memset(started, 0, sizeof started);
    *fault = 0, run_thread = kernel, gridDim.x = n_blocks, blockDim.x = n_threads,
    shared_bytes = n_shared;
    arguments = values, spans = arrays, n_spans = n_arrays;
#ifdef __SSE__
    unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | 0x8040);  // flush subnormals, as CuPy's -ftz=true does
#endif
    bool backwards = coin();
    for (size_t block = 0; block < n_blocks && !*fault; ++block) {
        blockIdx.x = backwards ? n_blocks - 1 - block : block;
        run_block();
    }
#ifdef __SSE__
    _mm_setcsr(modes);
#endif
    return fault;
}

#define HOOKS(size)                                                           \
    void __asan_load##size##_noabort(uintptr_t at) { check(at, size, size); } \
    void __asan_store##size##_noabort(uintptr_t at) { check(at, size, size); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __asan_loadN_noabort(uintptr_t at, size_t size) {
    check(at, size, 1);
}
void __asan_storeN_noabort(uintptr_t at, size_t size) { check(at, size, 1); }
void __asan_handle_no_return() {}
}
