// The stages that try every threshold of a tiled node. They take `n_columns` columns at a time,
// from `first_column`: each tile is sorted, the tiles are merged, and each is then scored.

enum Flag { VARIES = 1, HAS_MISSING = 2 };

// One tile of one column.
struct ColumnTile {
    const Grower& grower;
    const Tile& tile;
    const GrowTrees& args = grower.args;
    const Sorting& sorting = args.sorting;

    __device__ int column() const { return args.first_column + tile.place; }
    __device__ int side() const { return column() % 2; }
    __device__ i64 cell() const { return tile.place * sorting.most_tiles + tile.number; }
    __device__ double* totals() const { return sorting.totals + tile.node * args.n_classes; }
    __device__ int* flags() const { return sorting.flags + tile.node * args.n_features; }
    __device__ Range range() const {
        return REGRESSION ? sorting.extents[tile.node].range() : Range{};
    }
    __device__ const int* samples() const { return args.order + tile.start + tile.first; }

    // The merge steps alternate between two copies of the node's column.
    __device__ u64* sorted(int step) const {
        const i64 copy = step % 2 * sorting.most_columns + tile.place;
        return sorting.sorted + copy * args.n_samples + tile.start;
    }

    // The class sums of a node's tiles are a Fenwick tree, whose items are numbered from 1. So a
    // tile adds to few of them, and reads few for the sum of all tiles before it.
    __device__ int n_before() const { return tile.first / args.tile_size; }
    __device__ double* sums(int item) const {
        return sorting.tile_sums + (cell() - n_before() + item - 1) * args.n_classes;
    }

    // Return the column's feature, or -1 if it offers no split.
    __device__ int feature() const {
        if (!grower.may_split(tile.pending, totals())) return -1;
        const u64 seed = tile.pending.seed;
        int feature = shuffled(seed, column() / 2, args.n_features);
        // If none of the first `max_features` varies, the next that does takes the first's place.
        for (int visit = 1; column() < 2 && !(flags()[feature] & VARIES); ++visit) {
            if (visit == args.n_features) return -1;
            feature = shuffled(seed, visit, args.n_features);
            if (visit < args.rule.max_features && flags()[feature] & VARIES) return -1;
        }
        const int needed = side() ? VARIES | HAS_MISSING : VARIES;
        return (flags()[feature] & needed) == needed ? feature : -1;
    }
};

extern "C" __global__ void __launch_bounds__(512, 1)
    measure_tiles(const __grid_constant__ GrowTrees args) {
    for_each_tile(args, 1, [&](const Grower& grower, const Tile& tile) {
        const auto reader = grower.reader(ColumnTile{grower, tile}.samples());
        args.sorting.extents[tile.node].include(Extent::of(grower.block, reader, tile.n));
    });
}

// Add up the node's classes, and flag its features.
extern "C" __global__ void __launch_bounds__(512, 1)
    survey_tiles(const __grid_constant__ GrowTrees args) {
    for_each_tile(args, 1, [&](const Grower& grower, const Tile& tile) {
        const ColumnTile own{grower, tile};
        grower.set_aside(tile.start + tile.first, tile.n);
        add_up(grower.block, grower.reader(own.samples()), tile.n, own.range());
        for (int label = threadIdx.x; label < args.n_classes; label += blockDim.x)
            atomicAdd(own.totals() + label, grower.block.totals()[label]);
        // A warp reads neighbouring features of one row.
        for (int column = threadIdx.x % 32; column < args.n_features; column += 32) {
            const u32 first = grower.key_of(args.order[tile.start], column);
            int found = 0;
            for (int i = threadIdx.x / 32; i < tile.n; i += blockDim.x / 32) {
                u32 key = grower.key_of(own.samples()[i], column);
                found |= (key != first) * VARIES | (key == MISSING) * HAS_MISSING;
            }
            if (found) atomicOr(own.flags() + column, found);
        }
    });
}

// Also clear what the later stages add to.
extern "C" __global__ void __launch_bounds__(512, 1)
    sort_tiles(const __grid_constant__ GrowTrees args) {
    for_each_tile(args, args.n_columns, [&](const Grower& grower, const Tile& tile) {
        const ColumnTile own{grower, tile};
        if (threadIdx.x == 0) args.sorting.splits[own.cell()] = Split{NO_SCORE};
        if (threadIdx.x < 2 && !tile.first && !tile.place)
            args.sorting.best[2 * tile.node + threadIdx.x] = 0;
        const int feature = own.feature();
        if (feature < 0) return;
        grower.block.clear(own.sums(own.n_before() + 1), args.n_classes);
        u64* ranked = grower.block.room();
        for (int i = threadIdx.x; i < tile.n; i += blockDim.x)
            ranked[i] = grower.ranked_of(own.samples()[i], feature, own.side());
        sort_words(ranked, tile.n);
        for (int i = threadIdx.x; i < tile.n; i += blockDim.x)
            own.sorted(0)[tile.first + i] = ranked[i];
    });
}

// Merge neighbouring runs of 2^step tiles. Their words differ, so each finds its place by its rank
// in the other run.
extern "C" __global__ void __launch_bounds__(512, 1)
    merge_runs(const __grid_constant__ GrowTrees args) {
    for_each_tile(args, args.n_columns, [&](const Grower& grower, const Tile& tile) {
        const ColumnTile own{grower, tile};
        if (own.feature() < 0) return;
        const i64 n = tile.pending.size();
        const i64 run = (i64)args.tile_size << args.step;
        const i64 start = (own.n_before() >> args.step) * run;
        const i64 other = (own.n_before() >> args.step ^ 1) * run;
        const u64* source = own.sorted(args.step);
        u64* merged = own.sorted(args.step + 1) + min(start, other);
        for (i64 i = tile.first + threadIdx.x; i < tile.first + tile.n; i += blockDim.x)
            merged[i - start + count_below(source + other, min(run, n - other), source[i])] =
                source[i];
    });
}

extern "C" __global__ void __launch_bounds__(512, 1)
    sum_tiles(const __grid_constant__ GrowTrees args) {
    for_each_tile(args, args.n_columns, [&](const Grower& grower, const Tile& tile) {
        const ColumnTile own{grower, tile};
        if (own.feature() < 0) return;
        const u64* ranked = own.sorted(args.step) + tile.first;
        add_up(
            grower.block, [&](int i) { return grower.sample_at(sample_in(ranked[i])); }, tile.n,
            own.range());
        const int n_tiles = (tile.pending.size() - 1) / args.tile_size + 1;
        for (int label = threadIdx.x; label < args.n_classes; label += blockDim.x)
            for (int item = own.n_before() + 1; item <= n_tiles; item += item & -item)
                atomicAdd(own.sums(item) + label, grower.block.totals()[label]);
    });
}

// Also raise the first of the node's two words of `best` to the key of its best score.
extern "C" __global__ void __launch_bounds__(512, 1)
    score_tiles(const __grid_constant__ GrowTrees args) {
    for_each_tile(args, args.n_columns, [&](const Grower& grower, const Tile& tile) {
        const ColumnTile own{grower, tile};
        const int feature = own.feature();
        if (feature < 0) return;
        for (int label = threadIdx.x; label < args.n_classes; label += blockDim.x) {
            double sum = 0;
            for (int item = own.n_before(); item; item -= item & -item)
                sum += own.sums(item)[label];
            grower.block.before()[label] = sum;
        }
        __syncthreads();
        const Split split = grower.score_tile(tile.pending, own.sorted(args.step), tile.first,
                                              feature, own.side(), own.totals(), own.range());
        if (threadIdx.x) return;
        args.sorting.splits[own.cell()] = split;
        atomicMax(args.sorting.best + 2 * tile.node, double_key(split.score));
    });
}

// One thread a tile of a column. The second word of `best` gets the complement of the first cell
// that has the best score.
extern "C" __global__ void mark_best_tiles(const __grid_constant__ GrowTrees args) {
    if (thread_index() >= args.n_columns * count_tiles(args.level)) return;
    const Grower grower(args);
    const Tile tile(grower, thread_index());
    const i64 cell = ColumnTile{grower, tile}.cell();
    u64* best = args.sorting.best + 2 * tile.node;
    if (double_key(args.sorting.splits[cell].score) == best[0]) atomicMax(best + 1, ~(u64)cell);
}

// One block a node. After the last columns, the node is written.
extern "C" __global__ void __launch_bounds__(512, 1)
    choose_sorted_splits(const __grid_constant__ GrowTrees args) {
    const Grower grower(args);
    const Sorting& sorting = args.sorting;
    for (int node = blockIdx.x; node < count_nodes(args.level); node += gridDim.x) {
        Split best = args.first_column ? args.chosen[node] : Split{NO_SCORE};
        const u64 marked = sorting.best[2 * node + 1];
        if (marked && sorting.splits[~marked].score > best.score) best = sorting.splits[~marked];
        __syncthreads();
        const bool is_last = args.first_column + args.n_columns == 2 * args.rule.max_features;
        const Range range = REGRESSION ? sorting.extents[node].range() : Range{};
        if (is_last && !grower.finish(args.level.nodes[node],
                                      sorting.totals + node * args.n_classes, range, best, nullptr))
            best.score = NO_SCORE;
        if (threadIdx.x == 0) args.chosen[node] = best;
    }
}
