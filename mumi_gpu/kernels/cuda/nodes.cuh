// The node format, which no other CUDA file knows. core/nodes.py describes it.

#if WORD_BYTES == 8
typedef u64 Word;
typedef i64 SignedWord;
#else
typedef u32 Word;
typedef int SignedWord;
#endif

#define FREE 0
#define ROOT 1

struct alignas(2 * sizeof(Word)) Node {
    static constexpr int CLASS_MASK = 0xFFFF, MIXED = 1 << 16, LEAF = -(1 << 17);
    Word first, link;

    __device__ static Node leaf(int winner, bool mixed) {
        return Node{(Word)(SignedWord)(LEAF | winner | (mixed ? MIXED : 0)), 0};
    }
    __device__ static Node split(int shift, int offset, int feature, bool missing_right, Word key) {
        return Node{key,
                    (Word)(SignedWord)offset << shift | missing_right << (shift - 1) | feature};
    }
    __device__ bool is_split() const { return link; }
    __device__ int left_offset(int shift) const { return (int)((SignedWord)link >> shift); }
    __device__ bool has_split(int shift, int feature, bool missing_right, Word key) const {
        return link && first == key &&
               link == split(shift, left_offset(shift), feature, missing_right, key).link;
    }
    __device__ int feature(int shift) const { return link & ((1u << (shift - 1)) - 1); }
    __device__ Key threshold() const { return first; }
    __device__ int vote() const { return first & CLASS_MASK; }
    __device__ bool is_mixed() const { return first & MIXED; }

    // Return the offset to the child that a row goes to.
    template <class Row>
    __device__ int step(int shift, Row row) const {
        Key key = row[feature(shift)];
        return left_offset(shift) + (key == MISSING ? (int)(link >> (shift - 1) & 1) : key > first);
    }
};

__device__ inline int parent_of(const int* parents, int slot) {
    return (slot & ~1) + parents[slot >> 1];
}

// Copy class counts into a slot, and return the leaf that they imply.
__device__ inline Node leaf_with(Count* counts, const Count* source, i64 n_classes) {
    int winner = 0;
    int n_present = 0;
    Count best = 0;
    for (int label = 0; label < n_classes; ++label) {
        Count count = counts[label] = source[label];
        if (count > best) {
            best = count;
            winner = label;
        }
        n_present += count > 0;
    }
    return Node::leaf(winner, n_present > 1);
}

// These three are for nodes that other blocks change during the launch, so they bypass the L1
// cache.
__device__ inline Node read_shared(const volatile Node* node) {
    return Node{node->first, node->link};
}

__device__ inline bool is_pure_pair(const volatile Node* pair) {
    Word first = pair[0].first;
    return first == pair[1].first && ((SignedWord)first & ~Node::CLASS_MASK) == Node::LEAF;
}

// Whoever sees the leaf's first word also sees all that was written before.
__device__ inline void publish_leaf(volatile Node* place, Node leaf) {
    place->link = 0;
    __threadfence();
    place->first = leaf.first;
    __threadfence();
}
