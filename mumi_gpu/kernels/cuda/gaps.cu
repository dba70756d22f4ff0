// Find the rows that lie nearest to a split's threshold, among all the rows of a table.

#include "nodes.cuh"

// One thread a row. Few rows lie in the gap, so the atomics are rare.
extern "C" __global__ void narrow_gap(const __grid_constant__ NarrowGap args) {
    const i64 row = thread_index();
    if (row >= args.n_rows) return;
    const Key* keys = args.X_encoded + row * args.n_features;
    const u64 key = keys[args.gap.feature];
    const u64 below = args.gap.below;
    const u64 above = args.gap.above;
    if (key < below || key >= above || args.labels[row] < 0) return;
    i64 slot = 0;
    for (int depth = 0; depth < args.gap.depth && args.nodes[slot].is_split(); ++depth)
        slot += args.nodes[slot].step(args.shift, keys);
    if (slot != args.gap.slot) return;
    u64* reaches = args.reaches + 2 * (row / args.tile_size);
    if (key <= (u64)args.gap.threshold)
        atomicMax(reaches, key - below);
    else
        atomicMax(reaches + 1, above - key);
}
