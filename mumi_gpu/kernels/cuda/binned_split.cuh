// Choose a large node's split from histograms, with one block. cpu/binned_split.py has the rule.

#define EDGES 32
#define STRATA (EDGES - 2)
#define NO_RECORD (-1)

enum Head { N_VISITED = STRATA, STATE, LOW, HIGH, STEP, N_LOW, N_HIGH, TOTALS };
enum State { UNCHANGED, ADJUSTED, STALE };

__device__ inline u64 rank_bits(u64 seed, u64 row_key) { return row_key * (seed | 1); }
__device__ inline int stratum_of(u64 bits) { return (bits & 0x7FF) * STRATA >> 11; }
__device__ inline double priority_of(u64 bits) { return (double)((bits >> 11) + 1); }

struct Record {
    double* head;
    int* features;
    u32* edges;
    double* bins;
    int n_columns, n_classes;

    __device__ int width() const { return n_classes + 1; }
    __device__ i64 n_cells(int n) const { return (i64)n * EDGES * width(); }
    __device__ double size() const { return head[TOTALS + n_classes]; }
    __device__ Range range() const { return Range{head[LOW], head[HIGH], head[STEP]}; }
    __device__ Record at(i64 number) const {
        return Record{head + number * (TOTALS + width()),
                      features + number * n_columns,
                      edges + number * n_columns * EDGES,
                      bins + number * n_cells(n_columns),
                      n_columns,
                      n_classes};
    }

    // Count a row in the first `n` columns of `sums`, or with a `sign` of -1 take it out.
    __device__ void count(double* sums, int n, const u32* keys, Sample sample, double sign) const {
        for (int column = 0; column < n; ++column) {
            i64 bin = count_below(edges + column * EDGES, EDGES, keys[features[column]]);
            double* own = sums + n_cells(column) + bin * width();
            sample.add_to(own, range(), sign), atomicAdd(own + n_classes, sign);
        }
    }

    __device__ bool any_varies(int n) const {
        for (i64 cell = n_classes; cell < n_cells(n); cell += width())
            if (bins[cell] > 0 && bins[cell] < size()) return true;
        return false;
    }

    // `rows` has each stratum's row.
    __device__ void open_column(int column, int feature, const u32* X_encoded, i64 n_features,
                                const int* rows) const {
        u32* own = edges + column * EDGES;
        int n_edges = 1;
        features[column] = feature, own[0] = MISSING;
        for (u32 last = MISSING;;) {
            u32 key = HIGHEST, copies = 0;
            for (int stratum = 0; stratum < STRATA; ++stratum) {
                u32 here =
                    head[stratum] ? X_encoded[rows[stratum] * n_features + feature] : MISSING;
                if (here > last && here <= key) copies = here == key ? copies + 1 : 1, key = here;
            }
            if (!copies) break;
            const u32 below = key - (key == 0x80000000 ? 1 << 23 : 1);
            if (copies > 1 && below > own[n_edges - 1]) own[n_edges++] = below;
            own[n_edges++] = last = key;
        }
        while (n_edges < EDGES) own[n_edges++] = HIGHEST - 1;
    }

    // Fill in the totals. `sample_at` takes a place below `n`.
    template <class SampleAt>
    __device__ void add_up(const Block& block, SampleAt sample_at, int n) const {
        const Range own = open_node(block, sample_at, n, n_classes);
        for (int label = threadIdx.x; label <= n_classes; label += blockDim.x)
            head[TOTALS + label] = label < n_classes ? block.totals[label] : block.tallies[0];
        if (REGRESSION) {
            block.clear(nullptr, 0);
            for (int place = threadIdx.x; place < n; place += blockDim.x) {
                const Sample sample = sample_at(place);
                if (sample.row >= 0 && sample.target == own.low) atomicAdd(block.tallies, 1);
                if (sample.row >= 0 && sample.target == own.high) atomicAdd(block.tallies + 1, 1);
            }
            __syncthreads();
            if (threadIdx.x < 2) head[N_LOW + threadIdx.x] = block.tallies[threadIdx.x];
        }
        if (threadIdx.x == 0)
            head[N_VISITED] = 0, head[LOW] = own.low, head[HIGH] = own.high, head[STEP] = own.step;
        __syncthreads();
    }

    // Fill in the columns of a record that has its totals.
    template <class SampleAt>
    __device__ void fill(const Block& block, SampleAt sample_at, int n, const u32* X_encoded,
                         i64 n_features, const u64* row_keys, u64 seed) const {
        double* priorities = block.values;
        block.clear(priorities, STRATA);
        for (int pass = 0; pass < 2; ++pass) {
            for (int place = threadIdx.x; place < n; place += blockDim.x) {
                const i64 row = sample_at(place).row;
                if (row < 0) continue;
                const u64 bits = rank_bits(seed, row_keys[row]);
                double *highest = priorities + stratum_of(bits), own = priority_of(bits);
                if (!pass)  // positive floats have the order of their bits
                    atomicMax((u64*)highest, (u64)__double_as_longlong(own));
                else if (own == *highest)
                    block.indices[stratum_of(bits)] = row;
            }
            __syncthreads();
        }
        if (threadIdx.x < STRATA) head[threadIdx.x] = priorities[threadIdx.x];

        int n_visited = 0;
        for (int n_new = n_columns; n_new; n_new = n_visited < n_features && !any_varies(n_new)) {
            double* sums = n_cells(n_new) <= RUN * blockDim.x ? (double*)block.entries : bins;
            block.clear(sums, n_cells(n_new));
            for (int column = threadIdx.x; column < n_new; column += blockDim.x)
                open_column(column, shuffled(seed, n_visited + column, n_features), X_encoded,
                            n_features, block.indices);
            __syncthreads();
            for (int place = threadIdx.x; place < n; place += blockDim.x) {
                const Sample sample = sample_at(place);
                if (sample.row >= 0)
                    count(sums, n_new, X_encoded + sample.row * n_features, sample, 1);
            }
            __syncthreads();
            for (i64 cell = threadIdx.x; cell < n_cells(n_new); cell += blockDim.x)
                bins[cell] = sums[cell];
            n_visited += n_new;
            if (threadIdx.x == 0) head[N_VISITED] = n_visited;
            __syncthreads();
        }
    }

    // Candidates are numbered by column, then by the side for missing values, then by edge.
    __device__ Split score(int candidate, int min_leaf, bool entropy) const {
        const int column = candidate / (2 * EDGES), side = candidate / EDGES % 2;
        const int edge = candidate % EDGES;
        const double* own = bins + n_cells(column);
        auto sum = [&](int channel) {
            double total = 0;
            for (int bin = 1 - side; bin <= edge; ++bin) total += own[bin * width() + channel];
            return total;
        };
        const double n_missing = own[n_classes], n_rows = sum(n_classes);
        if (!edge || (side && !n_missing) || !own[edge * width() + n_classes])
            return Split{NO_SCORE};
        if (n_rows < min_leaf || n_rows > size() - min_leaf) return Split{NO_SCORE};
        double lefts = 0, rights = 0, n_left = 0, total = 0;
        for (int label = 0; label < n_classes; ++label) {
            const double weight = sum(label), all = head[TOTALS + label];
            lefts += term(weight, entropy), rights += term(all - weight, entropy);
            n_left += weight, total += all;
        }
        return Split{purity(lefts, rights, n_left, total - n_left, entropy), features[column],
                     (int)n_rows, edges[column * EDGES + edge],
                     n_missing ? side == 0 : 2 * n_rows <= size()};
    }

    __device__ Split best_split(const Block& block, int min_leaf, bool entropy) const {
        double best = NO_SCORE;
        int chosen = 0;
        for (int candidate = threadIdx.x; candidate < 2 * EDGES * n_columns;
             candidate += blockDim.x) {
            const double here = score(candidate, min_leaf, entropy).score;
            if (here > best) best = here, chosen = candidate;
        }
        block.share_best(best, chosen);
        return score(chosen, min_leaf, entropy);
    }
};

#define RECORD_PARAMETERS                                                                       \
    double *heads, int *features, u32 *edges, double *bins, int *links, i64 n_roots, int *free, \
        int *n_free, i64 least_rows
#define SCRATCH_PARAMETERS double *own_heads, int *own_features, u32 *own_edges, double *own_bins
// A node without a record uses its block's own.
#define RECORD(number)                                                                             \
    ((number) != NO_RECORD                                                                         \
         ? Record{heads, features, edges, bins, (int)max_features, (int)n_classes}.at(number)      \
         : Record{own_heads, own_features, own_edges, own_bins, (int)max_features, (int)n_classes} \
               .at(blockIdx.x))

__device__ inline int child_link(i64 n_roots, int record, int side) {
    return record == NO_RECORD ? NO_RECORD : n_roots + 2 * record + side;
}
