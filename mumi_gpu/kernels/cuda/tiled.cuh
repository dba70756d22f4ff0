// Grow the nodes that are too large for one block, a level at a time. Most stages have a block for
// each tile, and so use the whole card however few nodes the level has.

// One block's share of a level. `place` is its column's, among those in hand.
struct Tile {
    int number, place, node, first, n;
    const PendingNode& pending;
    i64 start;

    __device__ Tile(const Grower& grower, int item)
        : number(item % count_tiles(grower.args.level)),
          place(item / count_tiles(grower.args.level)),
          node(owner_of(grower.args.level.first_tiles, count_nodes(grower.args.level), number)),
          first((number - grower.args.level.first_tiles[node]) * grower.args.tile_size),
          pending(grower.args.level.nodes[node]),
          start(grower.start_of(pending)) {
        n = min(grower.args.tile_size, pending.size() - first);
    }
};

template <class Stage>
__device__ inline void for_each_tile(const GrowTrees& args, int n_columns, Stage stage) {
    const Grower grower(args);
    for (int item = blockIdx.x; item < n_columns * count_tiles(args.level); item += gridDim.x) {
        stage(grower, Tile(grower, item));
        __syncthreads();
    }
}

// One thread a tree.
extern "C" __global__ void queue_roots(const __grid_constant__ GrowTrees args) {
    const Grower grower(args);
    if (thread_index() < args.n_trees) grower.hand_on(grower.open_root(thread_index()), nullptr);
}

extern "C" __global__ void __launch_bounds__(512, 1)
    partition_tiles(const __grid_constant__ GrowTrees args) {
    for_each_tile(args, 1, [&](const Grower& grower, const Tile& tile) {
        const Split split = args.chosen[tile.node];
        if (split.score == NO_SCORE) return;
        auto reserve = [&](int side, int n) {
            return atomicAdd(args.cursors + 2 * tile.node + side, n);
        };
        grower.partition(tile.pending, args.old_order + tile.start + tile.first, tile.n, split,
                         reserve);
    });
}

#if BINNED

// One of the steps in filling.cuh.
extern "C" __global__ void __launch_bounds__(512, 1)
    fill_tiles(const __grid_constant__ GrowTrees args) {
    for_each_tile(args, 1, [&](const Grower& grower, const Tile& tile) {
        if (args.step == OPEN) {
            grower.set_aside(tile.start + tile.first, tile.n);
            if (tile.first) return;
            if (threadIdx.x == 0) grower.take_record(tile.pending);
            __syncthreads();
        }
        const Record record = grower.record_of(tile.pending, tile.node);
        grower.filling(tile.pending, record, tile.first, tile.n)
            .fill_tile(args.step, !tile.first, args.surveys, tile.node,
                       grower.depth_left(tile.pending), args.rule);
    });
}

// One block a node.
extern "C" __global__ void __launch_bounds__(512, 1)
    choose_binned_splits(const __grid_constant__ GrowTrees args) {
    const Grower grower(args);
    for (int node = blockIdx.x; node < count_nodes(args.level); node += gridDim.x) {
        const PendingNode& pending = args.level.nodes[node];
        const Record record = grower.record_of(pending, node);
        Split best = grower.best_binned_split(pending, record);
        if (!grower.finish(pending, record.totals(), record.range(), best, nullptr))
            best.score = NO_SCORE;
        if (threadIdx.x == 0) args.chosen[node] = best;
    }
}

#else
#include "tiled_sort.cuh"
#endif
