// Estimate the vote that a training row would get from trees that never saw it. cpu/features.py
// names the features.

#include "summary.cuh"

#define N_FEATURES 8
#define N_TERMS 10
#define FEW_MISSED 0.02
#define HEAVY 0.05

// One thread a row, with its sums in registers. `leaves` is (n_trees, n_rows).
extern "C" __global__ void __launch_bounds__(256, 2)
    estimate_votes(i64 n_rows, const float* counts, const int* leaves, const int* labels,
                   const double* sizes, const double* misses, const double* coefficients, i64 soft,
                   double* pooled, double* estimates, i64 n_trees, i64 n_classes) {
    i64 row = thread_index();
    if (row >= n_rows) return;
    int label = labels[row];
    double size = sizes[row], missed = misses[row], means[N_TERMS] = {};
    for (i64 tree = 0; tree < n_trees; ++tree) {
        int index = leaves[tree * n_rows + row];
        Summary leaf(counts, index, label, n_classes), next(counts, index ^ 1, label, n_classes);
        bool paired = next.total > 0 && leaf.own > 0;  // a split's counts are not positive
        double share = leaf.own / leaf.total, small = size / (size + leaf.total);
        double alone = size / fmax(size, leaf.own), supports = sqrt(small) * share;
        means[0] += leaf.wins;
        means[1] += share;
        means[2] += leaf.own == 0;
        means[3] += share * share;
        means[4] += supports;
        means[7] += leaf.own == leaf.total ? small : 0;
        means[9] += supports * (1 - share);
        if (!paired) continue;
        double next_share = next.own / next.total;
        means[5] += small * share * (1 - next_share);
        means[6] += alone * alone * (1 - next_share);
        means[8] += small * (share - next_share);
    }
#pragma unroll
    for (int term = 0; term < N_TERMS; ++term) means[term] /= n_trees;
    coefficients += label * (N_FEATURES + 1);
    double drawn = 1 - missed, heavy = HEAVY / (missed + HEAVY), drop = 0;
    const double features[N_FEATURES] = {
        drawn * (means[2] * missed / (missed * missed + FEW_MISSED)),
        drawn * (1 - heavy) * (means[3] - means[1] * means[1]),
        drawn * (1 - heavy) * (means[4] * (1 - means[1])),
        drawn * means[5],
        drawn * means[6],
        drawn * (means[7] * missed),
        drawn * (means[8] * heavy),
        drawn * (means[9] * heavy),
    };
    pooled += row * (2 + N_FEATURES);
    pooled[0] = means[0], pooled[1] = means[1];
#pragma unroll
    for (int index = 0; index < N_FEATURES; ++index) {
        pooled[2 + index] = features[index];
        drop += coefficients[index] * features[index];
    }
    drop += fmin(coefficients[N_FEATURES], drop / 2);
    estimates[row] = (soft ? means[1] : means[0]) - fmax(drop, 0.0);
}
