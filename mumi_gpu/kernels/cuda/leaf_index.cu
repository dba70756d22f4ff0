// Build, read and update the leaf index.

#include "nodes.cuh"
#include "entries.cuh"

#define VACANT 0xFFFFFFFFu

// A counting sort in five stages. The first and last have a thread for each cell of `draws`
// (n_trees, n_rows), and the others for each slot.
#define SORT_PARAMETERS                                                                        \
    i64 n_items, const Node *nodes, float *counts, const int *parents, i64 shift,              \
        const int *roots, const int *leaves, const int *draws, const int *rows,                \
        const i64 *offsets, u32 *entries, i64 row_bits, int *cursors, i64 n_trees, i64 n_rows, \
        i64 n_classes

extern "C" __global__ void count_entries(SORT_PARAMETERS) {
    i64 cell = thread_index();
    if (cell >= n_items || !draws[cell]) return;
    atomicAdd(cursors + leaves[cell], ((draws[cell] - 1) >> (32 - row_bits)) + 1);
}

extern "C" __global__ void clear_left_sizes(SORT_PARAMETERS) {
    i64 slot = thread_index();
    if (thread_index() < n_items && nodes[slot].is_split())
        LeftSize(counts, slot, n_classes).set(0);
}

extern "C" __global__ void add_left_sizes(SORT_PARAMETERS) {
    int size = thread_index() < n_items ? cursors[thread_index()] : 0;
    for (int slot = thread_index(); size && parents[slot >> 1] != ROOT;) {
        bool is_left = !(slot & 1);
        slot = parent_of(parents, slot);
        if (is_left) LeftSize(counts, slot, n_classes).add(size);
    }
}

extern "C" __global__ void place_leaves(SORT_PARAMETERS) {
    if (thread_index() >= n_items || !cursors[thread_index()]) return;
    int n_before = 0;
    for (int slot = thread_index(); parents[slot >> 1] != ROOT;) {
        bool is_right = slot & 1;
        slot = parent_of(parents, slot);
        if (is_right) n_before += LeftSize(counts, slot, n_classes).get();
    }
    cursors[thread_index()] = n_before;
}

extern "C" __global__ void sort_by_leaf(SORT_PARAMETERS) {
    i64 cell = thread_index(), most = 1ll << (32 - row_bits);
    if (cell >= n_items) return;
    for (i64 n_draws = draws[cell]; n_draws > 0; n_draws -= most) {
        int place = atomicAdd(cursors + leaves[cell], 1);
        entries[offsets[cell / n_rows] + place] = rows[cell % n_rows] | (min(n_draws, most) - 1)
                                                                            << row_bits;
    }
}

// One thread an entry.
extern "C" __global__ void read_ranges(i64 n_entries, const u32* entries, i64 row_bits,
                                       const int* labels, const float* draw_weights,
                                       const i64* starts, int* rows, int* sample_labels,
                                       float* weights, const i64* offsets, int* sizes,
                                       u32* kept_entries, u32* old_entries, i64 n_ranges,
                                       i64 n_stored) {
    const i64 place = thread_index();
    if (place >= n_entries) return;
    const i64 range = owner_of(offsets, n_ranges, place);
    const u32 entry = old_entries[place] = entries[starts[range] + place - offsets[range]];
    const i64 row = row_of(entry, row_bits);
    if (!remains(row, labels, n_stored)) return;
    const i64 sample = offsets[range] + atomicAdd(sizes + range, 1);
    rows[sample] = row, sample_labels[sample] = labels[row], kept_entries[sample] = entry;
    weights[sample] = (float)(((entry >> row_bits) + 1.0) * draw_weights[row]);
}

// One thread an entry.
extern "C" __global__ void write_ranges(i64 n_entries, u32* entries, const i64* starts,
                                        const i64* offsets, const int* sizes,
                                        const u32* new_entries, i64 n_ranges) {
    const i64 place = thread_index();
    if (place >= n_entries) return;
    const i64 range = owner_of(offsets, n_ranges, place), within = place - offsets[range];
    const i64 room = offsets[range + 1] - offsets[range];
    const i64 sample = (within * sizes[range] + room - 1) / room;  // the first from here on
    const bool is_used = sample < sizes[range] && sample * room / sizes[range] == within;
    entries[starts[range] + within] = is_used ? new_entries[offsets[range] + sample] : VACANT;
}
