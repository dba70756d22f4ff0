// Build, read and update the leaf index.

#include "nodes.cuh"
#include "entries.cuh"

#define VACANT 0xFFFFFFFFu

// A counting sort in five stages. The first and last have a thread for each cell of `draws`
// (n_trees, n_rows), and the others for each slot.
#define SORT_PARAMETERS                                                                        \
    i64 n_items, const Node *nodes, Count *counts, const int *parents, i64 shift,              \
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
    weights[sample] = weight_of((entry >> row_bits) + 1ll, draw_weights[row]);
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

// One block a tree. Its threads search and move entries together, and the first edits the splits.
extern "C" __global__ void insert_entries(i64 n_threads, const Node* nodes, Count* counts,
                                          i64 shift, const int* roots, const i64* offsets,
                                          u32* entries, i64 row_bits, const Key* X_encoded,
                                          const int* numbers, const int* draws, int* is_full,
                                          i64 n_rows, i64 n_features, i64 n_classes) {
    const i64 tree = blockIdx.x, n = offsets[tree + 1] - offsets[tree],
              most = 1ll << (32 - row_bits);
    u32* own = entries + offsets[tree];
    auto left_size = [&](int slot) { return LeftSize(counts, slot, n_classes); };
    for (i64 row = 0; row < n_rows; ++row)
        for (i64 n_draws = draws[tree * n_rows + row]; n_draws > 0; n_draws -= most) {
            const Key* keys = X_encoded + row * n_features;
            Subtree leaf{roots[tree], 0, 0, n};
            while (nodes[leaf.slot].is_split())
                leaf = leaf.step(nodes, shift, counts, n_classes, keys);
            // Outwards, on both sides in turn. The nearest vacancy leaves the most steps untaken.
            auto place_at = [&](i64 step) {
                return leaf.lo + (step & 1 ? -(step + 1) / 2 : step / 2);
            };
            i64 untaken = 0;
            if (threadIdx.x == 0) shared[0] = 0;
            for (i64 first = 0; !untaken && first <= 2 * n; first += blockDim.x) {
                const i64 step = first + threadIdx.x, other = place_at(step);
                __syncthreads();
                if (0 <= other && other < n && own[other] == VACANT)
                    atomicMax(shared, (u64)(2 * n + 1 - step));
                __syncthreads();
                untaken = shared[0];
            }
            if (!untaken) {
                *is_full = 1;
                return;
            }
            const i64 vacant = place_at(2 * n + 1 - untaken), place = leaf.lo - (vacant < leaf.lo);
            const i64 way = vacant < place ? 1 : -1, n_moved = (place - vacant) * way;
            for (i64 first = 0; first < n_moved; first += blockDim.x) {
                const i64 moved = first + threadIdx.x;
                const u32 entry = moved < n_moved ? own[vacant + (moved + 1) * way] : 0;
                __syncthreads();
                if (moved < n_moved) own[vacant + moved * way] = entry;
            }
            if (threadIdx.x == 0) {
                own[place] = numbers[row] | (min(n_draws, most) - 1) << row_bits;
                for (i64 slot = roots[tree], within = vacant; nodes[slot].is_split();) {
                    const int size = left_size(slot).get(), right = within >= size;
                    left_size(slot).set(size - !right);
                    slot += nodes[slot].left_offset(shift) + right, within -= size * right;
                }
                for (int slot = roots[tree]; nodes[slot].is_split();) {
                    const int child = slot + nodes[slot].step(shift, keys);
                    left_size(slot).add(!(child & 1)), slot = child;
                }
            }
            __syncthreads();
        }
}
