// Write, replace and merge the nodes of a forest.

#include "nodes.cuh"
#include "sweep.cuh"

// One thread a leaf.
extern "C" __global__ void store_leaves(const __grid_constant__ StoreLeaves args) {
    const i64 item = thread_index();
    if (item >= args.n_threads || args.slots[item] < 0) return;
    const int slot = args.slots[item];
    args.nodes[slot] = leaf_with(args.counts + slot * args.n_classes,
                                 args.new_counts + item * args.n_classes, args.n_classes);
}

// Write the node that is `within` a tree, whose root goes to `top` and the rest to `pairs`.
__device__ inline void write_node(const Slots& forest, int shift, const NewTrees& trees, i64 node,
                                  i64 within, int top, const int* pairs, Word threshold) {
    const i64 n_classes = forest.n_classes;
    const int slot = within ? 2 * pairs[(within - 1) >> 1] + (int)((within - 1) & 1) : top;
    Count* counts = forest.counts + slot * n_classes;
    if (!trees.left[node]) {
        forest.nodes[slot] = leaf_with(counts, trees.counts + node * n_classes, n_classes);
        return;
    }
    const int child = 2 * pairs[trees.left[node] >> 1];
    forest.nodes[slot] =
        Node::split(shift, child - slot, trees.feature[node], trees.missing_right[node], threshold);
    forest.parents[child >> 1] = slot - child;
    for (int label = 0; label < n_classes; ++label) counts[label] = 0;
}

// One thread a node.
extern "C" __global__ void write_trees(const __grid_constant__ WriteTrees args) {
    const i64 node = thread_index();
    if (node >= args.n_threads) return;
    const i64 tree = owner_of(args.trees.offsets, args.n_trees, node);
    const i64 first = args.trees.offsets[tree];
    write_node(args.forest, args.shift, args.trees, node, node - first, args.tops[tree],
               args.pairs + (first - tree) / 2, args.keys[node]);
}

__device__ inline void blank(const Slots& forest, int slot) {
    forest.nodes[slot] = Node{0, 0};
    for (int label = 0; label < forest.n_classes; ++label)
        forest.counts[slot * forest.n_classes + label] = 0;
}

// Replacing subtrees has three stages. The later ones do nothing if the log has overflowed, and the
// last leaves out any tree that lacks room.

// The slots of an old subtree, which `sweep` moves into the log.
struct OldSlots {
    const ReplaceSubtrees& args;
    int* list;
    i64 capacity;

    __device__ i64 reserve(int n) const { return atomicAdd(args.log.n_slots, (u64)n); }
    __device__ int child(int slot, int side) const {
        const Node node = args.forest.nodes[slot];
        return node.is_split() ? slot + node.left_offset(args.shift) + side : -1;
    }
    __device__ void take(i64 first, int n, bool is_top) const {
        const Slots& forest = args.forest;
        // A subtree's own top keeps its pair, which it shares with a node that stays.
        const bool frees_pairs = !is_top || args.rounds.tops;
        for (i64 place = first + threadIdx.x; place < first + n; place += blockDim.x) {
            const int slot = list[place];
            args.log.nodes[place] = forest.nodes[slot];
            for (int label = 0; label < forest.n_classes; ++label)
                args.log.counts[place * forest.n_classes + label] =
                    forest.counts[slot * forest.n_classes + label];
            blank(forest, slot);
            args.log.parents[place] = FREE;
            if (!frees_pairs || slot & 1) continue;
            args.log.parents[place] = forest.parents[slot >> 1];
            args.log.left_sizes[place] = forest.left_sizes[slot >> 1];
            forest.parents[slot >> 1] = FREE;
            forest.left_sizes[slot >> 1] = 0;
        }
    }
};

__device__ inline i64 tree_of(const ReplaceSubtrees& args, i64 subtree) {
    return owner_of(args.subtrees.firsts, args.claims.n_trees, subtree);
}

__device__ inline int* pairs_of(const ReplaceSubtrees& args, i64 tree) {
    return args.claims.pairs + args.trees.offsets[args.subtrees.firsts[tree]] / 2;
}

// One block a subtree. It also books the new subtree's share of the pairs that its tree will claim.
extern "C" __global__ void take_out_subtrees(const __grid_constant__ ReplaceSubtrees args) {
    const OldSlots slots{args, args.log.slots, args.log.capacity};
    const Rounds& rounds = args.rounds;
    for (i64 item = blockIdx.x; item < rounds.n_tops; item += gridDim.x) {
        if (!rounds.tops && threadIdx.x == 0) {
            const int n_pairs = args.subtrees.sizes[item] / 2;
            args.first_pairs[item] = atomicAdd(args.claims.n_wanted + tree_of(args, item), n_pairs);
            args.leaves[item] = n_pairs ? -1 : args.subtrees.tops[item];
        }
        sweep(slots, rounds.tops ? rounds.tops[item] : args.subtrees.tops[item], rounds);
    }
}

// One block for each of the `n_parts` parts of a tree's pairs.
extern "C" __global__ void claim_pairs(const __grid_constant__ ReplaceSubtrees args) {
    const i64 tree = blockIdx.x / args.n_parts;
    const int n_wanted = args.claims.n_wanted[tree];
    if (!n_wanted || *args.log.n_slots > args.log.capacity) return;
    const i64 first = args.tree_offsets[tree] / 2 + blockIdx.x % args.n_parts * args.part_size;
    const i64 stop = min(first + args.part_size, args.tree_offsets[tree + 1] / 2);
    for (i64 pair = first + threadIdx.x; pair < stop; pair += blockDim.x) {
        if (args.forest.parents[pair] != FREE) continue;
        const int place = atomicAdd(args.claims.n_found + tree, 1);
        if (place >= n_wanted) return;
        pairs_of(args, tree)[place] = pair;
    }
}

// Return the key of a threshold from the grower.
__device__ inline Word key_of(const ReplaceSubtrees& args, i64 node) {
    const u32 bits = __float_as_uint(args.thresholds[node]);
    if (!args.grid) return args.is_double ? double_key(widen(bits)) : single_key(bits);
    const i64 edge = fmin(widen(bits), args.n_edges - 1.0);
    return args.grid[args.trees.feature[node] * args.n_edges + edge];
}

// One thread a node, or a place where the grower had room for one.
extern "C" __global__ void replace_subtrees(const __grid_constant__ ReplaceSubtrees args) {
    const i64 node = thread_index();
    if (node >= args.n_threads || *args.log.n_slots > args.log.capacity) return;
    const i64 subtree = owner_of(args.trees.offsets, args.subtrees.n_subtrees, node);
    const i64 within = node - args.trees.offsets[subtree];
    const i64 tree = tree_of(args, subtree);
    if (within >= args.subtrees.sizes[subtree]) return;
    if (args.claims.n_found[tree] < args.claims.n_wanted[tree]) return;
    const int* pairs = pairs_of(args, tree) + args.first_pairs[subtree];
    write_node(args.forest, args.shift, args.trees, node, within, args.subtrees.tops[subtree],
               pairs, key_of(args, node));
    const int left = args.trees.left[node];
    if (left) args.forest.left_sizes[pairs[left >> 1]] = args.left_sizes[node];
}

// One thread a leaf, which climbs while it can merge. Of two threads that finish sibling leaves, at
// least one sees both, and whichever frees the pair goes on.
extern "C" __global__ void merge_siblings(const __grid_constant__ MergeSiblings args) {
    const Slots forest{args.nodes, args.counts, args.parents, args.left_sizes, args.n_classes};
    const i64 item = thread_index();
    const i64 n_classes = args.n_classes;
    if (item >= args.n_threads) return;
    for (int leaf = args.leaves[item]; leaf >= 0 && is_pure_pair(args.nodes + (leaf & ~1));) {
        const int pair = leaf >> 1;
        const int offset = ((volatile int*)args.parents)[pair];
        if (offset == FREE || offset == ROOT) break;
        const i64 merge = atomicAdd((u64*)args.n_merges, 1ull);
        if (merge >= args.capacity) {
            args.leaves[item] = leaf;
            return;
        }
        if (atomicCAS(args.parents + pair, offset, FREE) != offset) {
            args.old_slots[3 * merge] = -1;
            break;
        }
        __threadfence();
        args.old_left_sizes[merge] = args.left_sizes[pair];
        args.left_sizes[pair] = 0;
        leaf = 2 * pair + offset;
        Count* old = args.old_counts + 3 * merge * n_classes;
        for (int side = 0; side < 3; ++side) {
            const int slot = args.old_slots[3 * merge + side] = side < 2 ? 2 * pair + side : leaf;
            args.old_nodes[3 * merge + side] = read_shared(args.nodes + slot);
            const volatile Count* counts = args.counts + slot * n_classes;
            for (int label = 0; label < n_classes; ++label)
                old[side * n_classes + label] = counts[label];
        }
        Count* merged = args.counts + leaf * n_classes;
        for (int label = 0; label < n_classes; ++label)
            merged[label] = old[label] + old[n_classes + label];
        blank(forest, 2 * pair);
        blank(forest, 2 * pair + 1);
        publish_leaf(args.nodes + leaf, leaf_with(merged, merged, n_classes));
    }
    args.leaves[item] = -1;
}
