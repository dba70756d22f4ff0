// Choose the subtree that must be regrown for a row to leave a tree. cpu/subtrees.py has the rule.

#include "nodes.cuh"
#include "entries.cuh"

__device__ inline double gain_of(const double* inside, const double* outside, int n_classes,
                                 int own, double removed) {
    if (REGRESSION) {
        const double n_inside = inside[0] - removed, n_outside = outside[0];
        const double gap = inside[1] / n_inside - outside[1] / n_outside;
        return n_inside > 0 ? gap * gap * (n_inside * n_outside / (n_inside + n_outside)) : 0;
    }
    double n_inside = -removed, n_outside = 0, gain = 0;
    for (int label = 0; label < n_classes; ++label)
        n_inside += inside[label], n_outside += outside[label];
    if (n_inside <= 0) return 0;
    for (int label = 0; label < n_classes; ++label) {
        double gap =
            (inside[label] - removed * (label == own)) / n_inside - outside[label] / n_outside;
        gain += gap * gap;
    }
    return gain * (n_inside * n_outside / (n_inside + n_outside));
}

// One thread a row in a tree. `sums` (n_cells, 2, n_classes) is scratch.
extern "C" __global__ void choose_subtrees(
    i64 n_cells, const Node* nodes, const Count* counts, const int* parents, i64 shift,
    const int* roots, const i64* offsets, const u32* entries, i64 row_bits,
    const int* stored_labels, const Key* X_encoded, const int* labels, const int* numbers,
    const double* weights, const double* targets, double least_size, double chance_per_gain,
    i64 most_leaves, i64 min_leaf, i64 seed, Subtree* chosen, i64 n_stored, i64 n_rows,
    i64 n_features, i64 n_classes, double* sums) {
    const i64 cell = thread_index(), tree = cell / n_rows, row = cell % n_rows;
    if (cell >= n_cells) return;
    auto step = [&](Subtree node) {
        return node.step(nodes, shift, counts, n_classes, X_encoded + row * n_features);
    };
    // Add up the first leaves under a node, and return how many there were.
    auto add_leaves = [&](int top, double* totals) {
        for (int slot = top, n_leaves = 1;; ++slot, ++n_leaves) {
            while (nodes[slot].is_split()) slot += nodes[slot].left_offset(shift);
            const Count* leaf = counts + slot * n_classes;
            for (int label = 0; label < n_classes; ++label)
                totals[label] +=
                    REGRESSION && label ? leaf[0] * (leaf[1] - targets[row]) : leaf[label];
            while (slot != top && slot & 1) slot = parent_of(parents, slot);
            if (slot == top || n_leaves == most_leaves) return n_leaves;
        }
    };

    Subtree node{roots[tree], 0, offsets[tree], offsets[tree + 1]}, leaf = node;
    while (nodes[leaf.slot].is_split()) leaf = step(leaf);
    while (numbers && leaf.lo < leaf.hi && row_of(entries[leaf.lo], row_bits) != numbers[row])
        ++leaf.lo;
    if (numbers && leaf.lo == leaf.hi) {
        chosen[cell].slot = -1;
        return;
    }

    const u64 own_seed = scramble(seed, cell);
    double *inside = sums + 2 * cell * n_classes, *outside = inside + n_classes;
    for (int label = 0; label < n_classes; ++label) inside[label] = 0;
    add_leaves(leaf.slot, inside);
    const double removed = fmin(weights[row], inside[labels[row]]);
    int rejected = leaf.depth;
    bool dominates = false;
    for (int slot = leaf.slot, depth = leaf.depth, n_leaves = 1;
         depth && removed > 0 && (n_leaves < most_leaves || dominates);) {
        for (int label = 0; label < n_classes; ++label) outside[label] = 0;
        n_leaves += add_leaves(slot ^ 1, outside);
        slot = parent_of(parents, slot), --depth;
        double gain = gain_of(inside, outside, n_classes, labels[row], 0);
        double lost = gain - gain_of(inside, outside, n_classes, labels[row], removed);
        dominates = REGRESSION && 4 * lost > gain;
        if (uniform(own_seed, depth + 1) * gain < chance_per_gain * lost) rejected = depth;
        for (int label = 0; label < n_classes; ++label) inside[label] += outside[label];
    }

    const double size = least_size / sqrt(1 - uniform(own_seed, 0));
    while (node.depth < rejected && node.hi - node.lo > size) {
        const Subtree child = step(node);
        i64 n_remaining = 0;
        for (i64 i = child.lo; i < child.hi && n_remaining < min_leaf; ++i)
            n_remaining += remains(row_of(entries[i], row_bits), stored_labels, n_stored);
        if (n_remaining < min_leaf) break;
        node = child;
    }
    chosen[cell] = node;
}
