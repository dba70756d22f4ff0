// Encode, hash, resample and wipe rows.

#if VALUE_BYTES != 8
__device__ inline u32 as_single(float value) { return __float_as_uint(value); }
__device__ inline double as_double(float value) { return widen(__float_as_uint(value)); }
#else
__device__ inline u32 as_single(double value) { return narrow(value); }
__device__ inline double as_double(double value) { return value; }
#endif

// One thread a cell of keys (n_rows, n_features). With by_column, values is (n_features, n_rows).
extern "C" __global__ void encode_rows(const __grid_constant__ EncodeRows args) {
    i64 cell = thread_index();
    if (cell >= args.n_threads) return;
    Value value =
        args.values[args.by_column ? cell % args.n_features * args.n_rows + cell / args.n_features
                                   : cell];
    u32 bits = as_single(value);
    args.X_encoded[cell] =
        sizeof(Key) == 4 ? (Key)single_key(bits) : (Key)double_key(as_double(value));
    if ((bits & 0x7FFFFFFF) == 0x7F800000) *args.overflow = 1;
}

// One thread a row.
extern "C" __global__ void hash_rows(const __grid_constant__ HashRows args) {
    i64 row = thread_index();
    if (row >= args.n_threads) return;
    u64 total = 0;
    for (i64 column = 0; column < args.n_features; ++column)
        total += scramble(args.X_encoded[row * args.n_features + column], column);
    args.hashes[row] = total;
}

// One thread a cell of draws (n_trees, n_rows). Inverts the Poisson distribution.
extern "C" __global__ void draw_rows(const __grid_constant__ DrawRows args) {
    i64 cell = thread_index();
    i64 row = cell % args.n_rows;
    if (cell >= args.n_threads) return;
    double rate = args.rates[row];
    double chance = args.misses[row];
    double remaining = uniform(args.seeds[cell / args.n_rows], args.row_keys[row]) - chance;
    int count = 0;
    while (rate <= 500 && remaining > 0 && chance > 0) {
        chance *= rate * (1.0 / ++count);
        remaining -= chance;
    }
    args.draws[cell] = rate > 500 ? (int)fmin(rate, 0x1p30) : count;
}

template <class T>
__device__ inline void move_out(T* table, i64 cell, T* saved, i64 place, T blank = 0) {
    if (!table) return;
    saved[place] = table[cell];
    table[cell] = blank;
}

// One thread a value of a row that leaves. That of a row's first value also takes the rest.
extern "C" __global__ void take_out_rows(const __grid_constant__ TakeOutRows args) {
    const RowColumns& table = args.table;
    const RowColumns& saved = args.saved;
    const i64 width = max(table.n_features, 1ll);
    const i64 cell = thread_index();
    const i64 place = cell / width;
    const i64 feature = cell % width;
    if (cell >= args.n_threads) return;
    if (cell == 0) *args.is_done = 1;
    const i64 row = args.rows ? args.rows[place] : args.only_row;
    move_out(table.values, row * width + feature, saved.values, cell);
    move_out(table.wide_values, row * width + feature, saved.wide_values, cell);
    if (feature) return;
    move_out(table.labels, row, saved.labels, place, -1);
    move_out(table.targets, row, saved.targets, place);
    move_out(table.draw_weights, row, saved.draw_weights, place);
    move_out(table.row_keys, row, saved.row_keys, place);
}
