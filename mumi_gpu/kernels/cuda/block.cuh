// What the threads of one block do together while they grow a node.

#define RUN 4

// A bitonic network whose comparators all point one way, so that it needs no padding.
__device__ inline void sort_entries(u64* entries, u32 n) {
    __syncthreads();
    for (u32 span = 1; span < n; span *= 2)
        for (u32 gap = span; gap; gap /= 2) {
            for (u32 pair = threadIdx.x;; pair += blockDim.x) {
                u32 low = 2 * pair - (pair & (gap - 1)),
                    high = low ^ (gap == span ? 2 * gap - 1 : gap);
                if (low >= n) break;
                if (high >= n) continue;
                u64 first = entries[low], second = entries[high];
                if (first > second) entries[low] = second, entries[high] = first;
            }
            __syncthreads();
        }
}

// A block's shared memory, and what its threads do together through it.
struct Block {
    static constexpr u32 GROUP = 16;
    double *totals, *before;  // for each class
    u64* entries;             // key << 32 | sample, for one tile
    double* values;           // for each thread, and then for each group of threads
    int *indices, *tallies;

    __device__ Block(int n_classes)
        : totals((double*)shared),
          before(totals + n_classes),
          entries((u64*)(before + n_classes)),
          values((double*)entries + RUN * blockDim.x),
          indices((int*)(values + 2 * blockDim.x)),
          tallies(indices + 2 * blockDim.x) {}

    // Return the sum of the values of the threads before this one.
    __device__ double sum_before(double value) const {
        const u32 thread = threadIdx.x;
        double* groups = values + blockDim.x;
        values[thread] = value;
        __syncthreads();
        if (thread < blockDim.x / GROUP) {
            double sum = 0;
            for (u32 i = 0; i < GROUP; ++i) sum += values[thread * GROUP + i];
            groups[thread] = sum;
        }
        __syncthreads();
        double sum = 0;
        for (u32 group = 0; group < thread / GROUP; ++group) sum += groups[group];
        for (u32 other = thread / GROUP * GROUP; other < thread; ++other) sum += values[other];
        __syncthreads();
        return sum;
    }

    // Give all threads the best score, with the smallest index that reaches it.
    __device__ void share_best(double& score, int& index) const {
        const u32 thread = threadIdx.x, n_groups = blockDim.x / GROUP;
        auto pick = [&](u32 first, u32 n) {
            score = values[first], index = indices[first];
            for (u32 i = first + 1; i < first + n; ++i)
                if (values[i] > score || (values[i] == score && indices[i] < index))
                    score = values[i], index = indices[i];
        };
        values[thread] = score, indices[thread] = index;
        __syncthreads();
        if (thread < n_groups) {
            pick(thread * GROUP, GROUP);
            values[blockDim.x + thread] = score, indices[blockDim.x + thread] = index;
        }
        __syncthreads();
        pick(blockDim.x, n_groups);
        __syncthreads();
    }

    __device__ void clear(double* sums, int n) const {
        __syncthreads();
        for (int i = threadIdx.x; i < n; i += blockDim.x) sums[i] = 0;
        if (threadIdx.x < 2) tallies[threadIdx.x] = 0;
        __syncthreads();
    }
};
