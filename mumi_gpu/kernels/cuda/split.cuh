// What every way to choose a split shares.

#define LOWEST 0x00800000u
#define HIGHEST 0xFF800000u
#define NO_SCORE (-1e300)

#define RULE_PARAMETERS                                                          \
    i64 max_features, i64 min_split, i64 min_leaf, double min_gain, i64 entropy, \
        i64 random_splits, i64 most_sorted

struct Split {
    double score;
    int feature, n_left;
    u32 key;
    int missing_right;
};

__device__ inline int shuffled(u64 seed, i64 place, i64 n_features) {
    int bits = 1;
    while (1ll << bits < n_features) ++bits;
    i64 mask = (1ll << bits) - 1, value = place;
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
                                 i64 min_split, i64 min_leaf) {
    int n_present = 0;
    for (int label = 0; label < n_classes; ++label) n_present += totals[label] > 0;
    return n_present > 1 && n_rows >= min_split && n_rows / 2 >= min_leaf && depth_left > 0;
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
};

struct Sample {
    i64 row;  // negative for none
    int label;
    float weight;
    double target;

    // Add its weight to class sums, or with a `sign` of -1 take it out.
    __device__ void add_to(double* sums, Range range, double sign = 1) const {
        const double first = REGRESSION ? range.first_part(target, weight) : 0;
        if (REGRESSION) atomicAdd(sums, sign * first);
        atomicAdd(sums + (REGRESSION ? 1 : label), sign * (weight - first));
    }
};

// A range in the making, which starts as zeros and which many threads widen.
struct Extent {
    u64 not_low, high;  // keys
    double total;

    template <class SampleAt>
    __device__ void include(SampleAt sample_at, int n) {
        Extent own{};
        for (int place = threadIdx.x; place < n; place += blockDim.x) {
            const Sample sample = sample_at(place);
            if (sample.row < 0) continue;
            const u64 key = double_key(sample.target);
            own = Extent{max(own.not_low, ~key), max(own.high, key), own.total + sample.weight};
        }
        atomicMax(&not_low, own.not_low), atomicMax(&high, own.high), atomicAdd(&total, own.total);
    }
    __device__ Range range() const {
        auto value = [](u64 key) {
            return __longlong_as_double(key >> 63 ? key - (1ull << 63) : 0 - key);
        };
        return Range{value(~not_low), value(high), Range::step_of(total)};
    }
};

// Leave the class totals of a node that one block has in `block.totals`, and its size in the first
// of its tallies. `sample_at` takes a place below `n`.
template <class SampleAt>
__device__ inline Range open_node(const Block& block, SampleAt sample_at, int n, int n_classes) {
    Range range{};
    if (REGRESSION) {
        block.clear(block.values, 3);
        ((Extent*)block.values)->include(sample_at, n);
        __syncthreads();
        range = ((Extent*)block.values)->range();
    }
    block.clear(block.totals, n_classes);
    for (int place = threadIdx.x; place < n; place += blockDim.x) {
        const Sample sample = sample_at(place);
        if (sample.row >= 0) sample.add_to(block.totals, range), atomicAdd(block.tallies, 1);
    }
    __syncthreads();
    return range;
}
