// What every way to choose a split shares.

#define LOWEST 0x00800000u
#define HIGHEST 0xFF800000u
#define NO_SCORE (-1e300)

struct Split {
    double score;
    int feature, n_left;
    u32 key;
    int missing_right;
};
static_assert(sizeof(Split) == 3 * 8);

__device__ inline int shuffled(u64 seed, i64 place, i64 n_features) {
    int bits = 1;
    while (1ll << bits < n_features) ++bits;
    i64 mask = (1ll << bits) - 1;
    i64 value = place;
    do {
        for (int round = 0; round < 3; ++round) {
            i64 noise = scramble(seed, round) >> 1;
            value = (value * ((noise & mask) | 1) + (noise >> 32)) & mask;
            value ^= value >> ((bits + 1) / 2);
        }
    } while (value >= n_features);
    value += (i64)(uniform(seed, 3) * n_features);
    return value < n_features ? value : value - n_features;
}

__device__ inline u64 child_seed(u64 seed, int side) { return scramble(~seed, side); }

__device__ inline double term(double weight, bool entropy) {
    return entropy ? (weight > 0 ? weight * portable_log2(weight) : 0) : weight * weight;
}

__device__ inline double purity(double left, double right, double n_left, double n_right,
                                bool entropy) {
    if (entropy) return (left - term(n_left, true)) + (right - term(n_right, true));
    return (left * n_right + right * n_left) / (n_left * n_right);
}

__device__ inline bool may_split(const double* totals, int n_classes, i64 n_rows, i64 depth_left,
                                 const SplitRule& rule) {
    int n_present = 0;
    for (int label = 0; label < n_classes; ++label) n_present += totals[label] > 0;
    return n_present > 1 && n_rows >= rule.min_split && n_rows / 2 >= rule.min_leaf &&
           depth_left > 0;
}

// The range of a node's targets, which cpu/targets.py describes.
struct Range {
    double low, high, step;

    __device__ static double step_of(double total) {
        return __longlong_as_double(__double_as_longlong(total) & 0x7FFll << 52) * 0x1p-51;
    }
    __device__ double first_part(double target, double weight) const {
        return high > low ? rint(weight * ((target - low) / (high - low)) / step) * step : 0;
    }
    __device__ double mean_of(const double* totals) const {
        return low + (high - low) * (totals[0] / (totals[0] + totals[1]));
    }
    // Return one of the counts of a leaf that has these class totals.
    __device__ Count leaf_count(const double* totals, int label) const {
        if (!REGRESSION) return totals[label];
        return label ? mean_of(totals) : totals[0] + totals[1];
    }
};

struct Sample {
    i64 row;  // negative for none
    int label;
    float weight;
    double target;

    // Add its weight to class sums in global memory, or with a `sign` of -1 take it out.
    __device__ void add_to(double* sums, Range range, double sign = 1) const {
        const double first = REGRESSION ? range.first_part(target, weight) : 0;
        if (REGRESSION) atomicAdd(sums, sign * first);
        atomicAdd(sums + (REGRESSION ? 1 : label), sign * (weight - first));
    }
};

// The functions below read a node, or a tile of it, through `sample_at`, which takes a place below
// `n`. Each thread sums its own samples in registers, and the block then joins those sums.

// A range in the making, which starts as zeros.
struct Extent {
    u64 not_low, high;  // keys
    double total;

    template <class SampleAt>
    __device__ static Extent of(const Block& block, SampleAt sample_at, int n) {
        auto join = [](Extent a, Extent b) {
            return Extent{max(a.not_low, b.not_low), max(a.high, b.high), a.total + b.total};
        };
        Extent own{};
        for (int place = threadIdx.x; place < n; place += blockDim.x) {
            const Sample sample = sample_at(place);
            if (sample.row < 0) continue;
            const u64 key = double_key(sample.target);
            own = join(own, Extent{~key, key, sample.weight});
        }
        return block.reduce(own, join);
    }
    // Widen a large node's extent, in global memory, by that of a tile.
    __device__ void include(Extent tile) {
        if (threadIdx.x) return;
        atomicMax(&not_low, tile.not_low);
        atomicMax(&high, tile.high);
        atomicAdd(&total, tile.total);
    }
    __device__ Range range() const {
        auto value = [](u64 key) {
            return __longlong_as_double(key >> 63 ? key - (1ull << 63) : 0 - key);
        };
        return Range{value(~not_low), value(high), Range::step_of(total)};
    }
};
static_assert(sizeof(Extent) == 3 * 8);

template <class SampleAt>
__device__ inline Range range_of(const Block& block, SampleAt sample_at, int n) {
    return REGRESSION ? Extent::of(block, sample_at, n).range() : Range{};
}

struct Sums {
    double weight, first;       // of all classes, and of the first
    int n_rows, n_low, n_high;  // the last two count the targets at either end of the range
};

// Leave the class totals in `block.totals()`, and return the other sums.
template <class SampleAt>
__device__ inline Sums add_up(const Block& block, SampleAt sample_at, int n, Range range) {
    auto join = [](Sums a, Sums b) {
        return Sums{a.weight + b.weight, a.first + b.first, a.n_rows + b.n_rows, a.n_low + b.n_low,
                    a.n_high + b.n_high};
    };
    Sums sums{};
    for (int place = threadIdx.x; place < n; place += blockDim.x) {
        const Sample sample = sample_at(place);
        if (sample.row < 0) continue;
        const double first = REGRESSION     ? range.first_part(sample.target, sample.weight)
                             : sample.label ? 0
                                            : sample.weight;
        sums = join(sums, Sums{sample.weight, first, 1, REGRESSION && sample.target == range.low,
                               REGRESSION && sample.target == range.high});
    }
    sums = block.reduce(sums, join);
    if (REGRESSION || block.n_classes <= 2) {
        if (threadIdx.x < block.n_classes)
            block.totals()[threadIdx.x] = threadIdx.x ? sums.weight - sums.first : sums.first;
    } else {
        const WeightUnit unit(sums.weight);
        Tally* tallies = (Tally*)block.before();
        block.clear(tallies, block.n_classes);
        for (int place = threadIdx.x; place < n; place += blockDim.x) {
            const Sample sample = sample_at(place);
            if (sample.row >= 0) tallies[sample.label].add(unit.count(sample.weight));
        }
        __syncthreads();
        for (int label = threadIdx.x; label < block.n_classes; label += blockDim.x)
            block.totals()[label] = tallies[label].value() * unit.size;
    }
    __syncthreads();
    return sums;
}
