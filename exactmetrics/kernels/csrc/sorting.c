/* A quicksort of scores with AVX-512, for sorting.py. */
#include "partition.h"

#if X86
enum { MOST_VECTORS = 16, DEEPEST = 96 };

/* Each lane gets the smaller of `a` and `b` or, if `larger` marks it, the larger. */
TARGET_AVX512 INLINE __m512 pick(__m512 a, __m512 b, unsigned larger, bool wide) {
    if (!wide) return _mm512_mask_max_ps(_mm512_min_ps(a, b), larger, a, b);
    return (__m512)_mm512_mask_max_pd(_mm512_min_pd((__m512d)a, (__m512d)b), larger, (__m512d)a, (__m512d)b);
}

/* Lane i gets lane `i ^ flipped`. */
TARGET_AVX512 INLINE __m512 swapped(__m512 vector, int flipped, bool wide) {
    __m512i words = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    return _mm512_permutexvar_ps(_mm512_xor_si512(words, _mm512_set1_epi32(flipped << wide)), vector);
}

/* A bitonic sorting network in `count` vectors. The loops are unrolled, so that the vectors stay in registers. */
TARGET_AVX512 INLINE void sort_in_vectors(void *sorted, const void *scores, int64_t size, int count, bool wide) {
    const int lane_bits = wide ? 3 : 4, lanes = 1 << lane_bits, bits = lane_bits + __builtin_ctz(count);
    const unsigned lanes_with_bit[] = {0xAAAA, 0xCCCC, 0xF0F0, 0xFF00};
    __m512 vectors[MOST_VECTORS];
#pragma GCC unroll 16
    for (int v = 0; v < count; v++)
        vectors[v] = load_512(from(scores, least(v * lanes, size), wide), first_lanes(size - v * lanes, wide), INFINITY, wide);
#pragma GCC unroll 8
    for (int top = 0; top < bits; top++) {
#pragma GCC unroll 8
        for (int bit = top; bit >= 0; bit--) {
            int flipped = bit == top ? (2 << bit) - 1 : 1 << bit;  /* score i is compared with score `i ^ flipped` */
            int across = flipped >> lane_bits, within = flipped & (lanes - 1);
#pragma GCC unroll 16
            for (int v = 0; v < count; v++) {
                if (v > (v ^ across)) continue;
                __m512 own = vectors[v], other = within ? swapped(vectors[v ^ across], within, wide) : vectors[v ^ across];
                vectors[v] = pick(own, other, across ? 0 : lanes_with_bit[bit], wide);
                /* The upper half's lanes may stay reversed: later steps go lane by lane, or within a bitonic vector. */
                if (across) vectors[v ^ across] = pick(own, other, 0xFFFF, wide);
            }
        }
    }
#pragma GCC unroll 16
    for (int v = 0; v < count; v++)
        store_512(from(sorted, least(v * lanes, size), wide), first_lanes(size - v * lanes, wide), vectors[v], wide);
}

/* The median of a vector's worth of scores from evenly spaced places. */
TARGET_AVX512 INLINE double pivot_of(const void *scores, int64_t size, bool wide) {
    int lanes = wide ? 8 : 16;
    union { float narrow[16]; double wide[8]; } sample;
    for (int i = 0; i < lanes; i++) store(&sample, i, load(scores, size / lanes * i + size / lanes / 2, wide), wide);
    sort_in_vectors(&sample, &sample, lanes, 1, wide);
    return wide ? sample.wide[lanes / 2] : sample.narrow[lanes / 2];
}

/* The lower part of each partition goes to its final place and waits. The upper part goes to `spare`, and is next. */
TARGET_AVX512 INLINE bool quicksort(void *all, void *spare, int64_t total, bool wide) {
    struct Part { void *place; int64_t size, depth; } waiting[DEEPEST + 1] = {{all, total, 0}};
    for (int count = 1; count--;) {
        struct Part part = waiting[count];
        const void *scores = part.place;
        int lanes = wide ? 8 : 16;
        for (; part.size > MOST_VECTORS * lanes; scores = spare) {
            if (part.depth++ == DEEPEST) return memmove(part.place, scores, part.size << (2 + wide)), false;
            double pivot = pivot_of(scores, part.size, wide);
            int64_t below = partition_512(scores, part.size, pivot, part.place, spare, wide);
            if (below) {
                waiting[count++] = (struct Part){part.place, below, part.depth};
            } else {  /* the pivot is the lowest score, so those that equal it need no more sorting */
                pivot = pivot == INFINITY ? NAN : wide ? nextafter(pivot, INFINITY) : nextafterf(pivot, INFINITY);
                below = partition_512(spare, part.size, pivot, part.place, spare, wide);
            }
            part.place = from(part.place, below, wide), part.size -= below;
        }
        if (part.size <= 2 * lanes) sort_in_vectors(part.place, scores, part.size, 2, wide);
        else if (part.size <= 4 * lanes) sort_in_vectors(part.place, scores, part.size, 4, wide);
        else if (part.size <= 8 * lanes) sort_in_vectors(part.place, scores, part.size, 8, wide);
        else sort_in_vectors(part.place, scores, part.size, MOST_VECTORS, wide);
    }
    return true;
}

TARGET_AVX512 static bool quicksort_512(void *scores, void *spare, int64_t size, bool wide) {
    return wide ? quicksort(scores, spare, size, true) : quicksort(scores, spare, size, false);
}
#endif

INLINE int64_t try_sorting(Call *call, Level level, bool wide) {
#if X86
    if (level >= AVX512)
        return quicksort_512(call->arguments[0].data, call->arguments[1].data, call->arguments[0].shape[0], wide);
#endif
    return false;
}

/* Returns 1 if it has sorted the scores. Without AVX-512, or after too many bad pivots, it leaves them in some order. */
INLINE int64_t sort_scores(Call *call, Level level) { return BY_DTYPE(try_sorting); }
EXPORT(sort_scores, {"scores", FLOATS | OUTPUT, "n"}, {"spare", FLOATS | OUTPUT, "n"})
