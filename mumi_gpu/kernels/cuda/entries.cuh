#define VACANT 0xFFFFFFFFu

// An entry of the leaf index has its row in its low bits.
__device__ inline i64 row_of(u32 entry, int row_bits) { return entry & ((1ll << row_bits) - 1); }

__device__ inline bool remains(i64 row, const int* labels, i64 n_rows) {
    return row < n_rows && labels[row] >= 0;
}

__device__ inline float weight_of(i64 draws, float draw_weight) {
    return (float)((double)draws * draw_weight);
}

// A node, with its range of entries.
struct Subtree {
    i64 slot, depth, lo, hi;

    __device__ Subtree step(const Node* nodes, int shift, const int* left_sizes,
                            const Key* row) const {
        i64 child = slot + nodes[slot].step(shift, row);
        i64 middle = lo + left_sizes[child >> 1];
        return Subtree{child, depth + 1, child & 1 ? middle : lo, child & 1 ? hi : middle};
    }
};
