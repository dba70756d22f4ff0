// A leaf as a row of class `label` sees it.
struct Summary {
    double own;
    double total = 0;
    double rival = 0;
    int rival_label = -1;
    bool wins;

    __device__ Summary(const float* counts, i64 leaf, int label, i64 n_classes) {
        counts += leaf * n_classes;
        own = counts[label];
        for (int other = 0; other < n_classes; ++other) {
            total += counts[other];
            if (other != label && counts[other] > rival) {
                rival = counts[other];
                rival_label = other;
            }
        }
        wins = own > rival || (own == rival && label < rival_label);
    }
};
