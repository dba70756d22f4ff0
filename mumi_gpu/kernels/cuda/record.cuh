// The record of a large node, from whose histograms its split is chosen. cpu/records.py has the
// layout, cpu/binned_split.py has the rule, and filling.cuh fills a record in.

#define EDGES 32
#define STRATA (EDGES - 2)
#define NO_RECORD (-1)

enum Head { N_VISITED = STRATA, STATE, LOW, HIGH, STEP, N_LOW, N_HIGH, TOTALS };
enum State { UNCHANGED, ADJUSTED, STALE };

__device__ inline u64 rank_bits(u64 seed, u64 row_key) { return row_key * (seed | 1); }
__device__ inline int stratum_of(u64 bits) { return (bits & 0x7FF) * STRATA >> 11; }
__device__ inline double priority_of(u64 bits) { return (double)((bits >> 11) + 1); }

__device__ inline int child_link(const Pool& pool, int record, int side) {
    return record == NO_RECORD ? NO_RECORD : pool.n_trees + 2 * record + side;
}
__device__ inline int record_number(const Pool& pool, int link) {
    return link == NO_RECORD ? NO_RECORD : pool.links[link];
}

// A cell of a head that several blocks use in one launch. Doubles that are not negative have the
// order of their bits.
struct AtomicCell {
    double* cell;

    __device__ double raise(double value) const {
        return __longlong_as_double(atomicMax((u64*)cell, (u64)__double_as_longlong(value)));
    }
    __device__ double get() const { return raise(0); }
    __device__ void set(double value) const {
        atomicExch((u64*)cell, (u64)__double_as_longlong(value));
    }
};

struct Record {
    double* head;
    int* features;
    u32* edges;
    double* bins;
    int n_columns, n_classes;

    __device__ Record(const Records& records, i64 number, int n_classes)
        : n_columns(records.n_columns), n_classes(n_classes) {
        head = records.head + number * (TOTALS + width());
        features = records.features + number * n_columns;
        edges = records.edges + number * n_columns * EDGES;
        bins = records.bins + number * n_cells(n_columns);
    }

    // A node that keeps no record is lent a `spare` one.
    __device__ static Record of(const Records& kept, int number, const Records& spares, int spare,
                                int n_classes) {
        return number == NO_RECORD ? Record(spares, spare, n_classes)
                                   : Record(kept, number, n_classes);
    }

    __device__ int width() const { return n_classes + 1; }
    __device__ i64 n_cells(int n) const { return (i64)n * EDGES * width(); }
    __device__ const double* totals() const { return head + TOTALS; }
    __device__ double size() const { return head[TOTALS + n_classes]; }
    __device__ Range range() const { return Range{head[LOW], head[HIGH], head[STEP]}; }
    __device__ AtomicCell atomic(int cell) const { return AtomicCell{head + cell}; }

    __device__ bool may_split(i64 depth_left, const SplitRule& rule) const {
        return ::may_split(totals(), n_classes, size(), depth_left, rule);
    }

    // Return where a row's bin in a column begins.
    __device__ i64 cell_of(int column, const u32* keys) const {
        const i64 bin = count_below(edges + column * EDGES, EDGES, keys[features[column]]);
        return n_cells(column) + bin * width();
    }

    // Count a row in a column, or with a `sign` of -1 take it out.
    __device__ void count(int column, const u32* keys, Sample sample, double sign) const {
        double* bin = bins + cell_of(column, keys);
        sample.add_to(bin, range(), sign);
        atomicAdd(bin + n_classes, sign);
    }

    __device__ bool any_varies() const {
        for (i64 cell = n_classes; cell < n_cells(n_columns); cell += width())
            if (bins[cell] > 0 && bins[cell] < size()) return true;
        return false;
    }

    // Candidates are numbered by column, then by the side for missing values, then by edge.
    __device__ Split score(int candidate, const SplitRule& rule) const {
        const int column = candidate / (2 * EDGES);
        const int side = candidate / EDGES % 2;
        const int edge = candidate % EDGES;
        const double* own = bins + n_cells(column);
        auto sum = [&](int channel) {
            double total = 0;
            for (int bin = 1 - side; bin <= edge; ++bin) total += own[bin * width() + channel];
            return total;
        };
        const double n_missing = own[n_classes];
        if (!edge || (side && !n_missing) || !own[edge * width() + n_classes])
            return Split{NO_SCORE};
        const double n_rows = sum(n_classes);
        if (n_rows < rule.min_leaf || n_rows > size() - rule.min_leaf) return Split{NO_SCORE};
        double lefts = 0;
        double rights = 0;
        double n_left = 0;
        double total = 0;
        for (int label = 0; label < n_classes; ++label) {
            const double weight = sum(label);
            const double all = totals()[label];
            lefts += term(weight, rule.entropy);
            rights += term(all - weight, rule.entropy);
            n_left += weight;
            total += all;
        }
        return Split{purity(lefts, rights, n_left, total - n_left, rule.entropy), features[column],
                     (int)n_rows, edges[column * EDGES + edge],
                     n_missing ? side == 0 : 2 * n_rows <= size()};
    }

    __device__ Split best_split(const Block& block, const SplitRule& rule) const {
        double best = NO_SCORE;
        int chosen = 0;
        for (int candidate = threadIdx.x; candidate < 2 * EDGES * n_columns;
             candidate += blockDim.x) {
            const double here = score(candidate, rule).score;
            if (here > best) {
                best = here;
                chosen = candidate;
            }
        }
        block.share_best(best, chosen);
        return score(chosen, rule);
    }
};
