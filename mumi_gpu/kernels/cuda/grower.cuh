// The steps of growing one node, which the kernels in grow.cu share.

enum Counter { SMALL, MEDIUM, LARGE, TILES, LARGEST, N_COUNTERS };
enum Flag { VARIES = 1, HAS_MISSING = 2 };

struct Task {
    u64 seed;
    int tree, node, lo, hi, link;
};

#define GROWER_PARAMETERS                                                                          \
    i64 n_threads, const u32 *X_encoded, const int *rows, const int *labels, const float *weights, \
        const i64 *offsets, const int *sizes, const double *targets, i64 largest,                  \
        const u64 *seeds, const int *max_depths, RULE_PARAMETERS, const u64 *row_keys,             \
        const int *root_links, RECORD_PARAMETERS, int *n_nodes, int *order, int *left,             \
        int *feature, bool *missing_right, float *threshold, Count *counts, int *left_sizes,       \
        i64 n_trees, i64 n_samples, i64 n_features, i64 n_classes, Task *queues, int *tiles,       \
        int *n_queued, i64 small_size, i64 tile_size, i64 depth
#define GROWER                                                                                    \
    Grower {                                                                                      \
        X_encoded, rows, labels, weights, targets, offsets, sizes, max_depths, (int)max_features, \
            (int)min_split, (int)min_leaf, min_gain, entropy != 0, random_splits != 0, n_nodes,   \
            order, left, feature, missing_right, threshold, counts, left_sizes, n_samples,        \
            n_features, (int)n_classes, queues, tiles, n_queued, (int)small_size, (int)tile_size, \
            (int)depth                                                                            \
    }

__device__ inline u32 between(u32 lower, u32 upper, double share) {
    if (upper == HIGHEST) return HIGHEST - 1;
    double value = widen(single_bits(lower)) * (1 - share) + widen(single_bits(upper)) * share;
    u32 key = single_key(narrow(value));
    return max(lower, min(key - (widen(single_bits(key)) > value), upper - 1));
}

struct Grower {
    const u32* X_encoded;
    const int *rows, *labels;
    const float* weights;
    const double* targets;
    const i64* offsets;
    const int *sizes, *max_depths;
    int max_features, min_split, min_leaf;
    double min_gain;
    bool entropy, random_splits;
    int *n_nodes, *order, *left, *feature;
    bool* missing_right;
    float* threshold;
    Count* counts;
    int* left_sizes;
    i64 n_samples, n_features;
    int n_classes;
    Task* queues;
    int *tiles, *n_queued;
    int small_size, tile_size, depth;

    // Levels take turns in two sets of queues, and in three of counters so that one can be cleared.
    __device__ int* counters(int level) const { return n_queued + level % 3 * N_COUNTERS; }
    __device__ int most_large() const { return (int)n_samples / (tile_size + 1); }
    __device__ int most_tiles() const { return 2 * most_large() + 1; }
    __device__ Task* queue(int level, int kind) const {
        i64 large = n_samples + (int)n_samples / (small_size + 1);
        Task* all = queues + level % 2 * (large + most_large());
        return all + (kind == SMALL ? 0 : kind == MEDIUM ? n_samples : large);
    }
    __device__ int* first_tiles(int level) const {
        return tiles + level % 2 * (most_large() + most_tiles());
    }
    __device__ int* tile_owners(int level) const { return first_tiles(level) + most_large(); }

    __device__ void push(int level, Task task) const {
        int n = task.hi - task.lo, kind = n <= small_size ? SMALL : n <= tile_size ? MEDIUM : LARGE;
        int place = atomicAdd(counters(level) + kind, 1);
        queue(level, kind)[place] = task;
        atomicMax(counters(level) + LARGEST, n);
        if (kind != LARGE) return;
        int n_tiles = (n + tile_size - 1) / tile_size;
        int first = first_tiles(level)[place] = atomicAdd(counters(level) + TILES, n_tiles);
        for (int tile = first; tile < first + n_tiles; ++tile) tile_owners(level)[tile] = place;
    }

    __device__ i64 start_of(Task task) const { return offsets[task.tree] + task.lo; }
    __device__ int entries_before(int tree, i64 sample) const {
        return sample * (offsets[tree + 1] - offsets[tree]) / sizes[tree];
    }
    __device__ Sample sample_at(int sample) const {
        return Sample{rows[sample], labels[sample], weights[sample],
                      REGRESSION ? targets[sample] : 0};
    }
    __device__ u32 key_of(int sample, int column) const {
        return X_encoded[rows[sample] * n_features + column];
    }
    __device__ u64 entry_of(int sample, int column, int side) const {
        u32 key = key_of(sample, column);
        return (u64)(key != MISSING ? key : side ? LOWEST : HIGHEST) << 32 | sample;
    }
    __device__ bool goes_right(int sample, Split split) const {
        u32 key = key_of(sample, split.feature);
        return key == MISSING ? split.missing_right : key > split.key;
    }

    __device__ bool may_split(Task task, const double* totals) const {
        return ::may_split(totals, n_classes, task.hi - task.lo, max_depths[task.tree] - depth,
                           min_split, min_leaf);
    }

    // Score the thresholds in the tile of a sorted column that begins at `first`. `before` has each
    // class's weight in the earlier tiles, or is null.
    __device__ Split score_tile(const Block& block, Task task, const u64* sorted, int first,
                                int column, int side, const double* totals, const double* before,
                                Range range) const {
        const int n = task.hi - task.lo, begin = first + RUN * threadIdx.x;
        int n_missing = 0;
        if (side)
            n_missing = count_below(sorted, n, (u64)(LOWEST + 1) << 32);
        else if (sorted[n - 1] >> 32 == HIGHEST)
            n_missing = n - count_below(sorted, n, (u64)HIGHEST << 32);
        u32 cut = 0;
        if (random_splits) {
            u32 least = sorted[side ? n_missing : 0] >> 32;
            u32 most = sorted[side ? n - 1 : n - 1 - n_missing] >> 32;
            cut = between(least, most, uniform(task.seed, 2 * column + 4));
            if (side != (n_missing && least < most && uniform(task.seed, 2 * column + 5) < 0.5))
                return Split{NO_SCORE};
        }

        int own_labels[RUN];
        float own_weights[RUN];
        double own_firsts[RUN];
        double left_terms[RUN] = {}, right_terms[RUN] = {}, n_left[RUN] = {}, total = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            own_labels[i] = begin + i < n ? labels[(u32)sorted[begin + i]] : -1;
            own_weights[i] = begin + i < n ? weights[(u32)sorted[begin + i]] : 0;
            own_firsts[i] = REGRESSION && begin + i < n
                                ? range.first_part(targets[(u32)sorted[begin + i]], own_weights[i])
                                : 0;
        }
        auto part = [&](int i, int label) -> double {
            if (REGRESSION) return label ? own_weights[i] - own_firsts[i] : own_firsts[i];
            return own_labels[i] == label ? own_weights[i] : 0;
        };
        for (int label = 0; label < n_classes; ++label) {
            if (totals[label] == 0) continue;
            double sum = 0;
#pragma unroll
            for (int i = 0; i < RUN; ++i) sum += part(i, label);
            sum = block.sum_before(sum) + (before ? before[label] : 0);
            total += totals[label];
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                if (begin + i >= n) continue;
                sum += part(i, label);
                left_terms[i] += term(sum, entropy);
                right_terms[i] += term(totals[label] - sum, entropy);
                n_left[i] += sum;
            }
        }

        double score = NO_SCORE;
        int size = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            if (begin + i + 1 < min_leaf || begin + i >= n - min_leaf) continue;
            u32 lower = sorted[begin + i] >> 32, upper = sorted[begin + i + 1] >> 32;
            if (lower == upper || lower == LOWEST) continue;
            if (random_splits && !(lower <= cut && cut < upper)) continue;
            double here =
                purity(left_terms[i], right_terms[i], n_left[i], total - n_left[i], entropy);
            if (here > score) score = here, size = begin + i + 1;
        }
        block.share_best(score, size);
        if (score == NO_SCORE) return Split{NO_SCORE};
        if (!random_splits) cut = between(sorted[size - 1] >> 32, sorted[size] >> 32, 0.5);
        return Split{score, column, size, cut, n_missing ? side == 0 : size <= n - size};
    }

    // Write the node, as a split if the best one gains enough, and say whether it does.
    __device__ bool finish(Task task, const double* totals, Range range, Split best,
                           int left_link = NO_RECORD) const {
        double total = 0, terms = 0;
        for (int label = 0; label < n_classes; ++label)
            total += totals[label], terms += term(totals[label], entropy);
        double unsplit = entropy ? terms - term(total, true) : terms / total;
        const double span = range.high - range.low;
        const bool splits =
            best.score > NO_SCORE &&
            (best.score - unsplit + 1e-9 * total) * (REGRESSION ? span * span / 2 : 1) >= min_gain;
        const i64 node = 2 * offsets[task.tree] + task.node;
        for (int label = threadIdx.x; label < n_classes; label += blockDim.x)
            counts[node * n_classes + label] = splits        ? 0
                                               : !REGRESSION ? totals[label]
                                               : label       ? range.mean_of(totals)
                                                             : total;
        if (threadIdx.x) return splits;
        const int child = left[node] = splits ? atomicAdd(n_nodes + task.tree, 2) : 0;
        const int middle = task.lo + (splits ? best.n_left : 0);
        feature[node] = splits ? best.feature : 0;
        left_sizes[node] = entries_before(task.tree, middle) - entries_before(task.tree, task.lo);
        missing_right[node] = splits && best.missing_right;
        ((u32*)threshold)[node] = splits ? single_bits(best.key) : 0;
        if (splits) {
            push(depth + 1,
                 Task{child_seed(task.seed, 0), task.tree, child, task.lo, middle, left_link});
            push(depth + 1, Task{child_seed(task.seed, 1), task.tree, child + 1, middle, task.hi,
                                 left_link + (left_link != NO_RECORD)});
        }
        return splits;
    }

    // Deal one tile's samples out to the node's two sides, whose `cursors` are null if it is alone.
    __device__ void partition(const Block& block, Task task, const int* samples, int n, Split split,
                              int* cursors) const {
        int own[RUN], places[RUN];
        block.clear(nullptr, 0);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            int place = i * blockDim.x + threadIdx.x;
            own[i] = place < n ? samples[place] : -1, places[i] = 0;
            if (own[i] < 0) continue;
            int side = goes_right(own[i], split);
            places[i] = 2 * atomicAdd(block.tallies + side, 1) + side;
        }
        __syncthreads();
        if (threadIdx.x < 2) {
            int& tally = block.tallies[threadIdx.x];
            tally = threadIdx.x * split.n_left +
                    (cursors ? atomicAdd(cursors + threadIdx.x, tally) : 0);
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            if (own[i] >= 0)
                order[start_of(task) + block.tallies[places[i] & 1] + places[i] / 2] = own[i];
    }
};
