// Estimate the vote that a training row would get from trees that never saw it. cpu/features.py
// names the features.

#include "summary.cuh"

#define N_FEATURES 8
#define N_TERMS 10
#define FEW_MISSED 0.02
#define HEAVY 0.05

// One thread a row, with its sums in registers. `leaves` is (n_trees, n_rows).
extern "C" __global__ void __launch_bounds__(256, 2)
    estimate_votes(const __grid_constant__ EstimateVotes args) {
    i64 row = thread_index();
    if (row >= args.n_threads) return;
    int label = args.labels[row];
    double size = args.sizes[row];
    double missed = args.misses[row];
    double means[N_TERMS] = {};
    for (i64 tree = 0; tree < args.n_trees; ++tree) {
        int index = args.leaves[tree * args.n_threads + row];
        Summary leaf(args.counts, index, label, args.n_classes);
        Summary next(args.counts, index ^ 1, label, args.n_classes);
        bool paired = next.total > 0 && leaf.own > 0;  // a split's counts are zeros
        double share = leaf.own / leaf.total;
        double small = size / (size + leaf.total);
        double alone = size / fmax(size, leaf.own);
        double supports = sqrt(small) * share;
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
    for (int term = 0; term < N_TERMS; ++term) means[term] /= args.n_trees;
    const double* weights = args.coefficients + label * (N_FEATURES + 1);
    double drawn = 1 - missed;
    double heavy = HEAVY / (missed + HEAVY);
    double drop = 0;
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
    double* own = args.pooled + row * (2 + N_FEATURES);
    own[0] = means[0];
    own[1] = means[1];
#pragma unroll
    for (int index = 0; index < N_FEATURES; ++index) {
        own[2 + index] = features[index];
        drop += weights[index] * features[index];
    }
    drop += fmin(weights[N_FEATURES], drop / 2);
    args.estimates[row] = (args.soft ? means[1] : means[0]) - fmax(drop, 0.0);
}
