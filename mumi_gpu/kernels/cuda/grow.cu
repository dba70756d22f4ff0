// Grow a batch of trees, one level a launch. Twin: grow.py.
//
// One block takes one node, whose samples are a range of `rows` and `weights`. For each feature it
// sorts them, scores every threshold, and at the end reorders them into its children's ranges.
// Small nodes get blocks of one warp and large ones wide blocks, so children go to one of two
// queues.

#define LOWEST 0x00800000u
#define HIGHEST 0xFF800000u
#define NO_SCORE (-1e300)

struct Task {
    int tree, node, lo, hi;
};

__device__ inline int shuffled(u64 seed, i64 place, i64 n_features) {
    int bits = 1;
    while (1ll << bits < n_features) ++bits;
    i64 mask = (1ll << bits) - 1, value = place;
    do {
        for (int turn = 0; turn < 3; ++turn) {
            i64 noise = scramble(seed, turn) >> 1;
            value = (value * ((noise & mask) | 1) + (noise >> 32)) & mask;
            value ^= value >> ((bits + 1) / 2);
        }
    } while (value >= n_features);
    return (value + (i64)(uniform(seed, 3) * n_features)) % n_features;
}

__device__ inline double term(double weight, bool entropy) {
    return entropy ? (weight > 0 ? weight * log2(weight) : 0) : weight * weight;
}

__device__ inline double purity(double left, double right, double n_left, double n_right,
                                bool entropy) {
    if (entropy) return (left - term(n_left, true)) + (right - term(n_right, true));
    return (left * n_right + right * n_left) / (n_left * n_right);
}

__device__ inline u32 between(u32 lower, u32 upper, double share) {
    if (upper == HIGHEST) return HIGHEST - 1;
    double value = widen(single_bits(lower)) * (1 - share) + widen(single_bits(upper)) * share;
    u32 key = single_key(narrow(value));
    return max(lower, min(key - (widen(single_bits(key)) > value), upper - 1));
}

// A bitonic network whose comparators all point one way, so that it needs no padding.
__device__ inline void sort_entries(u64* entries, u32 n) {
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

__device__ inline double sum_before(double value, double* partial) {
    partial[threadIdx.x] = value;
    __syncthreads();
    double sum = 0;
    for (u32 thread = 0; thread < threadIdx.x; ++thread) sum += partial[thread];
    __syncthreads();
    return sum;
}

// Give all threads the block's best score, with the smallest size that reaches it.
__device__ inline void share_best(double& score, int& size, double* scores, int* sizes) {
    scores[threadIdx.x] = score, sizes[threadIdx.x] = size;
    __syncthreads();
    score = NO_SCORE;
    for (u32 thread = 0; thread < blockDim.x; ++thread)
        if (scores[thread] > score) score = scores[thread], size = sizes[thread];
    __syncthreads();
}

// Shared memory, in 8-byte words: n_classes, 2 * blockDim.x, 4, and 4 * capacity. A node with more
// samples than `capacity` works in `overflow`, which has four words for each sample.
extern "C" __global__ void __launch_bounds__(512, 1)
    grow_trees(i64 n_threads, const u32* keys, const int* labels, int* all_rows, float* all_weights,
               const i64* bounds, const u64* seeds, const int* max_depths, i64 max_features,
               i64 min_split, i64 min_leaf, double min_gain, i64 entropy, i64 random_splits,
               int* n_nodes, int* splits, float* counts, i64 n_features, i64 n_classes, i64 depth,
               i64 capacity, i64 small_size, const Task* tasks, u64* overflow, Task* next_small,
               Task* next_large, int* n_next) {
    const Task task = tasks[blockIdx.x];
    const i64 offset = bounds[task.tree] + task.lo, node = 2 * bounds[task.tree] + task.node;
    const int n = task.hi - task.lo, thread = threadIdx.x, n_block = blockDim.x;
    int* rows = all_rows + offset;
    float* weights = all_weights + offset;
    double *totals = (double*)shared, *partial = totals + n_classes;
    int* sizes = (int*)(partial + n_block);
    u32* tallies = (u32*)(partial + 2 * n_block);
    u64* entries = n <= capacity ? (u64*)(tallies + 8) : overflow + 4 * offset;
    double *left_terms = (double*)entries + n, *right_terms = left_terms + n,
           *n_left = right_terms + n;

    for (int label = thread; label < n_classes; label += n_block) totals[label] = 0;
    __syncthreads();
    for (int i = thread; i < n; i += n_block)
        atomicAdd(totals + labels[rows[i]], (double)weights[i]);
    __syncthreads();
    int n_present = 0;
    double total = 0, terms = 0;
    for (int label = 0; label < n_classes; ++label) {
        if (label % n_block == thread) counts[node * n_classes + label] = (float)totals[label];
        n_present += totals[label] > 0;
        total += totals[label];
        terms += term(totals[label], entropy);
    }
    if (n_present < 2 || n < max(min_split, 2 * min_leaf) || depth >= max_depths[task.tree]) return;

    // Each thread scans one run of the sorted samples.
    const int run = (n + n_block - 1) / n_block, begin = min(thread * run, n),
              end = min(begin + run, n);
    const u64 seed = scramble(scramble(seeds[task.tree], task.lo), task.hi);
    double best = NO_SCORE;
    int best_feature = -1, best_size = 0;
    u32 best_key = 0;
    bool best_right = false, any_varied = false;
    for (int visit = 0; visit < n_features && (visit < max_features || !any_varied); ++visit) {
        const int feature = shuffled(seed, visit, n_features);
        for (int side = 0; side < 2; ++side) {
            __syncthreads();
            if (thread == 0) tallies[0] = 0;
            __syncthreads();
            for (int i = thread; i < n; i += n_block) {
                u32 key = keys[rows[i] * n_features + feature];
                if (key == MISSING) key = side ? LOWEST : HIGHEST, atomicAdd(tallies, 1u);
                entries[i] = (u64)key << 32 | i;
            }
            __syncthreads();
            const int n_missing = tallies[0];
            sort_entries(entries, n);
            if (entries[0] >> 32 == entries[n - 1] >> 32) break;
            any_varied = true;

            u32 cut = 0;
            bool wanted = true;
            if (random_splits) {
                u32 least = entries[side ? n_missing : 0] >> 32;
                u32 most = entries[side ? n - 1 : n - 1 - n_missing] >> 32;
                cut = between(least, most, uniform(seed, 2 * feature + 4));
                wanted =
                    side == (n_missing && least < most && uniform(seed, 2 * feature + 5) < 0.5);
            }
            for (int i = begin; i < end; ++i) left_terms[i] = right_terms[i] = n_left[i] = 0;
            for (int label = 0; label < n_classes; ++label) {
                if (totals[label] == 0) continue;
                double left = 0;
                for (int i = begin; i < end; ++i)
                    if (labels[rows[(u32)entries[i]]] == label) left += weights[(u32)entries[i]];
                left = sum_before(left, partial);
                for (int i = begin; i < end; ++i) {
                    if (labels[rows[(u32)entries[i]]] == label) left += weights[(u32)entries[i]];
                    left_terms[i] += term(left, entropy);
                    right_terms[i] += term(totals[label] - left, entropy);
                    n_left[i] += left;
                }
            }
            double score = NO_SCORE;
            int size = 0;
            for (int i = begin; wanted && i < end && i < n - min_leaf; ++i) {
                u32 lower = entries[i] >> 32, upper = entries[i + 1] >> 32;
                if (i + 1 < min_leaf || lower == upper || lower == LOWEST) continue;
                if (random_splits && !(lower <= cut && cut < upper)) continue;
                double here =
                    purity(left_terms[i], right_terms[i], n_left[i], total - n_left[i], entropy);
                if (here > score) score = here, size = i + 1;
            }
            share_best(score, size, partial, sizes);
            if (score > best) {
                best = score, best_feature = feature, best_size = size;
                best_key = random_splits
                               ? cut
                               : between(entries[size - 1] >> 32, entries[size] >> 32, 0.5);
                best_right = n_missing ? side == 0 : 2 * size <= n;
            }
            if (!n_missing) break;
        }
    }
    double unsplit = entropy ? terms - term(total, true) : terms / total;
    if (best_feature < 0 || best - unsplit + 1e-9 * total < min_gain) return;

    __syncthreads();
    if (thread == 0) tallies[0] = 0, tallies[1] = best_size;
    __syncthreads();
    for (int i = thread; i < n; i += n_block) {
        u32 key = keys[rows[i] * n_features + best_feature];
        bool right = key == MISSING ? best_right : key > best_key;
        entries[atomicAdd(tallies + right, 1u)] = (u64)__float_as_uint(weights[i]) << 32 | rows[i];
    }
    __syncthreads();
    for (int i = thread; i < n; i += n_block)
        rows[i] = (u32)entries[i], weights[i] = __uint_as_float(entries[i] >> 32);
    if (thread) return;
    int child = atomicAdd(n_nodes + task.tree, 2), middle = task.lo + best_size;
    splits[4 * node] = child, splits[4 * node + 1] = best_feature;
    splits[4 * node + 2] = best_right, splits[4 * node + 3] = single_bits(best_key);
    for (int side = 0; side < 2; ++side) {
        Task next = {task.tree, child + side, side ? middle : task.lo, side ? task.hi : middle};
        bool large = next.hi - next.lo > small_size;
        (large ? next_large : next_small)[atomicAdd(n_next + large, 1)] = next;
    }
}
