// Find where rows that leave or arrive would make a fresh fit grow another tree.

#include "nodes.cuh"
#include "entries.cuh"
#include "block.cuh"
#include "split.cuh"
#include "binned_split.cuh"

#define STALE_PARAMETERS                                                                           \
    i64 n_threads, const Node *nodes, const Count *counts, i64 shift, const int *roots,            \
        const i64 *offsets, const u32 *entries, i64 row_bits, const u32 *X_encoded,                \
        const int *labels, const float *draw_weights, const u64 *row_keys, const double *targets,  \
        const int *numbers, const int *changed_labels, const int *draws, const u64 *seeds,         \
        i64 max_depth, RULE_PARAMETERS, RECORD_PARAMETERS, i64 *found, i64 n_trees, i64 n_changed, \
        i64 n_stored, i64 n_features, i64 n_classes

// One thread a row in a tree. Rows may share a record: its sums are exact in any order, and its
// columns are not read again once any row has said that they must be filled in anew.
extern "C" __global__ void adjust_records(STALE_PARAMETERS) {
    const i64 cell = thread_index(), tree = cell / n_changed, row = cell % n_changed;
    if (cell >= n_threads || !draws[cell]) return;
    const Record records{heads, features, edges, bins, (int)max_features, (int)n_classes};
    const i64 number = numbers[row];
    const int sign = draws[cell] > 0 ? 1 : -1;
    const Sample sample{number, changed_labels[row],
                        weight_of(sign * draws[cell], draw_weights[number]),
                        REGRESSION ? targets[number] : 0};
    const u32* keys = X_encoded + number * n_features;
    u64 seed = seeds[tree];
    for (int slot = roots[tree], place = links[tree]; place != NO_RECORD;) {
        const Record record = records.at(place);
        double* head = record.head;
        // The sums would not be exact with a row that is out of range, or far too heavy.
        const Range range = record.range();
        const bool fits =
            !REGRESSION || (range.low <= sample.target && sample.target <= range.high &&
                            sample.weight < 0x1p52 * range.step);
        atomicMax((u64*)head + STATE, (u64)__double_as_longlong(fits ? ADJUSTED : STALE));
        if (!fits) break;
        if (REGRESSION && sample.target == range.low) atomicAdd(head + N_LOW, (double)sign);
        if (REGRESSION && sample.target == range.high) atomicAdd(head + N_HIGH, (double)sign);
        sample.add_to(head + TOTALS, range, sign);
        atomicAdd(head + TOTALS + n_classes, (double)sign);
        const u64 bits = rank_bits(seed, row_keys[number]);
        if (priority_of(bits) >= head[stratum_of(bits)] ||
            (sign > 0 && head[N_VISITED] > max_features))
            head[N_VISITED] = 0;
        if (head[N_VISITED]) record.count(record.bins, max_features, keys, sample, sign);
        if (!nodes[slot].is_split()) break;
        slot += nodes[slot].step(shift, keys);
        seed = child_seed(seed, slot & 1), place = links[child_link(n_roots, place, slot & 1)];
    }
}

// One block a tree, whose threads all follow the same path.
extern "C" __global__ void __launch_bounds__(512, 1)
    find_stale_nodes(STALE_PARAMETERS, SCRATCH_PARAMETERS) {
    const Block block(n_classes);
    auto is_stale = [&](Subtree node, u64 seed, const Record& record, bool is_kept) {
        const Node old = nodes[node.slot];
        const int n_entries = node.hi - node.lo;
        auto can_split = [&] {
            return may_split(record.head + TOTALS, n_classes, record.size(), max_depth - node.depth,
                             min_split, min_leaf);
        };
        if (is_kept ? record.size() <= most_sorted : n_entries <= most_sorted || !old.is_split())
            return true;
        const double* head = record.head;
        if (REGRESSION && is_kept &&
            !(head[N_LOW] && head[N_HIGH] &&
              Range::step_of(head[TOTALS] + head[TOTALS + 1]) == head[STEP]))
            return true;
        if (is_kept && !can_split()) return old.is_split();
        const double n_visited = is_kept ? record.head[N_VISITED] : 0;
        if (!n_visited || (n_visited < n_features && !record.any_varies(max_features))) {
            auto sample_at = [&](int place) {
                const u32 entry = entries[node.lo + place];
                const i64 row = row_of(entry, row_bits);
                if (!remains(row, labels, n_stored)) return Sample{-1};
                return Sample{row, labels[row],
                              weight_of((entry >> row_bits) + 1, draw_weights[row]),
                              REGRESSION ? targets[row] : 0};
            };
            record.add_up(block, sample_at, n_entries);
            if (record.size() <= most_sorted || (!is_kept && record.size() > 2 * least_rows) ||
                !can_split())
                return true;
            record.fill(block, sample_at, n_entries, X_encoded, n_features, row_keys, seed);
        }
        const Split best = record.best_split(block, min_leaf, entropy);
        if (best.score == NO_SCORE) return old.is_split();
        return !old.has_split(shift, best.feature, best.missing_right, best.key);
    };

    for (i64 tree = blockIdx.x; tree < n_trees; tree += gridDim.x)
        for (i64 row = 0; row < n_changed; ++row) {
            i64* own = found + 7 * (tree * n_changed + row);
            Subtree node{roots[tree], 0, offsets[tree], offsets[tree + 1]};
            u64 seed = seeds[tree];
            int link = tree, kept = NO_RECORD;
            if (!draws[tree * n_changed + row]) node.slot = -1;
            while (node.slot >= 0) {
                const int place = link == NO_RECORD ? NO_RECORD : links[link];
                const Record record = RECORD(place);
                double state = place == NO_RECORD ? ADJUSTED : record.head[STATE];
                if (state == ADJUSTED) {
                    state = is_stale(node, seed, record, place != NO_RECORD) ? STALE : UNCHANGED;
                    __syncthreads();
                    if (threadIdx.x == 0) record.head[STATE] = state;
                    __syncthreads();
                }
                kept = state == STALE ? NO_RECORD : place;
                if (state == STALE || !nodes[node.slot].is_split()) break;
                node = node.step(nodes, shift, counts, n_classes,
                                 X_encoded + numbers[row] * n_features);
                seed = child_seed(seed, node.slot & 1),
                link = child_link(n_roots, place, node.slot & 1);
            }
            if (threadIdx.x) continue;
            own[0] = node.slot, own[1] = node.depth, own[2] = node.lo, own[3] = node.hi;
            own[4] = seed, own[5] = link, own[6] = kept;
        }
}
