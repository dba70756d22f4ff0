// Place rows on a grid of thresholds. Both kernels have one thread for each value.

extern "C" __global__ void bin_rows(const __grid_constant__ BinRows args) {
    const i64 cell = thread_index();
    const i64 feature = cell % args.n_features;
    if (cell >= args.n_threads) return;
    if (feature == 0) args.numbers[cell / args.n_features] = cell / args.n_features;
    const Key key = args.X_encoded[args.rows[cell / args.n_features] * args.n_features + feature];
    const float bin = count_below(args.grid + feature * args.n_edges, args.n_edges - 1, key);
    args.binned[cell] = key == MISSING ? MISSING : single_key(__float_as_uint(bin));
}

extern "C" __global__ void survey_bins(const __grid_constant__ SurveyBins args) {
    const i64 cell = thread_index();
    const i64 first = cell % args.n_features * args.n_edges;
    if (cell >= args.n_threads || args.labels[cell / args.n_features] < 0) return;
    const Key key = args.X_encoded[cell];
    const i64 place = first + count_below(args.grid + first, args.n_edges - 1, key);
    if (key > args.greatest[place]) atomicMax(args.greatest + place, key);
    if (key == args.grid[place]) atomicMax(args.on_edge + place, (int)(cell / args.n_features));
}
