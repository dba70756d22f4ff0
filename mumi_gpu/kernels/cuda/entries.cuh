// An entry of the leaf index has its row in its low bits.
__device__ inline i64 row_of(u32 entry, int row_bits) { return entry & ((1ll << row_bits) - 1); }

__device__ inline bool remains(i64 row, const int* labels, i64 n_rows) {
    return row < n_rows && labels[row] >= 0;
}
