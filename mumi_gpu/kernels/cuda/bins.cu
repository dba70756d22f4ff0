// Place rows on a grid of thresholds. Both kernels have one thread for each value.

extern "C" __global__ void bin_rows(i64 n_cells, const Key* grid, const Key* X_encoded,
                                    const int* rows, u32* binned, i64 n_features, i64 n_edges) {
    const i64 cell = thread_index(), feature = cell % n_features;
    if (cell >= n_cells) return;
    const Key key = X_encoded[rows[cell / n_features] * n_features + feature];
    const float bin = count_below(grid + feature * n_edges, n_edges - 1, key);
    binned[cell] = key == MISSING ? MISSING : single_key(__float_as_uint(bin));
}

extern "C" __global__ void survey_bins(i64 n_cells, const Key* grid, const Key* X_encoded,
                                       const int* labels, Key* greatest, int* on_edge,
                                       i64 n_features, i64 n_edges) {
    const i64 cell = thread_index(), first = cell % n_features * n_edges;
    if (cell >= n_cells || labels[cell / n_features] < 0) return;
    const Key key = X_encoded[cell];
    const i64 place = first + count_below(grid + first, n_edges - 1, key);
    if (key > greatest[place]) atomicMax(greatest + place, key);
    if (key == grid[place]) atomicMax(on_edge + place, (int)(cell / n_features));
}
