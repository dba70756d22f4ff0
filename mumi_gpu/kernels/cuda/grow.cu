// Grow a batch of trees, level by level. The nodes of a level wait in queues on the device.
//
// A node's samples are a range of `order`. For each *column*, which is a feature with its missing
// values sorted last or first, they are sorted and every threshold is scored. A thread takes RUN
// samples, and a block's share is a *tile*. A node of one tile is grown by one block, of one warp
// if that is enough. A larger one passes through stages with a block for each tile of each column,
// so that it can use the whole card.

#include "block.cuh"
#include "split.cuh"
#include "binned_split.cuh"
#include "grower.cuh"

// One thread a tree.
extern "C" __global__ void queue_roots(GROWER_PARAMETERS) {
    int tree = thread_index();
    if (tree >= n_trees) return;
    n_nodes[tree] = 1;
    const int link = root_links ? root_links[tree] : NO_RECORD;
    if (link != NO_RECORD) links[link] = NO_RECORD;
    GROWER.push(0, Task{seeds[tree], tree, 0, 0, sizes[tree], link});
}

// One block a node of one tile.
extern "C" __global__ void __launch_bounds__(512, 1) grow_nodes(GROWER_PARAMETERS, i64 kind) {
    const Grower grower = GROWER;
    const Block block(n_classes);
    if (thread_index() < N_COUNTERS) grower.counters(depth + 2)[thread_index()] = 0;
    for (int item = blockIdx.x; item < grower.counters(depth)[kind]; item += gridDim.x) {
        const Task& task = grower.queue(depth, kind)[item];  // a copy would spill registers
        const int n = task.hi - task.lo, *samples = order + grower.start_of(task);
        const Range range =
            open_node(block, [&](int i) { return grower.sample_at(samples[i]); }, n, n_classes);
        Split best{NO_SCORE};
        int most_visits = grower.may_split(task, block.totals) ? n_features : 0;
        for (int visit = 0; visit < most_visits; ++visit) {
            const int column = shuffled(task.seed, visit, n_features);
            for (int side = 0; side < 2; ++side) {
                __syncthreads();
                for (int i = threadIdx.x; i < n; i += blockDim.x)
                    block.entries[i] = grower.entry_of(samples[i], column, side);
                sort_entries(block.entries, n);
                const u32 last = block.entries[n - 1] >> 32;
                if (block.entries[0] >> 32 == last) break;
                most_visits = max_features;  // since some feature varies
                Split split = grower.score_tile(block, task, block.entries, 0, column, side,
                                                block.totals, nullptr, range);
                if (split.score > best.score) best = split;
                if (last != HIGHEST) break;
            }
        }
        if (grower.finish(task, block.totals, range, best))
            grower.partition(block, task, samples, n, best, nullptr);
    }
}

// One block a node above `most_sorted`, however large.
extern "C" __global__ void __launch_bounds__(512, 1)
    grow_binned_nodes(GROWER_PARAMETERS, int* old_order, SCRATCH_PARAMETERS) {
    const Grower grower = GROWER;
    const Block block(n_classes);
    for (int item = blockIdx.x; item < grower.counters(depth)[MEDIUM]; item += gridDim.x) {
        const Task task = grower.queue(depth, MEDIUM)[item];
        const int n = task.hi - task.lo;
        int* samples = old_order + grower.start_of(task);
        for (int i = threadIdx.x; i < n; i += blockDim.x)
            samples[i] = order[grower.start_of(task) + i];
        if (threadIdx.x == 0 && task.link != NO_RECORD && n >= least_rows) {
            // If the pool runs out, its count turns negative, and the caller must start again.
            const int top = atomicAdd(n_free, -1);
            if (top > 0) {
                int* children = links + child_link(n_roots, links[task.link] = free[top - 1], 0);
                children[0] = children[1] = NO_RECORD;
            }
        }
        __syncthreads();
        const int place = task.link == NO_RECORD ? NO_RECORD : links[task.link];
        const Record record = RECORD(place);
        auto sample_at = [&](int i) { return grower.sample_at(samples[i]); };
        if (threadIdx.x == 0) record.head[STATE] = UNCHANGED;
        record.add_up(block, sample_at, n);
        Split best{NO_SCORE};
        if (grower.may_split(task, block.totals)) {
            record.fill(block, sample_at, n, X_encoded, n_features, row_keys, task.seed);
            best = record.best_split(block, min_leaf, entropy);
        }
        if (!grower.finish(task, block.totals, record.range(), best, child_link(n_roots, place, 0)))
            continue;
        if (threadIdx.x < 2) block.indices[threadIdx.x] = 0;
        for (int first = 0; first < n; first += RUN * blockDim.x)
            grower.partition(block, task, samples + first, n - first, best, block.indices);
    }
}

// The stages for large nodes. They take `n_columns` columns at a time, from `first_column`.
//
//     totals     (n_nodes, n_classes)
//     extents    (n_nodes), for regression
//     flags      (n_nodes, 2 + n_features): the two cursors of the partition, then a Flag each
//     sorted     (2, most_columns, n_samples), between whose halves the merge steps alternate
//     tile_sums  (most_columns, most_tiles, n_classes)
//     splits     (most_columns, most_tiles), and then the best so far for each node
//     old_order  (n_samples)
#define TILED_PARAMETERS                                                                   \
    GROWER_PARAMETERS, double *totals, Extent *extents, int *flags, u64 *sorted,           \
        double *tile_sums, Split *splits, int *old_order, i64 first_column, i64 n_columns, \
        i64 most_columns, i64 step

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
        const u64 seed = task.seed;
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

#define RANGE(node) (REGRESSION ? extents[node].range() : Range{})

extern "C" __global__ void __launch_bounds__(512, 1) measure_tiles(TILED_PARAMETERS) {
    EACH_TILE(1) {
        const Tile tile(grower, item);
        const int* samples = order + tile.start + tile.first;
        extents[tile.node].include([&](int i) { return grower.sample_at(samples[i]); }, tile.n);
    }
}

extern "C" __global__ void __launch_bounds__(512, 1) survey_tiles(TILED_PARAMETERS) {
    EACH_TILE(1) {
        const Tile tile(grower, item);
        const int* samples = order + tile.start + tile.first;
        block.clear(block.totals, n_classes);
        for (int i = threadIdx.x; i < tile.n; i += blockDim.x) {
            old_order[tile.start + tile.first + i] = samples[i];
            grower.sample_at(samples[i]).add_to(block.totals, RANGE(tile.node));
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
            grower.sample_at(sample).add_to(block.totals, RANGE(tile.node));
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
        Split split = grower.score_tile(
            block, tile.task, SORTED(step), tile.first, column, (first_column + tile.place) % 2,
            totals + tile.node * n_classes, block.before, RANGE(tile.node));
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
        if (is_last && !grower.finish(task, totals + node * n_classes, RANGE(node), best))
            best.score = NO_SCORE;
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
