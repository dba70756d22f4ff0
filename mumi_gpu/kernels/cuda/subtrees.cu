// Choose the subtree that must be regrown for a row to leave a tree. cpu/subtrees.py has the rule.

#include "nodes.cuh"
#include "entries.cuh"
#include "block.cuh"

enum Drawn { NOT_DRAWN, DRAWN, UNSURE };

struct Choice {
    Subtree subtree;
    i64 drawn, n_close, stays_leaf;
};
static_assert(sizeof(Choice) == 7 * 8);

// kernels/subtrees.py describes these, under `CloseSplits`.
struct CloseSplit {
    Subtree node;
    i64 leaf_start, feature;
    u64 key, threshold, below, above;
    i64 is_settled;
};
static_assert(sizeof(CloseSplit) == 11 * 8);

__device__ inline double gain_of(const double* inside, const double* outside, int n_classes,
                                 int own, double removed) {
    if (REGRESSION) {
        const double n_inside = inside[0] - removed, n_outside = outside[0];
        const double gap = inside[1] / n_inside - outside[1] / n_outside;
        return n_inside > 0 ? gap * gap * (n_inside * n_outside / (n_inside + n_outside)) : 0;
    }
    double n_inside = -removed;
    double n_outside = 0;
    double gain = 0;
    for (int label = 0; label < n_classes; ++label) {
        n_inside += inside[label];
        n_outside += outside[label];
    }
    if (n_inside <= 0) return 0;
    for (int label = 0; label < n_classes; ++label) {
        double gap =
            (inside[label] - removed * (label == own)) / n_inside - outside[label] / n_outside;
        gain += gap * gap;
    }
    return gain * (n_inside * n_outside / (n_inside + n_outside));
}

// Add up the first leaves under a node, and return how many there were.
//
// The block keeps a list of nodes from left to right, and in each round puts every split's children
// in its place. Each node has a leaf under it, so the list can be cut to the number wanted.
__device__ inline int add_leaves(const ChooseSubtrees& args, const Block& block, int top,
                                 double target, double* totals) {
    const int most = args.reach.most_leaves;
    const int share = (most + blockDim.x - 1) / blockDim.x;
    int* slots = (int*)block.room();
    int* next = slots + most;
    int n = 1;
    __syncthreads();
    if (threadIdx.x == 0) slots[0] = top;
    __syncthreads();
    for (;;) {
        const int first = min((int)threadIdx.x * share, n);
        const int stop = min(first + share, n);
        int n_own = 0;
        for (int i = first; i < stop; ++i) n_own += 1 + args.nodes[slots[i]].is_split();
        int place = block.sum_before(n_own);
        for (int i = first; i < stop; ++i) {
            const Node node = args.nodes[slots[i]];
            for (int side = 0; side <= node.is_split(); ++side, ++place)
                if (place < most) next[place] = slots[i] + node.left_offset(args.shift) + side;
        }
        const int n_next = block.share(place, blockDim.x - 1);
        if (n_next == n) break;
        int* old = slots;
        slots = next;
        next = old;
        n = min(n_next, most);
    }
    // The sums round, so each is taken by one thread, in the CPU's order.
    for (int label = threadIdx.x; label < args.n_classes; label += blockDim.x) {
        double total = 0;
        for (int i = 0; i < n; ++i) {
            const Count* leaf = args.counts + slots[i] * args.n_classes;
            total += REGRESSION && label ? leaf[0] * (leaf[1] - target) : leaf[label];
        }
        totals[label] = total;
    }
    __syncthreads();
    return n;
}

// Climb from the leaf, and return the least depth at which a split is rejected.
__device__ inline int highest_rejected(const ChooseSubtrees& args, const Block& block, Subtree leaf,
                                       i64 row, u64 seed) {
    double* inside = block.totals();
    double* outside = block.before();
    const double target = REGRESSION ? args.targets[row] : 0;
    const int own = args.labels[row];
    add_leaves(args, block, leaf.slot, target, inside);
    const double removed = fmin(args.weights[row], inside[own]);
    int rejected = leaf.depth;
    bool dominates = false;
    for (int slot = leaf.slot, depth = leaf.depth, n_leaves = 1;
         depth && removed > 0 && (n_leaves < args.reach.most_leaves || dominates);) {
        n_leaves += add_leaves(args, block, slot ^ 1, target, outside);
        slot = parent_of(args.parents, slot);
        --depth;
        const double gain = gain_of(inside, outside, args.n_classes, own, 0);
        const double lost = gain - gain_of(inside, outside, args.n_classes, own, removed);
        dominates = REGRESSION && 4 * lost > gain;
        if (uniform(seed, depth + 1) * gain < args.reach.chance_per_gain * lost) rejected = depth;
        __syncthreads();
        for (int label = threadIdx.x; label < args.n_classes; label += blockDim.x)
            inside[label] += outside[label];
    }
    return rejected;
}

__device__ inline bool has_entry(const ChooseSubtrees& args, const Block& block, i64 lo, i64 hi,
                                 i64 row) {
    int n_found = 0;
    for (i64 place = lo + threadIdx.x; place < hi; place += blockDim.x)
        n_found += row_of(args.entries[place], args.row_bits) == args.numbers[row];
    return block.sum(n_found);
}

// Say whether enough rows, and enough weight, remain in a node.
__device__ inline bool could_be_a_leaf(const ChooseSubtrees& args, const Block& block,
                                       Subtree node) {
    const Stored& stored = args.stored;
    i64 n_remaining = 0;
    double weight = 0;
    for (i64 first = node.lo; first < node.hi; first += blockDim.x) {
        const i64 place = first + threadIdx.x;
        const u32 entry = place < node.hi ? args.entries[place] : VACANT;
        const i64 row = row_of(entry, args.row_bits);
        const bool is_there = remains(row, stored.labels, stored.n_rows);
        n_remaining += block.sum(is_there);
        if (args.reach.min_weight) {
            const double own =
                is_there ? weight_of((entry >> args.row_bits) + 1, stored.draw_weights[row]) : 0;
            weight += block.reduce(own, [](double a, double b) { return a + b; });
        }
        if (n_remaining >= args.reach.min_leaf && weight >= args.reach.min_weight) return true;
    }
    return false;
}

// Search the row's `side` of a split, from its leaf on and then from its start.
__device__ inline bool is_close(const ChooseSubtrees& args, const Block& block, Subtree side,
                                const CloseSplit& split) {
    const Stored& stored = args.stored;
    const int n_between = args.closeness.n_between;
    if (split.key == MISSING || !n_between) return false;
    const u64 low = min(split.key, split.threshold);
    const u64 high = max(split.key, split.threshold);
    const i64 size = side.hi - side.lo;
    const i64 n_searched = stored.X_encoded ? min(size, args.block_limit) : 0;
    int n_found = 0;
    for (i64 first = 0; first < n_searched && n_found < n_between; first += blockDim.x) {
        const i64 step = first + threadIdx.x;
        const i64 place = side.lo + (split.leaf_start - side.lo + step) % size;
        const i64 row = row_of(step < size ? args.entries[place] : VACANT, args.row_bits);
        const bool counts = row < args.closeness.n_older && stored.labels[row] >= 0;
        const u64 other =
            counts ? stored.X_encoded[row * args.n_features + split.feature] : MISSING;
        n_found += block.sum(other == split.key ? n_between : low <= other && other <= high);
    }
    return n_found < n_between;
}

// Find the nearest keys on both sides of the threshold, unless the node is too large for a block.
__device__ inline void settle(const ChooseSubtrees& args, const Block& block, CloseSplit& split) {
    const Stored& stored = args.stored;
    if (!stored.X_encoded || split.node.hi - split.node.lo > args.block_limit) return;
    // Negation reverses the order of keys, and keeps MISSING.
    u64 below = MISSING;
    u64 negated_above = MISSING;
    for (i64 place = split.node.lo + threadIdx.x; place < split.node.hi; place += blockDim.x) {
        const i64 row = row_of(args.entries[place], args.row_bits);
        if (!remains(row, stored.labels, stored.n_rows)) continue;
        const u64 key = stored.X_encoded[row * args.n_features + split.feature];
        if (key <= split.threshold)
            below = max(below, key);
        else
            negated_above = max(negated_above, 0 - key);
    }
    auto greater = [](u64 a, u64 b) { return max(a, b); };
    split.below = block.reduce(below, greater);
    split.above = 0 - block.reduce(negated_above, greater);
    split.is_settled = true;
}

// One block a row in a tree. Its threads all follow the same path.
extern "C" __global__ void choose_subtrees(const __grid_constant__ ChooseSubtrees args) {
    const Block block{(int)args.n_classes};
    for (i64 cell = blockIdx.x; cell < args.n_trees * args.n_rows; cell += gridDim.x) {
        const i64 tree = cell / args.n_rows;
        const i64 row = cell % args.n_rows;
        auto step = [&](Subtree node) {
            return node.step(args.nodes, args.shift, args.left_sizes,
                             args.X_encoded + row * args.n_features);
        };
        Subtree node{args.roots[tree], 0, args.offsets[tree], args.offsets[tree + 1]}, leaf = node;
        while (args.nodes[leaf.slot].is_split()) leaf = step(leaf);
        const Drawn drawn = !args.numbers                                   ? DRAWN
                            : leaf.hi - leaf.lo > args.block_limit          ? UNSURE
                            : has_entry(args, block, leaf.lo, leaf.hi, row) ? DRAWN
                                                                            : NOT_DRAWN;
        int n_close = 0;
        bool stays_leaf = false;
        if (drawn != NOT_DRAWN) {
            const u64 seed = scramble(args.seed, cell);
            const int rejected = highest_rejected(args, block, leaf, row, seed);
            const double luck = 1 - uniform(seed, 0);
            const double size = args.reach.size / sqrt(luck);
            while (node.depth < rejected && node.hi - node.lo > size) {
                const Subtree child = step(node);
                if (!could_be_a_leaf(args, block, child)) break;
                const int feature = args.nodes[node.slot].feature(args.shift);
                CloseSplit split{node, leaf.lo, feature,
                                 args.X_encoded[row * args.n_features + feature],
                                 args.nodes[node.slot].threshold()};
                if (is_close(args, block, child, split)) {
                    settle(args, block, split);
                    if (threadIdx.x == 0 && n_close < args.most_close)
                        args.close[cell * args.most_close + n_close] = split;
                    ++n_close;
                }
                node = child;
            }
            stays_leaf = node.slot == leaf.slot &&
                         node.hi - node.lo > fmax(size, args.reach.leaf_retries / luck);
        }
        if (threadIdx.x == 0) args.chosen[cell] = Choice{node, drawn, n_close, stays_leaf};
    }
}

// One block a tile of a chosen subtree, whose leaf was too large for one block to search.
extern "C" __global__ void find_entries(const __grid_constant__ ChooseSubtrees args) {
    const Block block{(int)args.n_classes};
    for (i64 tile = blockIdx.x; tile < args.first_tiles[args.n_unsure]; tile += gridDim.x) {
        const i64 item = owner_of(args.first_tiles, args.n_unsure, tile);
        const i64 cell = args.unsure[item];
        const Subtree node = args.chosen[cell].subtree;
        const i64 lo = node.lo + (tile - args.first_tiles[item]) * args.tile_size;
        const bool is_there =
            has_entry(args, block, lo, min(lo + args.tile_size, node.hi), cell % args.n_rows);
        if (is_there && threadIdx.x == 0) atomicOr(args.is_found + item, 1);
    }
}
