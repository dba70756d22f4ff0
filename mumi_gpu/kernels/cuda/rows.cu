// Encode, hash and resample rows.

#if VALUE_BYTES != 8
typedef float Value;
__device__ inline u32 as_single(float value) { return __float_as_uint(value); }
__device__ inline double as_double(float value) { return widen(__float_as_uint(value)); }
#else
typedef double Value;
__device__ inline u32 as_single(double value) { return narrow(value); }
__device__ inline double as_double(double value) { return value; }
#endif

// One thread a cell of keys (n_rows, n_features). With by_column, values is (n_features, n_rows).
extern "C" __global__ void encode_rows(i64 n_cells, const Value* values, i64 by_column,
                                       Key* X_encoded, int* overflow, i64 n_rows, i64 n_features) {
    i64 cell = thread_index();
    if (cell >= n_cells) return;
    Value value = values[by_column ? cell % n_features * n_rows + cell / n_features : cell];
    u32 bits = as_single(value);
    X_encoded[cell] = sizeof(Key) == 4 ? (Key)single_key(bits) : (Key)double_key(as_double(value));
    if ((bits & 0x7FFFFFFF) == 0x7F800000) *overflow = 1;
}

// One thread a row.
extern "C" __global__ void hash_rows(i64 n_rows, const u32* X_encoded, u64* hashes,
                                     i64 n_features) {
    i64 row = thread_index();
    if (row >= n_rows) return;
    u64 total = 0;
    for (i64 column = 0; column < n_features; ++column)
        total += scramble(X_encoded[row * n_features + column], column);
    hashes[row] = total;
}

// One thread a cell of draws (n_trees, n_rows). Inverts the Poisson distribution.
extern "C" __global__ void draw_rows(i64 n_cells, const u64* seeds, const u64* row_keys,
                                     const double* rates, const double* misses, int* draws,
                                     i64 n_rows) {
    i64 cell = thread_index(), row = cell % n_rows;
    if (cell >= n_cells) return;
    double rate = rates[row], chance = misses[row];
    double remaining = uniform(seeds[cell / n_rows], row_keys[row]) - chance;
    int count = 0;
    while (rate <= 500 && remaining > 0 && chance > 0) {
        chance *= rate * (1.0 / ++count);
        remaining -= chance;
    }
    draws[cell] = rate > 500 ? (int)fmin(rate, 0x1p30) : count;
}
