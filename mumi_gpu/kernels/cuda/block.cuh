// What the threads of one block do together, through shared memory.

// The samples that a thread takes at a time. A block's share is a *tile*.
#define RUN 4

// A bitonic network whose comparators all point one way, so that it needs no padding.
__device__ inline void sort_words(u64* words, u32 n) {
    __syncthreads();
    for (u32 span = 1; span < n; span *= 2)
        for (u32 gap = span; gap; gap /= 2) {
            for (u32 pair = threadIdx.x;; pair += blockDim.x) {
                u32 low = 2 * pair - (pair & (gap - 1));
                u32 high = low ^ (gap == span ? 2 * gap - 1 : gap);
                if (low >= n) break;
                if (high >= n) continue;
                u64 first = words[low];
                u64 second = words[high];
                if (first > second) {
                    words[low] = second;
                    words[high] = first;
                }
            }
            __syncthreads();
        }
}

// A whole number in shared memory that many threads add to, with 32-bit atomics alone.
struct Tally {
    u32 low, high;

    __device__ void add(u64 amount) {
        const u32 small = amount;
        const bool carries = small && atomicAdd(&low, small) + small < small;
        const u32 large = (amount >> 32) + carries;
        if (large) atomicAdd(&high, large);
    }
    __device__ u64 value() const { return (u64)high << 32 | low; }
};

// A power of two in which the weights of rows that weigh `total` in all are whole numbers.
// cpu/leaf_index.py, under `Samples`, says why there is one.
struct WeightUnit {
    double size, per_weight;

    __device__ explicit WeightUnit(double total)
        : size(__longlong_as_double(__double_as_longlong(total) & 0x7FFll << 52) * 0x1p-53),
          per_weight(1 / size) {}
    __device__ u64 count(double weight) const { return (u64)(weight * per_weight); }
};

// A block's shared memory, whose size kernels/tiling.py works out. Loops over it are unrolled only
// a little, or the grower would run out of registers.
struct Block {
    static constexpr u32 GROUP = 16, OWN_WORDS = 96, NOTE_WORDS = 32, SCRATCH_WORDS = 4;
    int n_classes;

    // The kernel's own.
    __device__ u64* own() const { return shared; }
    // A few numbers, for one step at a time.
    __device__ int* notes() const { return (int*)(shared + OWN_WORDS); }
    // Two numbers for each class.
    __device__ double* totals() const { return (double*)(shared + OWN_WORDS + NOTE_WORDS); }
    __device__ double* before() const { return totals() + n_classes; }
    // SCRATCH_WORDS for each thread, and then for each group of threads.
    __device__ u64* scratch() const { return (u64*)(before() + n_classes); }
    // All that is left, for a sorted column or for histograms.
    __device__ u64* room() const {
        return scratch() + SCRATCH_WORDS * (blockDim.x + blockDim.x / GROUP);
    }

    // Return the sum of the values of the threads before this one.
    template <class T>
    __device__ T sum_before(T value) const {
        const u32 thread = threadIdx.x;
        T* values = (T*)scratch();
        T* groups = values + blockDim.x;
        values[thread] = value;
        __syncthreads();
        if (thread < blockDim.x / GROUP) {
            T sum = 0;
#pragma unroll 4
            for (u32 i = 0; i < GROUP; ++i) sum += values[thread * GROUP + i];
            groups[thread] = sum;
        }
        __syncthreads();
        T sum = 0;
#pragma unroll 2
        for (u32 group = 0; group < thread / GROUP; ++group) sum += groups[group];
#pragma unroll 2
        for (u32 other = thread / GROUP * GROUP; other < thread; ++other) sum += values[other];
        __syncthreads();
        return sum;
    }

    // Give every thread the join of all their values, which must not depend on their order.
    template <class T, class Join>
    __device__ T reduce(T value, Join join) const {
        static_assert(sizeof(T) <= 8 * SCRATCH_WORDS);
        const u32 thread = threadIdx.x;
        const u32 n_groups = blockDim.x / GROUP;
        T* values = (T*)scratch();
        T* groups = values + blockDim.x;
        values[thread] = value;
        __syncthreads();
        if (thread < n_groups) {
#pragma unroll 4
            for (u32 i = 1; i < GROUP; ++i) value = join(value, values[thread + i * n_groups]);
            groups[thread] = value;
        }
        __syncthreads();
        value = groups[0];
#pragma unroll 2
        for (u32 group = 1; group < n_groups; ++group) value = join(value, groups[group]);
        __syncthreads();
        return value;
    }

    __device__ int sum(int value) const {
        return reduce(value, [](int first, int second) { return first + second; });
    }

    // Give all threads the best score, with the smallest index that reaches it.
    __device__ void share_best(double& score, int& index) const {
        struct Best {
            double score;
            int index;
        };
        const Best best = reduce(Best{score, index}, [](Best a, Best b) {
            return b.score > a.score || (b.score == a.score && b.index < a.index) ? b : a;
        });
        score = best.score;
        index = best.index;
    }

    // Give all threads the value of one of them.
    __device__ int share(int value, u32 from_thread) const {
        int* cell = (int*)scratch();
        if (threadIdx.x == from_thread) *cell = value;
        __syncthreads();
        value = *cell;
        __syncthreads();
        return value;
    }

    template <class T>
    __device__ void clear(T* cells, i64 n) const {
        __syncthreads();
        for (i64 i = threadIdx.x; i < n; i += blockDim.x) cells[i] = T{};
        __syncthreads();
    }
};
