// Edit a working copy of the leaves that a request reaches.
//
// `slots` is (n_trees, n_rows), so neighbouring threads, which take neighbouring rows, read it
// together.

#include "summary.cuh"

#define TREE_BITS 20
#define CLASS_BITS 12
#define PARTS 65536.0
#define WHOLE (1 << 2 * CLASS_BITS)
#define NO_RELABEL 0x7FFFFFFFFFFFFFFFll

// One thread a row in a tree. Each tree has `size` slots, used as a hash table; the thread that
// takes a slot copies the leaf.
extern "C" __global__ void copy_leaves(i64 n_cells, const float* counts, const int* leaves,
                                       const int* labels, const double* amounts, int* slots,
                                       int* places, float* copies, i64* requested, int* beside,
                                       i64 n_rows, i64 n_classes, i64 size) {
    i64 cell = thread_index();
    if (cell >= n_cells) return;
    int leaf = leaves[cell], holder;
    i64 first = cell / n_rows * size, probe = (scramble(0, leaf) >> 32) * size >> 32;
    while ((holder = atomicCAS(places + first + probe, -1, leaf)) >= 0 && holder != leaf)
        probe = probe + 1 < size ? probe + 1 : 0;
    i64 slot = slots[cell] = first + probe;
    i64 row = cell % n_rows;
    atomicAdd((u64*)requested + slot * n_classes + labels[row], (u64)(amounts[row] * PARTS + 0.5));
    if (holder >= 0) return;
    float most = 0;
    beside[slot] = -1;
    for (int label = 0; label < n_classes; ++label) {
        float count = copies[slot * n_classes + label] = counts[leaf * n_classes + label];
        float next = counts[(leaf ^ 1) * n_classes + label];
        if (n_classes > 2 && next > most && !count) most = next, beside[slot] = label;
    }
}

// One thread a row in a tree. Rows that share a leaf write the same values.
extern "C" __global__ void decrement_counts(i64 n_cells, const float* copies, const i64* requested,
                                            const int* beside, const int* slots, const int* labels,
                                            const double* draw_weights, i64 least_draws, i64 seed,
                                            float* decremented, bool* cleared, i64 n_rows,
                                            i64 n_classes) {
    i64 cell = thread_index();
    if (cell >= n_cells) return;
    i64 first = slots[cell] * n_classes;
    double dither = uniform(seed, cell / n_rows), spare = -least_draws;
    for (int label = 0; label < n_classes; ++label)
        spare += ceil(copies[first + label] / draw_weights[label] - 0.01);
    for (int label = 0; label < n_classes; ++label) {
        double count = copies[first + label], draws = ceil(count / draw_weights[label] - 0.01);
        double wanted = floor(requested[first + label] / PARTS + dither);
        double taken = fmax(0.0, fmin(fmin(wanted, draws), spare));
        spare -= taken;
        if (taken > 0 && taken == draws) cleared[slots[cell]] = true;
        decremented[first + label] = (float)(count * (fmax(draws, 1.0) - taken) / fmax(draws, 1.0));
    }
}

// What relabelling a leaf would do for a row.
struct Relabel {
    bool whole;
    double vote, gain;

    __device__ Relabel(Summary leaf, bool soft, double reach, double margin) {
        vote = soft ? leaf.own / leaf.total : leaf.wins;
        whole = (soft ? leaf.own : leaf.own - leaf.rival) <= reach + margin;
        gain = whole ? vote : soft && leaf.rival > 0 ? reach / leaf.total : 0;
    }
};

// One thread a row. `order` (n_trees, n_rows) is scratch for the ranks of its leaves.
extern "C" __global__ void propose_relabels(i64 n_rows, const float* decremented,
                                            const i64* requested, const int* beside,
                                            const int* slots, const int* labels,
                                            const double* targets, i64 soft, const double* margins,
                                            const double* reaches, const double* penalties,
                                            i64 seed, int* proposals, i64 n_trees, i64 n_classes,
                                            i64* order) {
    i64 row = thread_index();
    if (row >= n_rows) return;
    int label = labels[row];
    double excess = -targets[row] * n_trees;
    for (i64 tree = 0; tree < n_trees; ++tree) {
        i64 slot = slots[tree * n_rows + row];
        Summary leaf(decremented, slot, label, n_classes);
        Relabel relabel(leaf, soft, reaches[label], margins[row]);
        excess += relabel.vote;
        i64 n_opposed = -requested[slot * n_classes + label];
        for (int other = 0; other < n_classes; ++other)
            n_opposed += requested[slot * n_classes + other];
        i64 cost = __float_as_uint(
            (float)(leaf.total + leaf.rival + penalties[label] * (n_opposed / PARTS)));
        i64 luck = scramble(seed, row * n_trees + tree) >> (32 + TREE_BITS);
        order[tree * n_rows + row] =
            relabel.gain > 0 ? cost << 32 | luck << TREE_BITS | tree : NO_RELABEL;
    }
    while (excess > 0) {
        i64 rank = NO_RELABEL;
        for (i64 tree = 0; tree < n_trees; ++tree) rank = min(rank, order[tree * n_rows + row]);
        if (rank == NO_RELABEL) return;
        i64 chosen = rank & ((1 << TREE_BITS) - 1), slot = slots[chosen * n_rows + row];
        Relabel relabel(Summary(decremented, slot, label, n_classes), soft, reaches[label],
                        margins[row]);
        if (2 * excess <= relabel.gain) return;
        order[chosen * n_rows + row] = NO_RELABEL, excess -= relabel.gain;
        int new_label = n_classes == 2 ? 1 - label : -1;
        for (i64 step = 0; step < n_trees && new_label < 0; ++step) {
            i64 other = slots[(chosen + step) % n_trees * n_rows + row];
            new_label = Summary(decremented, other, label, n_classes).rival_label;
            if (new_label < 0 && beside[other] != label) new_label = beside[other];
        }
        if (new_label < 0) return;
        int luck = (rank >> TREE_BITS & 126) | relabel.whole;
        atomicMax(proposals + slot, (luck << CLASS_BITS | label) << CLASS_BITS | new_label);
    }
}

// One thread a slot.
extern "C" __global__ void relabel_leaves(i64 n_slots, float* counts, const int* proposals,
                                          const double* draw_weights, const double* reaches,
                                          i64 soft, i64* tallies, i64 n_classes) {
    i64 slot = thread_index();
    if (slot >= n_slots || proposals[slot] < 0) return;
    int mask = (1 << CLASS_BITS) - 1, from = proposals[slot] >> CLASS_BITS & mask,
        to = proposals[slot] & mask;
    Summary leaf(counts, slot, from, n_classes);
    counts += slot * n_classes;
    double rival = counts[to], step = rint(reaches[from] / draw_weights[from]);
    double kept = proposals[slot] & WHOLE ? 0 : fmax(leaf.own - step * draw_weights[from], 0.0);
    double given = fmax(rint((leaf.own - kept) / draw_weights[to]), 1.0);
    double parts = soft ? (leaf.own - kept) / leaf.total * PARTS : PARTS;
    if (soft) {
        counts[to] = (float)(rival + given * draw_weights[to]);
    } else {
        kept = rint(rival / draw_weights[from]) * draw_weights[from];
        counts[to] =
            (float)(fmax(given, floor(kept / draw_weights[to] + 1.001)) * draw_weights[to]);
    }
    counts[from] = (float)kept;
    u64* sums = (u64*)tallies;
    atomicAdd(sums + 4 * from, (u64)parts);
    atomicAdd(sums + 4 * to + 1, (u64)parts);
    atomicAdd(sums + 4 * from + 2, (u64)(parts * fmax(leaf.own / draw_weights[from] - 1, 0.0)));
    atomicAdd(sums + 4 * to + 3, (u64)(parts * (rival / draw_weights[to])));
}
