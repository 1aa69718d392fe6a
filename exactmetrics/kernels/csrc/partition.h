/* Partitions scores around a pivot, a vector at a time. Sorting and counting at thresholds both spend their time here. */
#pragma once

#include "scores.h"

#if X86
/* Both dtypes move as 32-bit words. For each mask of eight words, the places of those that it marks. */
static uint8_t marked_words[256][8];

__attribute__((constructor)) static void list_marked_words(void) {
    for (int mask = 0; mask < 256; mask++)
        for (int word = 0, count = 0; word < 8; word++)
            if (mask >> word & 1) marked_words[mask][count++] = word;
}

/* Stores the words that `mask` marks at `to`, followed by others. Returns where the marked ones end. */
TARGET_AVX2 INLINE float *append_256(float *to, __m256 words, int mask) {
    __m256i order = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)marked_words[mask]));
    _mm256_storeu_ps(to, _mm256_permutevar8x32_ps(words, order));
    return to + __builtin_popcount(mask);
}

TARGET_AVX2 INLINE int at_least_256(__m256 words, double pivot, bool wide) {
    return _mm256_movemask_ps(wide ? (__m256)_mm256_cmp_pd((__m256d)words, _mm256_set1_pd(pivot), _CMP_GE_OQ)
                                   : _mm256_cmp_ps(words, _mm256_set1_ps(pivot), _CMP_GE_OQ));
}

/* With AVX-512 a mask has a bit for each score. `lanes` marks the scores of a vector that lie within an array. */
INLINE unsigned first_lanes(int64_t count, bool wide) { return (1u << (count < 0 ? 0 : least(count, wide ? 8 : 16))) - 1; }

TARGET_AVX512 INLINE __m512 spread_512(double score, bool wide) {
    return wide ? (__m512)_mm512_set1_pd(score) : _mm512_set1_ps(score);
}

TARGET_AVX512 INLINE __m512 load_512(const void *scores, unsigned lanes, double others, bool wide) {
    return wide ? (__m512)_mm512_mask_loadu_pd(_mm512_set1_pd(others), lanes, scores)
                : _mm512_mask_loadu_ps(_mm512_set1_ps(others), lanes, scores);
}

TARGET_AVX512 INLINE void store_512(void *to, unsigned lanes, __m512 scores, bool wide) {
    wide ? _mm512_mask_storeu_pd(to, lanes, (__m512d)scores) : _mm512_mask_storeu_ps(to, lanes, scores);
}

#define COMPARE_512(a, b, how, wide) \
    (wide ? (unsigned)_mm512_cmp_pd_mask((__m512d)(a), (__m512d)(b), how) : (unsigned)_mm512_cmp_ps_mask(a, b, how))

/* It compresses in a register: on AMD's Zen 4, the instruction that compresses into memory is dozens of times slower. */
TARGET_AVX512 INLINE void *append_512(void *to, __m512 scores, unsigned mask, unsigned lanes, bool wide) {
    scores = wide ? (__m512)_mm512_mask_compress_pd((__m512d)scores, mask, (__m512d)scores)
                  : _mm512_mask_compress_ps(scores, mask, scores);
    store_512(to, lanes, scores, wide);
    return from(to, __builtin_popcount(mask), wide);
}

/* Copies the scores below the pivot to `lower` and the others to `upper`, and returns the number of the former.
 *
 * Both must have room for all scores. Either may be `scores` itself, since no store reaches past what has been read. */
TARGET_AVX512 INLINE int64_t partition_512(const void *scores, int64_t size, double pivot, void *lower, void *upper,
                                           bool wide) {
    int64_t i = 0, step = wide ? 8 : 16;
    void *end = lower;
    __m512 pivots = spread_512(pivot, wide);
    for (unsigned lanes = first_lanes(step, wide); i + step <= size; i += step) {
        __m512 vector = _mm512_loadu_ps(from(scores, i, wide));
        prefetch(from(scores, i, wide), 1024), prefetch(end, 512), prefetch(upper, 512);
        unsigned mask = COMPARE_512(vector, pivots, _CMP_GE_OQ, wide);
        end = append_512(end, vector, mask ^ lanes, lanes, wide), upper = append_512(upper, vector, mask, lanes, wide);
    }
    unsigned lanes = first_lanes(size - i, wide);
    __m512 vector = load_512(from(scores, i, wide), lanes, NAN, wide);
    unsigned mask = COMPARE_512(vector, pivots, _CMP_GE_OQ, wide);
    end = append_512(end, vector, mask ^ lanes, lanes, wide), append_512(upper, vector, mask, lanes, wide);
    return ((char *)end - (char *)lower) >> (2 + wide);
}

TARGET_AVX2 INLINE int64_t partition_256(const void *scores, int64_t size, double pivot, void *lower, void *upper, bool wide) {
    int64_t i = 0, step = wide ? 4 : 8;
    float *ends[] = {lower, upper};
    for (; i + step <= size; i += step) {
        __m256 words = _mm256_loadu_ps(from(scores, i, wide));
        prefetch(from(scores, i, wide), 1024);
        int mask = at_least_256(words, pivot, wide);
        ends[0] = append_256(ends[0], words, mask ^ 255), ends[1] = append_256(ends[1], words, mask);
    }
    int64_t below = (ends[0] - (float *)lower) >> wide;
    for (; i < size; i++) {
        double score = load(scores, i, wide);
        store(lower, below, score, wide), store(upper, i - below, score, wide);
        below += !(score >= pivot);
    }
    return below;
}
#endif
