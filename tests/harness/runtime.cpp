// Runs a grid on fibers, and judges every load, store and atomic that the kernel makes.
//
// Blocks run one after another in a random order. So do the threads of a block, in a new order
// after each barrier. The stretch between two barriers of one block is an *epoch*. Two accesses to
// the same item race if they come from different blocks, or from different threads in one epoch,
// unless both are reads or both are atomics.

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

struct Index {
    unsigned x;
};

// An array that the kernel was given. `races` gets bit 3 * earlier + later for each pair of kinds.
struct Span {
    uintptr_t start, stop, item_bytes, races;
};

// What emulator.py asks for, and in `busiest` what it gets back.
struct Launch {
    void (*run_thread)(void** arguments);
    void** arguments;
    Span* spans;
    size_t n_spans, n_blocks, n_threads, shared_bytes, seed;
    size_t shared_races, busiest;
};

enum Kind { READ, WRITE, ATOMIC, N_KINDS };
constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16, FINISHED = -1;
constexpr int SEVERAL_THREADS = MAX_THREADS, PAGE_ITEMS = 64;

// For each kind of access to one item: its first and last epoch, and who made it in the last.
struct History {
    uint32_t first[N_KINDS], last[N_KINDS];
    uint16_t thread[N_KINDS];
};
using Pages = std::vector<std::unique_ptr<History[]>>;

Index threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned long long shared[32 << 10];

alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
static jmp_buf scheduler, fibers[MAX_THREADS];
static bool started[MAX_THREADS];
static int stopped_at;
static char fault[200];

static Launch* current;
static std::vector<Span> spans;  // the arrays, and then shared memory
static std::vector<Pages> histories;
static uint32_t epoch, first_epoch_of_block;
static size_t n_accesses;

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
        current->run_thread(current->arguments);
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

static void refuse(const char* problem, size_t size) {
    snprintf(fault, sizeof fault, "%s access of %zu bytes by thread %u of block %u", problem, size,
             threadIdx.x, blockIdx.x);
    _longjmp(scheduler, 1);
}

// One instruction nearly always reaches the same array, so its last one is tried first.
static size_t span_of(uintptr_t address, size_t size, void* instruction) {
    static size_t guesses[1024];
    size_t& guess = guesses[(uintptr_t)instruction / 4 % 1024];
    auto holds = [=](size_t i) {
        return address >= spans[i].start && address + size <= spans[i].stop;
    };
    if (guess < spans.size() && holds(guess)) return guess;
    for (guess = 0; guess < spans.size(); ++guess)
        if (holds(guess)) return guess;
    refuse("out-of-bounds", size);
    return 0;
}

static void remember(size_t span, size_t item, Kind kind) {
    auto& page = histories[span][item / PAGE_ITEMS];
    if (!page) page = std::make_unique<History[]>(PAGE_ITEMS);
    History& history = page[item % PAGE_ITEMS];
    const bool is_global = span + 1 < spans.size();
    for (int earlier = 0; earlier < N_KINDS; ++earlier) {
        if (!history.first[earlier] || (earlier == kind && kind != WRITE)) continue;
        const bool by_other_block = is_global && history.first[earlier] < first_epoch_of_block;
        const bool by_other_thread =
            history.last[earlier] == epoch && history.thread[earlier] != threadIdx.x;
        if (by_other_block || by_other_thread) spans[span].races |= 1 << (N_KINDS * earlier + kind);
    }
    if (!history.first[kind]) history.first[kind] = epoch;
    const bool is_alone = history.last[kind] != epoch || history.thread[kind] == threadIdx.x;
    history.thread[kind] = is_alone ? threadIdx.x : SEVERAL_THREADS;
    history.last[kind] = epoch;
}

static inline void access(const void* place, size_t size, size_t alignment, Kind kind, void* from) {
    const uintptr_t address = (uintptr_t)place;
    if (address - (uintptr_t)stacks[threadIdx.x] < STACK_BYTES) return;
    if (place == &threadIdx || place == &blockIdx || place == &blockDim || place == &gridDim)
        return;
    const size_t span = span_of(address, size, from);
    if (address % alignment) refuse("misaligned", size);
    const int shift = __builtin_ctzl(spans[span].item_bytes);
    const size_t offset = address - spans[span].start;
    for (size_t item = offset >> shift; item <= (offset + size - 1) >> shift; ++item)
        remember(span, item, kind);
    ++n_accesses;
}

void atomic_access(const void* place, unsigned long size) {
    access(place, size, size, ATOMIC, __builtin_return_address(0));
}

static void run_block(std::vector<unsigned>& threads, std::minstd_rand& luck) {
    memset(shared, 0xCD, current->shared_bytes);
    first_epoch_of_block = epoch + 1;
    n_accesses = 0;
    for (int line = 0; line != FINISHED;) {
        ++epoch;
        std::shuffle(threads.begin(), threads.end(), luck);
        for (size_t turn = 0; turn < threads.size(); ++turn) {
            resume(threads[turn]);
            if (!*fault && turn && stopped_at != line)
                strcpy(fault, "threads reach different barriers");
            if (*fault) return;
            line = stopped_at;
        }
    }
    current->busiest = std::max(current->busiest, n_accesses);
}

static std::vector<unsigned> numbers_below(size_t n) {
    std::vector<unsigned> numbers(n);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
}

extern "C" {

const char* launch(Launch* wanted) {
    if (*fault) memset(started, 0, sizeof started);
    *fault = 0;
    current = wanted;
    gridDim.x = wanted->n_blocks;
    blockDim.x = wanted->n_threads;
    epoch = 0;
    spans.assign(wanted->spans, wanted->spans + wanted->n_spans);
    spans.push_back(Span{(uintptr_t)shared, (uintptr_t)shared + wanted->shared_bytes, 4, 0});
    for (const Span& span : spans)
        histories.emplace_back((span.stop - span.start) / span.item_bytes / PAGE_ITEMS + 1);

    std::minstd_rand luck(wanted->seed);
    std::vector<unsigned> blocks = numbers_below(gridDim.x), threads = numbers_below(blockDim.x);
    std::shuffle(blocks.begin(), blocks.end(), luck);
#ifdef __SSE__
    unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | 0x8040);  // flush subnormals, as CuPy's -ftz=true does
#endif
    for (size_t turn = 0; turn < blocks.size() && !*fault; ++turn) {
        blockIdx.x = blocks[turn];
        run_block(threads, luck);
    }
#ifdef __SSE__
    _mm_setcsr(modes);
#endif

    std::copy(spans.begin(), spans.end() - 1, wanted->spans);
    wanted->shared_races = spans.back().races;
    histories.clear();
    return fault;
}

// The compiler puts calls to these into the kernel, as it would for ThreadSanitizer.
#define HOOK(name, size, kind)                                     \
    void __tsan_##name##size(void* at) {                           \
        access(at, size, size, kind, __builtin_return_address(0)); \
    }
#define HOOKS(size) HOOK(read, size, READ) HOOK(write, size, WRITE)
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* at, size_t size) { access(at, size, 1, READ, nullptr); }
void __tsan_write_range(void* at, size_t size) { access(at, size, 1, WRITE, nullptr); }
void __tsan_init() {}
}
