// The steps of growing one node, which the kernels in grow.cu share.

// A node that waits to be grown. Its samples are [lo, hi) of its tree's part of `order`.
struct PendingNode {
    u64 seed;
    int tree;
    int number;  // within its tree
    int lo, hi;
    int link;  // where its record would hang, or NO_RECORD
    int depth;

    __device__ int size() const { return hi - lo; }
};
static_assert(sizeof(PendingNode) == 4 * 8);

// The nodes that a block will grow itself. Only its first thread changes this.
struct Stack {
    // The smaller child goes first, so each waiting node is at least twice the size of the next.
    static constexpr int MOST_WAITING = 20;
    PendingNode waiting[MOST_WAITING];
    // The node in hand is here too, since it would spill from registers.
    PendingNode current;
    Range range;
    Split best;
    int n_waiting;
    bool is_done;

    __device__ void push(const PendingNode& pending) { waiting[n_waiting++] = pending; }
    __device__ void pop() {
        is_done = !n_waiting;
        if (n_waiting) current = waiting[--n_waiting];
    }
};
static_assert(sizeof(Stack) <= 8 * Block::OWN_WORDS);

// A *booking* has a number of nodes in its upper half and their tiles in its lower. One atomic then
// gives a node its place in a level and its first tile, in the same order.
__device__ inline u64 pack_booking(u64 n_nodes, u64 n_tiles) { return n_nodes << 32 | n_tiles; }
__device__ inline int nodes_in(u64 booking) { return booking >> 32; }
__device__ inline int tiles_in(u64 booking) { return (u32)booking; }

enum LevelCount { BOOKED, LARGEST_NODE };
__device__ inline int count_nodes(const Level& level) { return nodes_in(level.counts[BOOKED]); }
__device__ inline int count_tiles(const Level& level) { return tiles_in(level.counts[BOOKED]); }

// A column is sorted as words that have a key in the upper half and its sample in the lower.
__device__ inline u64 pack_ranked(u32 key, int sample) { return (u64)key << 32 | sample; }
__device__ inline u32 key_in(u64 ranked) { return ranked >> 32; }
__device__ inline u32 sample_in(u64 ranked) { return (u32)ranked; }

// Return the key of a threshold that lies a `share` of the way from `lower`, which it sends left,
// to `upper`, which it sends right.
__device__ inline u32 between(u32 lower, u32 upper, double share) {
    if (upper == HIGHEST) return HIGHEST - 1;
    double value = widen(single_bits(lower)) * (1 - share) + widen(single_bits(upper)) * share;
    u32 key = single_key(narrow(value));
    return max(lower, min(key - (widen(single_bits(key)) > value), upper - 1));
}

// Missing values are sorted first in a column with a `side` of 1, and otherwise last.
__device__ inline int count_missing(const u64* sorted, int n, int side) {
    if (side) return count_below(sorted, n, pack_ranked(LOWEST + 1, 0));
    return key_in(sorted[n - 1]) == HIGHEST ? n - count_below(sorted, n, pack_ranked(HIGHEST, 0))
                                            : 0;
}

// One block's view of a launch. All its threads call each method together, unless a comment says
// that one thread does.
struct Grower {
    const GrowTrees& args;
    const Block block;

    __device__ explicit Grower(const GrowTrees& args) : args(args), block{(int)args.n_classes} {}

    // One thread makes a tree's root.
    __device__ PendingNode open_root(int tree) const {
        args.n_nodes[tree] = 1;
        const int link = BINNED ? args.recording.root_links[tree] : NO_RECORD;
        if (link != NO_RECORD) args.recording.pool.links[link] = NO_RECORD;
        return PendingNode{args.seeds[tree], tree, 0, 0, args.sizes[tree], link, 0};
    }

    // One thread passes a node on: to the next level of tiled nodes, to its own block's `stack` if
    // it has one, or to the next launch.
    __device__ void hand_on(const PendingNode& pending, Stack* stack) const {
        if (pending.size() > args.block_limit) {
            const Level& level = args.next_level;
            const u64 n_tiles = (pending.size() + args.tile_size - 1) / args.tile_size;
            const u64 booked = atomicAdd(level.counts + BOOKED, pack_booking(1, n_tiles));
            level.nodes[nodes_in(booked)] = pending;
            level.first_tiles[nodes_in(booked)] = tiles_in(booked);
            atomicMax(level.counts + LARGEST_NODE, (u64)pending.size());
        } else if (stack && pending.size() > args.next_limit) {
            stack->push(pending);
        } else {
            args.next_queue.nodes[atomicAdd(args.next_queue.n_nodes, 1)] = pending;
        }
    }

    // Return where a node's samples begin in `order`.
    __device__ i64 start_of(const PendingNode& pending) const {
        return args.offsets[pending.tree] + pending.lo;
    }
    __device__ int depth_left(const PendingNode& pending) const {
        return args.max_depths[pending.tree] - pending.depth;
    }
    // Return a sample's place in the leaf index, once a tree's samples are spread over its range.
    __device__ int entries_before(int tree, i64 sample) const {
        return sample * (args.offsets[tree + 1] - args.offsets[tree]) / args.sizes[tree];
    }
    __device__ Sample sample_at(int sample) const {
        return Sample{args.rows[sample], args.labels[sample], args.weights[sample],
                      REGRESSION ? args.targets[sample] : 0};
    }
    // Return a function from a place in a list of samples to that sample.
    __device__ auto reader(const int* samples) const {
        return [this, samples](int place) { return sample_at(samples[place]); };
    }
    __device__ u32 key_of(int sample, int column) const {
        return args.X_encoded[args.rows[sample] * args.n_features + column];
    }
    // Return the word by which a sample is sorted, with missing values on the given `side`.
    __device__ u64 ranked_of(int sample, int column, int side) const {
        u32 key = key_of(sample, column);
        return pack_ranked(key != MISSING ? key : side ? LOWEST : HIGHEST, sample);
    }
    __device__ bool goes_right(int sample, Split split) const {
        u32 key = key_of(sample, split.feature);
        return key == MISSING ? split.missing_right : key > split.key;
    }
    __device__ bool may_split(const PendingNode& pending, const double* totals) const {
        return ::may_split(totals, block.n_classes, pending.size(), depth_left(pending), args.rule);
    }

    // Score the thresholds in the tile of a sorted column that begins at `first`. After the first
    // tile, `block.before()` must have each class's weight in the earlier ones. This one's is
    // added.
    __device__ Split score_tile(const PendingNode& pending, const u64* sorted, int first,
                                int column, int side, const double* totals,
                                const Range& range) const {
        const SplitRule& rule = args.rule;
        const int n = pending.size();
        const int begin = first + RUN * threadIdx.x;
        // An exact forest has no random splits, and its kernel needs their registers.
        const bool is_random = !BINNED && rule.random_splits;
        // A random split allows only this threshold, and one side for missing values.
        u32 cut = 0;
        if (is_random) {
            const int n_missing = count_missing(sorted, n, side);
            u32 least = key_in(sorted[side ? n_missing : 0]);
            u32 most = key_in(sorted[side ? n - 1 : n - 1 - n_missing]);
            cut = between(least, most, uniform(pending.seed, 2 * column + 4));
            if (side != (n_missing && least < most && uniform(pending.seed, 2 * column + 5) < 0.5))
                return Split{NO_SCORE};
        }

        // Each thread takes RUN neighbouring samples, and the cut after each of them.
        int own_labels[RUN];
        float own_weights[RUN];
        double own_firsts[RUN];
        double left_terms[RUN] = {};
        double right_terms[RUN] = {};
        double n_left[RUN] = {};
        double total = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            own_labels[i] = begin + i < n ? args.labels[sample_in(sorted[begin + i])] : -1;
            own_weights[i] = begin + i < n ? args.weights[sample_in(sorted[begin + i])] : 0;
            own_firsts[i] =
                REGRESSION && begin + i < n
                    ? range.first_part(args.targets[sample_in(sorted[begin + i])], own_weights[i])
                    : 0;
        }
        // This is the weight that one of the thread's samples has in a class.
        auto part = [&](int i, int label) -> double {
            if (REGRESSION) return label ? own_weights[i] - own_firsts[i] : own_firsts[i];
            return own_labels[i] == label ? own_weights[i] : 0;
        };
        // A running sum across the block gives each class's weight on the left of every cut.
        for (int label = 0; label < block.n_classes; ++label) {
            if (totals[label] == 0) continue;
            const double earlier = first ? block.before()[label] : 0;
            double sum = 0;
#pragma unroll
            for (int i = 0; i < RUN; ++i) sum += part(i, label);
            sum = block.sum_before(sum) + earlier;
            total += totals[label];
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                if (begin + i >= n) continue;
                sum += part(i, label);
                left_terms[i] += term(sum, rule.entropy);
                right_terms[i] += term(totals[label] - sum, rule.entropy);
                n_left[i] += sum;
            }
            if (threadIdx.x == blockDim.x - 1) block.before()[label] = sum;
        }

        // Each thread finds its best cut, and the block then takes the first of the best.
        double score = NO_SCORE;
        int size = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            if (begin + i + 1 < rule.min_leaf || begin + i >= n - rule.min_leaf) continue;
            if (!BINNED && fmin(n_left[i], total - n_left[i]) < rule.min_weight) continue;
            u32 lower = key_in(sorted[begin + i]);
            u32 upper = key_in(sorted[begin + i + 1]);
            if (lower == upper || lower == LOWEST) continue;
            if (is_random && !(lower <= cut && cut < upper)) continue;
            double here =
                purity(left_terms[i], right_terms[i], n_left[i], total - n_left[i], rule.entropy);
            if (here > score) {
                score = here;
                size = begin + i + 1;
            }
        }
        block.share_best(score, size);
        if (score == NO_SCORE) return Split{NO_SCORE};
        if (!is_random) cut = between(key_in(sorted[size - 1]), key_in(sorted[size]), 0.5);
        const bool missing_right = count_missing(sorted, n, side) ? side == 0 : size <= n - size;
        return Split{score, column, size, cut, missing_right};
    }

    // Try every threshold of a node whose column fits in the block's room, and whose class totals
    // are in the block's.
    __device__ Split best_sorted_split(Stack& stack) const {
        const PendingNode& pending = stack.current;
        const int n = pending.size();
        const int* samples = args.order + start_of(pending);
        u64* ranked = block.room();
        if (threadIdx.x == 0) stack.best = Split{NO_SCORE};
        int most_visits = may_split(pending, block.totals()) ? args.n_features : 0;
        for (int visit = 0; visit < most_visits; ++visit) {
            const int column = shuffled(pending.seed, visit, args.n_features);
            for (int side = 0; side < 2; ++side) {
                __syncthreads();
                for (int i = threadIdx.x; i < n; i += blockDim.x)
                    ranked[i] = ranked_of(samples[i], column, side);
                sort_words(ranked, n);
                const u32 last = key_in(ranked[n - 1]);
                if (key_in(ranked[0]) == last) break;
                most_visits = args.rule.max_features;  // since some feature varies
                for (int first = 0; first < n; first += RUN * blockDim.x) {
                    const Split split = score_tile(pending, ranked, first, column, side,
                                                   block.totals(), stack.range);
                    if (threadIdx.x == 0 && split.score > stack.best.score) stack.best = split;
                }
                if (last != HIGHEST) break;  // no value is missing, so the other side is the same
            }
        }
        __syncthreads();
        return stack.best;
    }

    // One thread gives a node a record, if it is large enough and the pool has one left.
    __device__ void take_record(const PendingNode& pending) const {
        const Pool& pool = args.recording.pool;
        if (pending.link == NO_RECORD || pending.size() < pool.least_rows) return;
        const int n_free = pool.n_free + atomicAdd(pool.balance, -1);
        if (n_free <= 0) return;
        const int record = pool.links[pending.link] = pool.free[n_free - 1];
        for (int side = 0; side < 2; ++side) pool.links[child_link(pool, record, side)] = NO_RECORD;
    }
    // Return the node's record, or the `spare` one with this number if it keeps none.
    __device__ Record record_of(const PendingNode& pending, int spare) const {
        return Record::of(args.recording.records, record_number(args.recording.pool, pending.link),
                          args.spares, spare, block.n_classes);
    }
    // Return the steps that count `n` of the node's samples, from `first`, into its record.
    __device__ auto filling(const PendingNode& pending, const Record& record, int first,
                            int n) const {
        return Filling{block,
                       record,
                       reader(args.order + start_of(pending) + first),
                       n,
                       pending.seed,
                       args.X_encoded,
                       args.n_features,
                       args.recording.row_keys,
                       args.bins_fit};
    }
    __device__ Split best_binned_split(const PendingNode& pending, const Record& record) const {
        if (!record.may_split(depth_left(pending), args.rule)) return Split{NO_SCORE};
        return record.best_split(block, args.rule);
    }

    // Say whether a split with this score lowers the weighted impurity by `min_gain` or more.
    __device__ bool gains_enough(double score, const double* totals, Range range) const {
        const bool entropy = args.rule.entropy;
        double total = 0;
        double terms = 0;
        for (int label = 0; label < block.n_classes; ++label) {
            total += totals[label];
            terms += term(totals[label], entropy);
        }
        const double unsplit = entropy ? terms - term(total, true) : terms / total;
        const double span = range.high - range.low;
        const double gain = (score - unsplit + 1e-9 * total) * (REGRESSION ? span * span / 2 : 1);
        return score > NO_SCORE && gain >= args.rule.min_gain;
    }

    // Write the node, as a split if the best one gains enough, and say whether it does. The first
    // thread hands the children on, the larger one first.
    __device__ bool finish(const PendingNode& pending, const double* totals, Range range,
                           Split best, Stack* stack) const {
        const bool splits = gains_enough(best.score, totals, range);
        const i64 node = 2 * args.offsets[pending.tree] + pending.number;
        for (int label = threadIdx.x; label < block.n_classes; label += blockDim.x)
            args.counts[node * block.n_classes + label] =
                splits ? 0 : range.leaf_count(totals, label);
        if (threadIdx.x) return splits;

        const int child = args.left[node] = splits ? atomicAdd(args.n_nodes + pending.tree, 2) : 0;
        const int middle = pending.lo + (splits ? best.n_left : 0);
        args.feature[node] = splits ? best.feature : 0;
        args.left_sizes[node] =
            entries_before(pending.tree, middle) - entries_before(pending.tree, pending.lo);
        args.missing_right[node] = splits && best.missing_right;
        args.threshold[node] = __uint_as_float(splits ? single_bits(best.key) : 0);
        if (!splits) return false;
        const Pool& pool = args.recording.pool;
        const int larger = 2 * best.n_left < pending.size();
        for (int turn = 0; turn < 2; ++turn) {
            const int side = larger ^ turn;
            const int link = child_link(pool, record_number(pool, pending.link), side);
            hand_on(PendingNode{child_seed(pending.seed, side), pending.tree, child + side,
                                side ? middle : pending.lo, side ? pending.hi : middle, link,
                                pending.depth + 1},
                    stack);
        }
        return true;
    }

    // Deal up to a tile of `samples` out to the node's two sides. The block's last thread calls
    // `reserve(side, n)`, which returns how many of that side's places were taken before.
    template <class Reserve>
    __device__ void partition(const PendingNode& pending, const int* samples, int n, Split split,
                              Reserve reserve) const {
        const int begin = min((int)(RUN * threadIdx.x), n);
        int own[RUN];
        int n_right = 0;
        bool is_right[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            own[i] = begin + i < n ? samples[begin + i] : -1;
            is_right[i] = own[i] >= 0 && goes_right(own[i], split);
            n_right += is_right[i];
        }
        const int n_right_before = block.sum_before(n_right);
        int* starts = block.notes();
        if (threadIdx.x == blockDim.x - 1) {
            n_right += n_right_before;
            starts[0] = reserve(0, min(n, (int)(RUN * blockDim.x)) - n_right);
            starts[1] = reserve(1, n_right) + split.n_left;
        }
        __syncthreads();
        int* order = args.order + start_of(pending);
        int left = starts[0] + begin - n_right_before;
        int right = starts[1] + n_right_before;
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            if (own[i] >= 0) order[is_right[i] ? right++ : left++] = own[i];
    }

    // Copy samples aside, so that they can be read while other tiles are dealt out over them.
    __device__ void set_aside(i64 start, int n) const {
        for (int i = threadIdx.x; i < n; i += blockDim.x)
            args.old_order[start + i] = args.order[start + i];
    }

    // Put the samples that go left first, in a node that this block takes alone.
    __device__ void partition_whole(const PendingNode& pending, Split split) const {
        const int n = pending.size();
        const int tile_size = RUN * blockDim.x;
        if (n > tile_size) {
            set_aside(start_of(pending), n);
            __syncthreads();
        }
        const int* samples = (n > tile_size ? args.old_order : args.order) + start_of(pending);
        int n_left = 0;
        int n_right = 0;
        auto reserve = [&](int side, int n_more) {
            const int n_before = side ? n_right : n_left;
            if (side)
                n_right += n_more;
            else
                n_left += n_more;
            return n_before;
        };
        for (int first = 0; first < n; first += tile_size)
            partition(pending, samples + first, n - first, split, reserve);
    }
};
