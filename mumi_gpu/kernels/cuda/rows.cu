// Encode, digest and resample rows. Twin: rows.py.

#if VALUE_BYTES == 4
typedef float Value;
__device__ inline u32 as_single(float value) { return __float_as_uint(value); }
__device__ inline double as_double(float value) { return widen(__float_as_uint(value)); }
#else
typedef double Value;
__device__ inline u32 as_single(double value) { return narrow(value); }
__device__ inline double as_double(double value) { return value; }
#endif

// One thread a cell of keys (n_rows, n_features). With by_column, values is (n_features, n_rows).
extern "C" __global__ void encode_rows(i64 n_cells, const Value* values, i64 by_column, KEY* X_encoded,
                                       int* overflow, i64 n_rows, i64 n_features) {
    i64 cell = thread_index();
    if (cell >= n_cells) return;
    Value value = values[by_column ? cell % n_features * n_rows + cell / n_features : cell];
    u32 bits = as_single(value);
    X_encoded[cell] = sizeof(KEY) == 4 ? (KEY)single_key(bits) : (KEY)double_key(as_double(value));
    if ((bits & 0x7FFFFFFF) == 0x7F800000) *overflow = 1;
}

// One thread a row.
extern "C" __global__ void digest_rows(i64 n_rows, const u32* X_encoded, const int* labels, u64* digests,
                                       i64 n_features) {
    i64 row = thread_index();
    if (row >= n_rows) return;
    u64 total = 0;
    for (i64 column = 0; column < n_features; ++column)
        total += scramble(X_encoded[row * n_features + column], column);
    digests[row] = scramble(total, labels[row]) | 1;
}

// One thread a sample, which is a row in one tree. Inverts the Poisson distribution.
extern "C" __global__ void draw_rows(i64 n_samples, const u64* seeds, const int* owners,
                                     const int* rows, const int* row_ids, const double* rates,
                                     float* draws) {
    i64 sample = thread_index();
    if (sample >= n_samples) return;
    int row = rows[sample], count = 0;
    double rate = rates[row];
    if (rate > 500) {
        draws[sample] = (float)floor(rate);
        return;
    }
    double chance = exp(-rate), remaining = uniform(seeds[owners[sample]], row_ids[row]) - chance;
    while (remaining > 0 && chance > 0) {
        chance *= rate / ++count;
        remaining -= chance;
    }
    draws[sample] = (float)count;
}
