// Write, list, blank and merge the nodes of a forest.

#include "nodes.cuh"

// One thread a leaf.
extern "C" __global__ void store_leaves(i64 n_items, Node* nodes, Count* counts, const int* slots,
                                        const Count* new_counts, i64 n_classes) {
    i64 item = thread_index();
    if (item >= n_items || slots[item] < 0) return;
    nodes[slots[item]] =
        leaf_with(counts + slots[item] * n_classes, new_counts + item * n_classes, n_classes);
}

// One thread a node.
extern "C" __global__ void write_trees(i64 n_nodes, Node* nodes, Count* counts, int* parents,
                                       i64 shift, const int* tops, const int* pairs,
                                       const i64* offsets, const int* left, const int* feature,
                                       const bool* missing_right, const Key* thresholds,
                                       const Count* new_counts, const int* left_sizes, i64 n_trees,
                                       i64 n_classes) {
    i64 node = thread_index();
    if (node >= n_nodes) return;
    i64 tree = owner_of(offsets, n_trees, node), within = node - offsets[tree] - 1;
    const int* own_pairs = pairs + (offsets[tree] - tree) / 2;
    int slot = within < 0 ? tops[tree] : 2 * own_pairs[within >> 1] + (int)(within & 1);
    if (!left[node]) {
        nodes[slot] =
            leaf_with(counts + slot * n_classes, new_counts + node * n_classes, n_classes);
        return;
    }
    int child = 2 * own_pairs[left[node] >> 1];
    nodes[slot] =
        Node::split(shift, child - slot, feature[node], missing_right[node], thresholds[node]);
    parents[child >> 1] = slot - child;
    for (int label = 0; label < n_classes; ++label) counts[slot * n_classes + label] = 0;
    if (left_sizes) LeftSize(counts, slot, n_classes).set(left_sizes[node]);
}

// One block a subtree, level by level. Each level reserves its own range of `pairs`.
extern "C" __global__ void list_pairs(i64 n_threads, const Node* nodes, i64 shift, const int* tops,
                                      int* pairs, i64* n_listed, i64 capacity) {
    u64 &n_splits = shared[0], &cursor = shared[1];
    const int top = tops[blockIdx.x];
    i64 first = -1, n_slots = 1;
    auto slot_at = [&](i64 i) { return first < 0 ? top : 2 * pairs[first + i / 2] + (int)(i & 1); };
    while (n_slots) {
        if (threadIdx.x == 0) n_splits = 0;
        __syncthreads();
        for (i64 i = threadIdx.x; i < n_slots; i += blockDim.x)
            if (nodes[slot_at(i)].is_split()) atomicAdd(&n_splits, 1ull);
        __syncthreads();
        if (threadIdx.x == 0) cursor = atomicAdd((u64*)n_listed, n_splits);
        __syncthreads();
        const i64 next = cursor, n_next = n_splits;
        __syncthreads();
        if (next + n_next > capacity) return;
        for (i64 i = threadIdx.x; i < n_slots; i += blockDim.x) {
            int slot = slot_at(i);
            if (nodes[slot].is_split())
                pairs[atomicAdd(&cursor, 1ull)] = (slot + nodes[slot].left_offset(shift)) >> 1;
        }
        first = next, n_slots = 2 * n_next;
    }
}

__device__ inline void blank(Node* nodes, Count* counts, int pair, i64 n_classes) {
    nodes[2 * pair] = nodes[2 * pair + 1] = Node{0, 0};
    for (i64 cell = 0; cell < 2 * n_classes; ++cell) counts[2 * pair * n_classes + cell] = 0;
}

// One thread a pair.
extern "C" __global__ void blank_pairs(i64 n_pairs, Node* nodes, Count* counts, int* parents,
                                       const int* pairs, i64 n_classes) {
    if (thread_index() >= n_pairs) return;
    parents[pairs[thread_index()]] = FREE;
    blank(nodes, counts, pairs[thread_index()], n_classes);
}

// One block a tree, which looks at a block's worth of pairs at a time.
extern "C" __global__ void find_free_pairs(i64 n_threads, const int* parents,
                                           const i64* tree_offsets, i64* cursors,
                                           const i64* offsets, int* pairs, i64* n_lacking) {
    const i64 tree = blockIdx.x, end = tree_offsets[tree + 1] / 2;
    const i64 size = end - tree_offsets[tree] / 2, cursor = cursors[tree], stop = offsets[tree + 1];
    u64& next_place = shared[0];
    i64 place = offsets[tree], n_seen = 0;
    if (threadIdx.x == 0) next_place = place;
    for (; n_seen < size && place < stop; n_seen += blockDim.x) {
        __syncthreads();
        i64 step = n_seen + threadIdx.x, pair = end - 1 - (cursor + step) % size;
        if (step < size && parents[pair] == FREE) {
            i64 own = atomicAdd(&next_place, 1ull);
            if (own < stop) pairs[own] = pair;
        }
        __syncthreads();
        place = next_place;
    }
    if (threadIdx.x) return;
    // The last pairs looked at may include free ones that were not needed.
    cursors[tree] = (cursor + max(n_seen - (i64)blockDim.x, 0ll)) % size;
    n_lacking[tree] = max(stop - place, 0ll);
}

// One thread a leaf, which climbs while it can merge. Of two threads that finish sibling leaves, at
// least one sees both, and whichever frees the pair goes on.
extern "C" __global__ void merge_siblings(i64 n_leaves, Node* nodes, Count* counts, int* parents,
                                          int* leaves, int* old_slots, Node* old_nodes,
                                          Count* old_counts, i64* n_merges, i64 capacity,
                                          i64 n_classes) {
    i64 item = thread_index();
    if (item >= n_leaves) return;
    for (int leaf = leaves[item]; leaf >= 0 && is_pure_pair(nodes + (leaf & ~1));) {
        const int pair = leaf >> 1, offset = ((volatile int*)parents)[pair];
        if (offset == FREE || offset == ROOT) break;
        const i64 merge = atomicAdd((u64*)n_merges, 1ull);
        if (merge >= capacity) {
            leaves[item] = leaf;
            return;
        }
        if (atomicCAS(parents + pair, offset, FREE) != offset) {
            old_slots[3 * merge] = -1;
            break;
        }
        __threadfence();
        leaf = 2 * pair + offset;
        Count* old = old_counts + 3 * merge * n_classes;
        for (int side = 0; side < 3; ++side) {
            int slot = old_slots[3 * merge + side] = side < 2 ? 2 * pair + side : leaf;
            old_nodes[3 * merge + side] = read_shared(nodes + slot);
            for (int label = 0; label < n_classes; ++label)
                ((u32*)old)[side * n_classes + label] =
                    ((volatile u32*)counts)[slot * n_classes + label];
        }
        Count* merged = counts + leaf * n_classes;
        for (int label = 0; label < n_classes; ++label)
            merged[label] = old[label] + old[n_classes + label];
        blank(nodes, counts, pair, n_classes);
        publish_leaf(nodes + leaf, leaf_with(merged, merged, n_classes));
    }
    leaves[item] = -1;
}
