// What its leaves tell about a training row.

#include "summary.cuh"

#define N_LEAF_FEATURES 26
#define N_POOLED (N_LEAF_FEATURES - 3)
#define INNER 64
#define OUTER 32
#define FIXED_POINT 0x1p32

// One thread a row, with its sums in registers. `leaves` is (n_trees, n_rows).
extern "C" __global__ void __launch_bounds__(256, 1)
    pool_leaf_features(i64 n_rows, const float* counts, const int* leaves, const int* labels,
                       const double* draws, double* leaf_features, i64 n_trees, i64 n_classes) {
    i64 row = thread_index();
    if (row >= n_rows) return;
    int label = labels[row];
    double size = draws[3 * row], missed = draws[3 * row + 1];
    double sums[N_POOLED] = {};
    for (i64 tree = 0; tree < n_trees; ++tree) {
        int index = leaves[tree * n_rows + row];
        Summary leaf(counts, index, label, n_classes), next(counts, index ^ 1, label, n_classes);
        if (!(next.total > 0)) next.own = next.total = 0;  // it is a split
        double vote = leaf.wins, share = leaf.own / leaf.total;
        double absent = leaf.own == 0, pure = leaf.own == leaf.total;
        double alone = (1 - absent) * size / (size + leaf.own);
        double close = size / (size + fabs(leaf.own - leaf.rival)),
               small = size / (size + leaf.total);
        double paired = next.total > 0, next_share = next.own / (next.total + (1 - paired));
        const double terms[N_POOLED] = {
            vote,
            share,
            absent,
            pure,
            alone,
            alone * pure,
            alone * alone * pure,
            alone * (1 - share),
            alone * alone * (1 - share),
            sqrt(alone) * (1 - share),
            alone * share * (1 - share),
            alone * (1 - vote),
            sqrt(alone) * (1 - vote),
            close * (1 - vote) * (1 - absent),
            close * vote * (1 - pure),
            sqrt(small),
            small * absent,
            paired,
            next_share,
            next_share * absent,
            next_share * alone,
            paired * pure * alone * (next.own == 0),
            (leaf.own + next.own) / (leaf.total + next.total),
        };
#pragma unroll
        for (int term = 0; term < N_POOLED; ++term) sums[term] += terms[term];
    }
    double* pooled = leaf_features + row * N_LEAF_FEATURES;
#pragma unroll
    for (int term = 0; term < N_POOLED; ++term) pooled[term] = sums[term] / n_trees;
    pooled[N_POOLED] = sums[2] / n_trees * (1 - missed) / (missed + 0.02);
    pooled[N_POOLED + 1] = missed;
    pooled[N_POOLED + 2] = draws[3 * row + 2];
}

// One thread a row. A warp reads each weight together, as one broadcast.
extern "C" __global__ void __launch_bounds__(256, 1)
    run_network(i64 n_rows, const double* leaf_features, const int* labels, const double* first,
                const double* class_offsets, const double* second, const double* last,
                double* outputs) {
    i64 row = thread_index();
    if (row >= n_rows) return;
    double inner[INNER];
#pragma unroll
    for (int unit = 0; unit < INNER; ++unit)
        inner[unit] = class_offsets[labels[row] * INNER + unit];
#pragma unroll 1
    for (int index = 0; index < N_LEAF_FEATURES; ++index) {
        double value = leaf_features[row * N_LEAF_FEATURES + index];
#pragma unroll
        for (int unit = 0; unit < INNER; ++unit) inner[unit] += value * first[index * INNER + unit];
    }
    double output = last[OUTER];
#pragma unroll 1
    for (int unit = 0; unit < OUTER; ++unit) {
        double outer = second[INNER * OUTER + unit];
#pragma unroll
        for (int index = 0; index < INNER; ++index)
            outer += fmax(inner[index], 0.0) * second[index * OUTER + unit];
        output += fmax(outer, 0.0) * last[unit];
    }
    outputs[row] = output;
}

// One thread a cell of `values` (n_rows, n_columns).
extern "C" __global__ void sum_by_class(i64 n_cells, const double* values, const int* labels,
                                        i64* sums, i64 n_columns) {
    i64 cell = thread_index();
    if (cell >= n_cells) return;
    i64 place = labels[cell / n_columns] * n_columns + cell % n_columns;
    atomicAdd((u64*)sums + place, (u64)(i64)(values[cell] * FIXED_POINT));
}
