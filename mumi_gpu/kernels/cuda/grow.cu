// Grow a batch of trees, level by level. The nodes of a level wait in queues on the device.
//
// A node's samples are a range of `order`. For each *column*, which is a feature with its missing
// values sorted last or first, they are sorted and every threshold is scored. A thread takes RUN
// samples, and a block's share is a *tile*. A node of one tile is grown by one block, of one warp
// if that is enough. A larger one passes through stages with a block for each tile of each column,
// so that it can use the whole card.

#define RUN 4
#define LOWEST 0x00800000u
#define HIGHEST 0xFF800000u
#define NO_SCORE (-1e300)

enum Counter { SMALL, MEDIUM, LARGE, TILES, LARGEST, N_COUNTERS };
enum Flag { VARIES = 1, HAS_MISSING = 2 };

struct Task {
    int tree, node, lo, hi;
};

struct Split {
    double score;
    int feature, n_left;
    u32 key;
    int missing_right;
};

#define GROWER_PARAMETERS                                                                          \
    i64 n_threads, const u32 *X_encoded, const int *rows, const int *labels, const float *weights, \
        const i64 *offsets, const int *sizes, i64 largest, const u64 *seeds,                       \
        const int *max_depths, i64 max_features, i64 min_split, i64 min_leaf, double min_gain,     \
        i64 entropy, i64 random_splits, int *n_nodes, int *order, int *left, int *feature,         \
        bool *missing_right, float *threshold, float *counts, int *left_sizes, i64 n_trees,        \
        i64 n_samples, i64 n_features, i64 n_classes, Task *queues, int *tiles, int *n_queued,     \
        i64 small_size, i64 tile_size, i64 depth
#define GROWER                                                                                    \
    Grower {                                                                                      \
        X_encoded, rows, labels, weights, offsets, seeds, max_depths, (int)max_features,          \
            (int)min_split, (int)min_leaf, min_gain, entropy != 0, random_splits != 0, n_nodes,   \
            order, left, feature, missing_right, threshold, counts, left_sizes, n_samples,        \
            n_features, (int)n_classes, queues, tiles, n_queued, (int)small_size, (int)tile_size, \
            (int)depth                                                                            \
    }

__device__ inline int shuffled(u64 seed, i64 place, i64 n_features) {
    int bits = 1;
    while (1ll << bits < n_features) ++bits;
    i64 mask = (1ll << bits) - 1, value = place;
    do {
        for (int round = 0; round < 3; ++round) {
            i64 noise = scramble(seed, round) >> 1;
            value = (value * ((noise & mask) | 1) + (noise >> 32)) & mask;
            value ^= value >> ((bits + 1) / 2);
        }
    } while (value >= n_features);
    value += (i64)(uniform(seed, 3) * n_features);
    return value < n_features ? value : value - n_features;
}

__device__ inline double term(double weight, bool entropy) {
    return entropy ? (weight > 0 ? weight * portable_log2(weight) : 0) : weight * weight;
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

struct Grower {
    const u32* X_encoded;
    const int *rows, *labels;
    const float* weights;
    const i64* offsets;
    const u64* seeds;
    const int* max_depths;
    int max_features, min_split, min_leaf;
    double min_gain;
    bool entropy, random_splits;
    int *n_nodes, *order, *left, *feature;
    bool* missing_right;
    float *threshold, *counts;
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
    __device__ u64 seed_of(Task task) const {
        return scramble(scramble(seeds[task.tree], task.lo), task.hi);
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
        int n_present = 0, n = task.hi - task.lo;
        for (int label = 0; label < n_classes; ++label) n_present += totals[label] > 0;
        return n_present > 1 && n >= min_split && n / 2 >= min_leaf &&
               depth < max_depths[task.tree];
    }

    // Score the thresholds in the tile of a sorted column that begins at `first`. `before` has each
    // class's weight in the earlier tiles, or is null.
    __device__ Split score_tile(const Block& block, Task task, const u64* sorted, int first,
                                int column, int side, const double* totals,
                                const double* before) const {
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
            u64 seed = seed_of(task);
            cut = between(least, most, uniform(seed, 2 * column + 4));
            if (side != (n_missing && least < most && uniform(seed, 2 * column + 5) < 0.5))
                return Split{NO_SCORE};
        }

        int own_labels[RUN];
        float own_weights[RUN];
        double left_terms[RUN] = {}, right_terms[RUN] = {}, n_left[RUN] = {}, total = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            own_labels[i] = begin + i < n ? labels[(u32)sorted[begin + i]] : -1;
            own_weights[i] = begin + i < n ? weights[(u32)sorted[begin + i]] : 0;
        }
        for (int label = 0; label < n_classes; ++label) {
            if (totals[label] == 0) continue;
            double sum = 0;
#pragma unroll
            for (int i = 0; i < RUN; ++i) sum += own_labels[i] == label ? own_weights[i] : 0;
            sum = block.sum_before(sum) + (before ? before[label] : 0);
            total += totals[label];
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                if (begin + i >= n) continue;
                sum += own_labels[i] == label ? own_weights[i] : 0;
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
    __device__ bool finish(Task task, const double* totals, Split best) const {
        double total = 0, terms = 0;
        for (int label = 0; label < n_classes; ++label)
            total += totals[label], terms += term(totals[label], entropy);
        double unsplit = entropy ? terms - term(total, true) : terms / total;
        const bool splits =
            best.score > NO_SCORE && best.score - unsplit + 1e-9 * total >= min_gain;
        const i64 node = 2 * offsets[task.tree] + task.node;
        for (int label = threadIdx.x; label < n_classes; label += blockDim.x)
            counts[node * n_classes + label] = splits ? 0 : (float)totals[label];
        if (threadIdx.x) return splits;
        const int child = left[node] = splits ? atomicAdd(n_nodes + task.tree, 2) : 0;
        feature[node] = splits ? best.feature : 0, left_sizes[node] = splits ? best.n_left : 0;
        missing_right[node] = splits && best.missing_right;
        ((u32*)threshold)[node] = splits ? single_bits(best.key) : 0;
        if (splits) {
            push(depth + 1, Task{task.tree, child, task.lo, task.lo + best.n_left});
            push(depth + 1, Task{task.tree, child + 1, task.lo + best.n_left, task.hi});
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

// One thread a tree.
extern "C" __global__ void queue_roots(GROWER_PARAMETERS) {
    int tree = thread_index();
    if (tree >= n_trees) return;
    n_nodes[tree] = 1;
    GROWER.push(0, Task{tree, 0, 0, sizes[tree]});
}

// One block a node of one tile.
extern "C" __global__ void __launch_bounds__(512, 1) grow_nodes(GROWER_PARAMETERS, i64 kind) {
    const Grower grower = GROWER;
    const Block block(n_classes);
    if (thread_index() < N_COUNTERS) grower.counters(depth + 2)[thread_index()] = 0;
    for (int item = blockIdx.x; item < grower.counters(depth)[kind]; item += gridDim.x) {
        const Task task = grower.queue(depth, kind)[item];
        const int n = task.hi - task.lo, *samples = order + grower.start_of(task);
        block.clear(block.totals, n_classes);
        for (int i = threadIdx.x; i < n; i += blockDim.x)
            atomicAdd(block.totals + labels[samples[i]], (double)weights[samples[i]]);
        __syncthreads();
        Split best{NO_SCORE};
        bool any_varied = false;
        const int most_visits = grower.may_split(task, block.totals) ? n_features : 0;
        for (int visit = 0; visit < most_visits && (visit < max_features || !any_varied); ++visit) {
            const int column = shuffled(grower.seed_of(task), visit, n_features);
            for (int side = 0; side < 2; ++side) {
                __syncthreads();
                for (int i = threadIdx.x; i < n; i += blockDim.x)
                    block.entries[i] = grower.entry_of(samples[i], column, side);
                sort_entries(block.entries, n);
                const u32 last = block.entries[n - 1] >> 32;
                if (block.entries[0] >> 32 == last) break;
                any_varied = true;
                Split split = grower.score_tile(block, task, block.entries, 0, column, side,
                                                block.totals, nullptr);
                if (split.score > best.score) best = split;
                if (last != HIGHEST) break;
            }
        }
        if (grower.finish(task, block.totals, best))
            grower.partition(block, task, samples, n, best, nullptr);
    }
}

// The stages for large nodes. They take `n_columns` columns at a time, from `first_column`.
//
//     totals     (n_nodes, n_classes)
//     flags      (n_nodes, 2 + n_features): the two cursors of the partition, then a Flag each
//     sorted     (2, most_columns, n_samples), between whose halves the merge steps alternate
//     tile_sums  (most_columns, most_tiles, n_classes)
//     splits     (most_columns, most_tiles), and then the best so far for each node
//     old_order  (n_samples)
#define TILED_PARAMETERS                                                                          \
    GROWER_PARAMETERS, double *totals, int *flags, u64 *sorted, double *tile_sums, Split *splits, \
        int *old_order, i64 first_column, i64 n_columns, i64 most_columns, i64 step

// One block's work in such a stage.
struct Tile {
    int number, place, node, first, n;  // `place` is the column's among those in hand
    Task task;
    i64 start;

    __device__ Tile(const Grower& grower, int item) {
        const int n_tiles = grower.counters(grower.depth)[TILES];
        number = item % n_tiles, place = item / n_tiles;
        node = grower.tile_owners(grower.depth)[number];
        task = grower.queue(grower.depth, LARGE)[node], start = grower.start_of(task);
        first = (number - grower.first_tiles(grower.depth)[node]) * grower.tile_size;
        n = min(grower.tile_size, task.hi - task.lo - first);
    }

    // Return the feature of a column, or -1 if it offers no split.
    __device__ int feature_of(const Grower& grower, const double* totals, const int* flags,
                              int column) const {
        if (!grower.may_split(task, totals + (i64)node * grower.n_classes)) return -1;
        flags += node * (2 + grower.n_features) + 2;
        const u64 seed = grower.seed_of(task);
        int feature = shuffled(seed, column / 2, grower.n_features);
        // If none of the first `max_features` varies, the next that does takes the first's place.
        for (int visit = 1; column < 2 && !(flags[feature] & VARIES); ++visit) {
            if (visit == grower.n_features) return -1;
            feature = shuffled(seed, visit, grower.n_features);
            if (visit < grower.max_features && flags[feature] & VARIES) return -1;
        }
        const int needed = column % 2 ? VARIES | HAS_MISSING : VARIES;
        return (flags[feature] & needed) == needed ? feature : -1;
    }
};

#define EACH_TILE(n_columns)                                                        \
    const Grower grower = GROWER;                                                   \
    const Block block(n_classes);                                                   \
    for (int item = blockIdx.x; item < (n_columns) * grower.counters(depth)[TILES]; \
         item += gridDim.x)

#define OPEN_COLUMN                                                                       \
    const Tile tile(grower, item);                                                        \
    const int column = tile.feature_of(grower, totals, flags, first_column + tile.place); \
    const i64 cell = (i64)tile.place * grower.most_tiles() + tile.number

#define SORTED(step) (sorted + ((step) % 2 * most_columns + tile.place) * n_samples + tile.start)

extern "C" __global__ void __launch_bounds__(512, 1) survey_tiles(TILED_PARAMETERS) {
    EACH_TILE(1) {
        const Tile tile(grower, item);
        const int* samples = order + tile.start + tile.first;
        block.clear(block.totals, n_classes);
        for (int i = threadIdx.x; i < tile.n; i += blockDim.x) {
            old_order[tile.start + tile.first + i] = samples[i];
            atomicAdd(block.totals + labels[samples[i]], (double)weights[samples[i]]);
        }
        __syncthreads();
        for (int label = threadIdx.x; label < n_classes; label += blockDim.x)
            atomicAdd(totals + tile.node * n_classes + label, block.totals[label]);
        // A warp reads neighbouring features of one row.
        for (int column = threadIdx.x % 32; column < n_features; column += 32) {
            const u32 first = grower.key_of(order[tile.start], column);
            int found = 0;
            for (int i = threadIdx.x / 32; i < tile.n; i += blockDim.x / 32) {
                u32 key = grower.key_of(samples[i], column);
                found |= (key != first) * VARIES | (key == MISSING) * HAS_MISSING;
            }
            if (found) atomicOr(flags + tile.node * (2 + n_features) + 2 + column, found);
        }
    }
}

extern "C" __global__ void __launch_bounds__(512, 1) sort_tiles(TILED_PARAMETERS) {
    EACH_TILE(n_columns) {
        OPEN_COLUMN;
        if (threadIdx.x == 0) splits[cell] = Split{NO_SCORE};
        if (column < 0) continue;
        const int* samples = order + tile.start + tile.first;
        for (int i = threadIdx.x; i < tile.n; i += blockDim.x)
            block.entries[i] = grower.entry_of(samples[i], column, (first_column + tile.place) % 2);
        sort_entries(block.entries, tile.n);
        for (int i = threadIdx.x; i < tile.n; i += blockDim.x)
            SORTED(0)[tile.first + i] = block.entries[i];
    }
}

// Merge neighbouring runs of 2^step tiles. Entries differ, so each finds its place by its rank in
// the other run.
extern "C" __global__ void __launch_bounds__(512, 1) merge_runs(TILED_PARAMETERS) {
    EACH_TILE(n_columns) {
        const Tile tile(grower, item);
        if (tile.feature_of(grower, totals, flags, first_column + tile.place) < 0) continue;
        const i64 n = tile.task.hi - tile.task.lo, run = tile_size << step;
        const i64 own = (tile.first / (int)tile_size >> step) * run;
        const i64 other = (tile.first / (int)tile_size >> step ^ 1) * run;
        const u64* source = SORTED(step);
        for (i64 i = tile.first + threadIdx.x; i < tile.first + tile.n; i += blockDim.x) {
            i64 rank = count_below(source + other, min(run, n - other), source[i]);
            SORTED(step + 1)[min(own, other) + i - own + rank] = source[i];
        }
    }
}

extern "C" __global__ void __launch_bounds__(512, 1) sum_tiles(TILED_PARAMETERS) {
    EACH_TILE(n_columns) {
        OPEN_COLUMN;
        if (column < 0) continue;
        block.clear(block.totals, n_classes);
        for (int i = threadIdx.x; i < tile.n; i += blockDim.x) {
            u32 sample = SORTED(step)[tile.first + i];
            atomicAdd(block.totals + labels[sample], (double)weights[sample]);
        }
        __syncthreads();
        for (int label = threadIdx.x; label < n_classes; label += blockDim.x)
            tile_sums[cell * n_classes + label] = block.totals[label];
    }
}

extern "C" __global__ void __launch_bounds__(512, 1) score_tiles(TILED_PARAMETERS) {
    EACH_TILE(n_columns) {
        OPEN_COLUMN;
        if (column < 0) continue;
        const int n_before = tile.first / (int)tile_size;
        block.clear(block.before, n_classes);
        for (int label = 0; label < n_classes && threadIdx.x < n_before; ++label) {
            double sum = 0;
            for (int back = threadIdx.x + 1; back <= n_before; back += blockDim.x)
                sum += tile_sums[(cell - back) * n_classes + label];
            atomicAdd(block.before + label, sum);
        }
        __syncthreads();
        Split split = grower.score_tile(block, tile.task, SORTED(step), tile.first, column,
                                        (first_column + tile.place) % 2,
                                        totals + tile.node * n_classes, block.before);
        if (threadIdx.x == 0) splits[cell] = split;
    }
}

// One block a node.
extern "C" __global__ void __launch_bounds__(512, 1) choose_splits(TILED_PARAMETERS) {
    const Grower grower = GROWER;
    const Block block(n_classes);
    Split* chosen = splits + most_columns * grower.most_tiles();
    for (int node = blockIdx.x; node < grower.counters(depth)[LARGE]; node += gridDim.x) {
        const Task task = grower.queue(depth, LARGE)[node];
        const int n_tiles = (task.hi - task.lo - 1) / (int)tile_size + 1;
        Split best = first_column ? chosen[node] : Split{NO_SCORE};
        double score = NO_SCORE;
        int cell = 0;
        for (int i = threadIdx.x; i < n_columns * n_tiles; i += blockDim.x) {
            int here =
                i / n_tiles * grower.most_tiles() + grower.first_tiles(depth)[node] + i % n_tiles;
            if (splits[here].score > score) score = splits[here].score, cell = here;
        }
        block.share_best(score, cell);
        if (score > best.score) best = splits[cell];
        const bool is_last = first_column + n_columns == 2 * max_features;
        if (is_last && !grower.finish(task, totals + node * n_classes, best)) best.score = NO_SCORE;
        if (threadIdx.x == 0) chosen[node] = best;
    }
}

extern "C" __global__ void __launch_bounds__(512, 1) partition_tiles(TILED_PARAMETERS) {
    EACH_TILE(1) {
        const Tile tile(grower, item);
        const Split split = splits[most_columns * grower.most_tiles() + tile.node];
        if (split.score == NO_SCORE) continue;
        grower.partition(block, tile.task, old_order + tile.start + tile.first, tile.n, split,
                         flags + tile.node * (2 + n_features));
    }
}
