// Fill in a node's record from its rows.
//
// Each step is written once. For a node that one block takes, `fill_whole` runs them with barriers
// between. For a larger one, `fill_tile` runs one step in each launch, with a block for each tile.
// Sums go to the record by atomics, so it does not matter how the rows are cut up.

// kernels/records.py lists these too.
enum FillStep {
    MEASURE,
    OPEN,
    ADD_TOTALS,
    FIND_STRATA,
    OPEN_COLUMNS,
    COUNT,
    // As in scikit-learn, the search goes on until some feature varies. That takes the first
    // column.
    FIND_VARYING,
    REOPEN_COLUMN,
    RECOUNT,
};

// `sample_at` takes a place below `n`, in the node or in one tile of it.
template <class SampleAt>
struct Filling {
    const Block& block;
    const Record& record;
    SampleAt sample_at;
    int n;
    u64 seed;
    const u32* X_encoded;
    i64 n_features;
    const u64* row_keys;
    bool bins_fit;  // whether the block's room holds all the record's bins

    __device__ void open(Range range) const {
        block.clear(record.head, TOTALS + record.width());
        if (threadIdx.x) return;
        record.head[LOW] = range.low;
        record.head[HIGH] = range.high;
        record.head[STEP] = range.step;
    }

    // Also raise each stratum's priority to the highest of these rows.
    __device__ void add_totals() const {
        const Sums sums = add_up(block, sample_at, n, record.range());
        for (int label = threadIdx.x; label <= record.n_classes; label += blockDim.x)
            atomicAdd(record.head + TOTALS + label,
                      label < record.n_classes ? block.totals()[label] : sums.n_rows);
        if (REGRESSION && threadIdx.x == 0) {
            atomicAdd(record.head + N_LOW, (double)sums.n_low);
            atomicAdd(record.head + N_HIGH, (double)sums.n_high);
        }
        // Most rows are ruled out in shared memory, by the upper half of their bits.
        u32* upper_halves = (u32*)block.notes();
        block.clear(upper_halves, STRATA);
        for (int place = threadIdx.x; place < n; place += blockDim.x) {
            const i64 row = sample_at(place).row;
            if (row < 0) continue;
            const u64 bits = rank_bits(seed, row_keys[row]);
            const u32 upper = bits >> 32;
            if (upper >= atomicMax(upper_halves + stratum_of(bits), upper))
                record.atomic(stratum_of(bits)).raise(priority_of(bits));
        }
    }

    // Note the row that has each stratum's priority.
    __device__ void find_strata(int* strata_rows) const {
        for (int place = threadIdx.x; place < n; place += blockDim.x) {
            const i64 row = sample_at(place).row;
            if (row < 0) continue;
            const u64 bits = rank_bits(seed, row_keys[row]);
            if (priority_of(bits) == record.head[stratum_of(bits)])
                strata_rows[stratum_of(bits)] = row;
        }
    }

    __device__ u32 key_of(const int* strata_rows, int stratum, int feature) const {
        if (stratum >= STRATA || !record.head[stratum]) return MISSING;
        return X_encoded[strata_rows[stratum] * n_features + feature];
    }

    // Work out the edges of `n_new` features, from the one at `visit`. EDGES threads take each.
    __device__ void find_edges(const int* strata_rows, int visit, int n_new, u32* edges) const {
        const int lane = threadIdx.x % EDGES;
        const int team = threadIdx.x / EDGES;
        u32* keys = (u32*)block.scratch() + team * EDGES;
        u32* sorted = keys + blockDim.x;
        for (int first = 0; first < n_new; first += blockDim.x / EDGES) {
            const int column = first + team;
            const bool has_work = column < n_new;
            if (has_work)
                keys[lane] = key_of(strata_rows, lane, shuffled(seed, visit + column, n_features));
            __syncthreads();
            if (has_work) {
                const u32 key = keys[lane];
                int rank = 0;
                for (int other = 0; other < EDGES; ++other)
                    rank += keys[other] < key || (keys[other] == key && other < lane);
                sorted[rank] = key;
            }
            __syncthreads();
            if (has_work && lane == 0) write_edges(sorted, edges + column * EDGES);
        }
        __syncthreads();
    }

    __device__ static void write_edges(const u32* sorted, u32* edges) {
        u32 last = edges[0] = MISSING;
        int n_edges = 1;
        for (int rank = 0; rank < EDGES; ++rank) {
            const u32 key = sorted[rank];
            if (key == last) continue;
            const bool is_common = rank + 1 < EDGES && sorted[rank + 1] == key;
            const u32 below = key - (key == 0x80000000 ? 1 << 23 : 1);
            if (is_common && below > last) edges[n_edges++] = below;
            edges[n_edges++] = last = key;
        }
        while (n_edges < EDGES) edges[n_edges++] = HIGHEST - 1;
    }

    // Give the first `n_new` columns to the features from the one at `visit`.
    __device__ void open_columns(const int* strata_rows, int visit, int n_new) const {
        block.clear(record.bins, record.n_cells(n_new));
        for (int column = threadIdx.x; column < n_new; column += blockDim.x)
            record.features[column] = shuffled(seed, visit + column, n_features);
        if (threadIdx.x == 0) record.head[N_VISITED] = visit + n_new;
        find_edges(strata_rows, visit, n_new, record.edges);
    }

    // Count the rows in the first `n_new` columns.
    __device__ void count(int n_new) const {
        double weight = 0;
        for (int label = 0; label < record.n_classes; ++label) weight += record.totals()[label];
        const WeightUnit unit(weight);
        const Range range = record.range();
        const int n_tallies = bins_fit ? record.n_cells(n_new) : 0;
        Tally* tallies = (Tally*)block.room();
        block.clear(tallies, n_tallies);
        for (int place = threadIdx.x; place < n; place += blockDim.x) {
            const Sample sample = sample_at(place);
            if (sample.row < 0) continue;
            const u32* keys = X_encoded + sample.row * n_features;
            const u64 first =
                REGRESSION ? unit.count(range.first_part(sample.target, sample.weight)) : 0;
            const u64 rest = unit.count(sample.weight) - first;
            for (int column = 0; column < n_new; ++column) {
                if (!bins_fit) {
                    record.count(column, keys, sample, 1);
                    continue;
                }
                Tally* bin = tallies + record.cell_of(column, keys);
                if (REGRESSION) bin[0].add(first);
                bin[REGRESSION ? 1 : sample.label].add(rest);
                atomicAdd(&bin[record.n_classes].low, 1u);
            }
        }
        __syncthreads();
        for (int cell = threadIdx.x; cell < n_tallies; cell += blockDim.x) {
            const bool counts_rows = cell % record.width() == record.n_classes;
            const double sum = (i64)tallies[cell].value() * (counts_rows ? 1 : unit.size);
            if (sum) atomicAdd(record.bins + cell, sum);
        }
        __syncthreads();
    }

    // Return the first visit after the record's own whose feature would put one of these rows in
    // another bin than some stratum's row, or `n_features` if there is none.
    __device__ int find_varying(const int* strata_rows) const {
        int stratum = 0;
        while (!record.head[stratum]) ++stratum;
        u32* edges = (u32*)block.room();
        int visit = record.n_columns;
        for (; visit < n_features; ++visit) {
            find_edges(strata_rows, visit, 1, edges);
            const int feature = shuffled(seed, visit, n_features);
            const i64 bin = count_below(edges, EDGES, key_of(strata_rows, stratum, feature));
            bool varies = false;
            for (int place = threadIdx.x; place < n && !varies; place += blockDim.x) {
                const i64 row = sample_at(place).row;
                varies = row >= 0 &&
                         count_below(edges, EDGES, X_encoded[row * n_features + feature]) != bin;
            }
            if (block.sum(varies)) break;
        }
        return visit;
    }

    // Take up the result of `find_varying`, in a record whose columns are all constant.
    __device__ void reopen_column(const int* strata_rows, int visit) const {
        if (visit < n_features)
            open_columns(strata_rows, visit, 1);
        else if (threadIdx.x == 0)
            record.head[N_VISITED] = n_features;
    }

    // The columns are left out if the node may not split.
    __device__ void fill_whole(i64 depth_left, const SplitRule& rule) const {
        open(range_of(block, sample_at, n));
        __syncthreads();
        add_totals();
        __syncthreads();
        if (!record.may_split(depth_left, rule)) return;
        int* strata_rows = block.notes();
        find_strata(strata_rows);
        open_columns(strata_rows, 0, record.n_columns);
        count(record.n_columns);
        if (record.any_varies()) return;
        const int visit = find_varying(strata_rows);
        reopen_column(strata_rows, visit);
        if (visit < n_features) count(1);
        __syncthreads();
    }

    // The steps that read no rows are left to the block that has the node's first tile.
    __device__ void fill_tile(int step, bool is_first, const Surveys& surveys, int node,
                              i64 depth_left, const SplitRule& rule) const {
        Extent& extent = surveys.extents[node];
        int* strata_rows = surveys.strata_rows + node * STRATA;
        int& n_unvisited = surveys.n_unvisited[node];  // counted from the feature that varies
        if (step == MEASURE) extent.include(Extent::of(block, sample_at, n));
        if (step == OPEN && is_first) open(REGRESSION ? extent.range() : Range{});
        if (step == ADD_TOTALS) add_totals();
        if (step <= ADD_TOTALS || !record.may_split(depth_left, rule)) return;
        if (step == FIND_STRATA) find_strata(strata_rows);
        if (step == OPEN_COLUMNS && is_first) open_columns(strata_rows, 0, record.n_columns);
        if (step == COUNT) count(record.n_columns);
        if (step == FIND_VARYING && !record.any_varies()) {
            const int visit = find_varying(strata_rows);
            if (threadIdx.x == 0) atomicMax(&n_unvisited, (int)n_features - visit);
        }
        if (step == REOPEN_COLUMN && is_first && !record.any_varies())
            reopen_column(strata_rows, n_features - n_unvisited);
        if (step == RECOUNT && n_unvisited) count(1);
    }
};

template <class SampleAt>
Filling(const Block&, const Record&, SampleAt, int, u64, const u32*, i64, const u64*, bool)
    -> Filling<SampleAt>;
