// Build, read and update the leaf index.

#include "nodes.cuh"
#include "entries.cuh"

__device__ inline int entries_for(int n_draws, int row_bits) {
    return ((n_draws - 1) >> min(32 - row_bits, 31)) + 1;
}

// Say whether a vacant entry goes beside this row, in a tree that drew it.
__device__ inline bool has_vacancy(i64 place, i64 vacancy_step) {
    return vacancy_step && place % vacancy_step == 0;
}

// One block a part of a row of `draws` (n_trees, n_rows).
extern "C" __global__ void survey_draws(const __grid_constant__ SurveyDraws args) {
    const i64 n_parts = (args.n_rows + args.part_size - 1) / args.part_size;
    const i64 tree = blockIdx.x / n_parts;
    const i64 first = blockIdx.x % n_parts * args.part_size;
    u64 n_entries = 0;
    int most_draws = 0;
    for (i64 place = first + threadIdx.x; place < min(first + args.part_size, args.n_rows);
         place += blockDim.x) {
        const int n_draws = args.draws[tree * args.n_rows + place];
        if (!n_draws) continue;
        n_entries += entries_for(n_draws, args.row_bits) + has_vacancy(place, args.vacancy_step);
        most_draws = max(most_draws, n_draws);
    }
    atomicAdd(args.n_entries + tree, n_entries);
    atomicMax(args.most_draws + tree, most_draws);
}

// A counting sort in five launches. `cursors` first holds the size of each leaf, and of each
// split's left side. Then each leaf's becomes the place of its next entry.

// One thread a cell of `draws`.
extern "C" __global__ void count_entries(const __grid_constant__ SortByLeaf args) {
    const i64 cell = thread_index();
    if (cell >= args.n_threads || !args.draws[cell]) return;
    const int n_entries = entries_for(args.draws[cell], args.row_bits);
    const bool is_padded = has_vacancy(cell % args.n_rows, args.vacancy_step);
    atomicAdd(args.cursors + args.leaves[cell], n_entries + is_padded);
}

// One thread a slot.
extern "C" __global__ void add_left_sizes(const __grid_constant__ SortByLeaf args) {
    if (thread_index() >= args.n_threads || args.nodes[thread_index()].is_split()) return;
    const int size = args.cursors[thread_index()];
    for (int slot = thread_index(); size && args.parents[slot >> 1] != ROOT;) {
        const bool is_left = !(slot & 1);
        slot = parent_of(args.parents, slot);
        if (is_left) atomicAdd(args.cursors + slot, size);
    }
}

// One thread a slot.
extern "C" __global__ void place_leaves(const __grid_constant__ SortByLeaf args) {
    const i64 own = thread_index();
    if (own >= args.n_threads) return;
    if (args.nodes[own].is_split()) {
        args.left_sizes[(own + args.nodes[own].left_offset(args.shift)) >> 1] = args.cursors[own];
        return;
    }
    if (!args.cursors[own]) return;
    int n_before = 0;
    for (int slot = own; args.parents[slot >> 1] != ROOT;) {
        const bool is_right = slot & 1;
        slot = parent_of(args.parents, slot);
        if (is_right) n_before += args.cursors[slot];
    }
    args.cursors[own] = n_before;
}

__device__ inline u32& next_entry(const SortByLeaf& args, i64 cell) {
    const int place = atomicAdd(args.cursors + args.leaves[cell], 1);
    return args.entries[args.offsets[cell / args.n_rows] + place];
}

// One thread a cell of `draws`. The order of a leaf's rows is left to chance, and changes no tree.
extern "C" __global__ void sort_by_leaf(const __grid_constant__ SortByLeaf args) {
    const i64 cell = thread_index();
    const i64 most = 1ll << (32 - args.row_bits);
    if (cell >= args.n_threads) return;
    const int row = args.rows[cell % args.n_rows];
    for (i64 n_draws = args.draws[cell]; n_draws > 0; n_draws -= most)
        next_entry(args, cell) = row | (min(n_draws, most) - 1) << args.row_bits;
}

// One thread a cell of `draws`. A new row takes the nearest vacancy, so their places do change
// later trees. In a launch of their own, they end up after each leaf's rows, as on the CPU.
extern "C" __global__ void place_vacancies(const __grid_constant__ SortByLeaf args) {
    const i64 cell = thread_index();
    if (cell >= args.n_threads || !args.draws[cell]) return;
    if (has_vacancy(cell % args.n_rows, args.vacancy_step)) next_entry(args, cell) = VACANT;
}

// One thread an entry. Remaining rows fill a range from its start, and padding from its end.
extern "C" __global__ void read_ranges(const __grid_constant__ ReadRanges args) {
    const i64 place = thread_index();
    if (place >= args.n_threads) return;
    const Samples& samples = args.samples;
    const i64 range = owner_of(samples.offsets, args.n_ranges, place);
    const u32 entry = args.entries[args.starts[range] + place - samples.offsets[range]];
    if (args.old_entries) args.old_entries[place] = entry;
    const i64 row = row_of(entry, args.row_bits);
    const bool is_kept = remains(row, args.labels, args.n_stored);
    const i64 sample = is_kept
                           ? samples.offsets[range] + atomicAdd(samples.sizes + range, 1)
                           : samples.offsets[range + 1] - 1 - atomicAdd(args.n_padded + range, 1);
    samples.rows[sample] = is_kept ? row : 0;
    samples.labels[sample] = is_kept ? args.labels[row] : -1;
    if (args.regression) args.sample_targets[sample] = is_kept ? args.targets[row] : 0;
    if (!is_kept) return;
    samples.weights[sample] = weight_of((entry >> args.row_bits) + 1ll, args.draw_weights[row]);
    args.kept_entries[sample] = entry;
}

// One thread an entry.
extern "C" __global__ void write_ranges(const __grid_constant__ WriteRanges args) {
    const i64 place = thread_index();
    if (place >= args.n_threads) return;
    const i64 range = owner_of(args.offsets, args.n_ranges, place);
    const i64 first = args.offsets[range];
    const i64 within = place - first;
    const i64 room = args.offsets[range + 1] - first;
    const i64 size = args.sizes[range];
    const i64 sample = (within * size + room - 1) / room;  // the first from here on
    u32 entry = VACANT;
    if (sample < size && sample * room / size == within)
        entry = args.new_entries[args.order ? args.order[first + sample] : first + sample];
    args.entries[args.starts[range] + within] = entry;
}

// One block a tree. Its threads search and move entries together, and the first edits the splits.
extern "C" __global__ void insert_entries(const __grid_constant__ InsertEntries args) {
    const i64 tree = blockIdx.x;
    const i64 n = args.offsets[tree + 1] - args.offsets[tree];
    const i64 most = 1ll << (32 - args.row_bits);
    u32* own = args.entries + args.offsets[tree];
    for (i64 row = 0; row < args.n_rows; ++row)
        for (i64 n_draws = args.draws[tree * args.n_rows + row]; n_draws > 0; n_draws -= most) {
            const Key* keys = args.X_encoded + row * args.n_features;
            Subtree leaf{args.roots[tree], 0, 0, n};
            while (args.nodes[leaf.slot].is_split())
                leaf = leaf.step(args.nodes, args.shift, args.left_sizes, keys);
            // Outwards, on both sides in turn. The nearest vacancy leaves the most steps untaken.
            auto place_at = [&](i64 step) {
                return leaf.lo + (step & 1 ? -(step + 1) / 2 : step / 2);
            };
            i64 untaken = 0;
            u32* most_untaken = (u32*)shared;
            if (threadIdx.x == 0) *most_untaken = 0;
            for (i64 first = 0; !untaken && first <= 2 * n; first += blockDim.x) {
                const i64 step = first + threadIdx.x;
                const i64 other = place_at(step);
                __syncthreads();
                if (0 <= other && other < n && own[other] == VACANT)
                    atomicMax(most_untaken, (u32)(2 * n + 1 - step));
                __syncthreads();
                untaken = *most_untaken;
            }
            if (!untaken) {
                *args.is_full = 1;
                return;
            }
            const i64 vacant = place_at(2 * n + 1 - untaken);
            const i64 place = leaf.lo - (vacant < leaf.lo);
            const i64 way = vacant < place ? 1 : -1;
            const i64 n_moved = (place - vacant) * way;
            for (i64 first = 0; first < n_moved; first += blockDim.x) {
                const i64 moved = first + threadIdx.x;
                const u32 entry = moved < n_moved ? own[vacant + (moved + 1) * way] : 0;
                __syncthreads();
                if (moved < n_moved) own[vacant + moved * way] = entry;
            }
            if (threadIdx.x == 0) {
                own[place] = args.numbers[row] | (min(n_draws, most) - 1) << args.row_bits;
                for (i64 slot = args.roots[tree], within = vacant; args.nodes[slot].is_split();) {
                    const i64 left = slot + args.nodes[slot].left_offset(args.shift);
                    const int size = args.left_sizes[left >> 1];
                    const bool goes_right = within >= size;
                    args.left_sizes[left >> 1] = size - !goes_right;
                    slot = left + goes_right;
                    within -= size * goes_right;
                }
                for (int slot = args.roots[tree]; args.nodes[slot].is_split();) {
                    const int child = slot + args.nodes[slot].step(args.shift, keys);
                    args.left_sizes[child >> 1] += !(child & 1);
                    slot = child;
                }
            }
            __syncthreads();
        }
}
