/* Counts at thresholds, for sorted_counts.py. No score that counts is NaN. */
#include "partition.h"

/* Selecting scores by label. */

#if X86
/* Each of these two takes whole vectors from `*i` on, advances `*i`, and returns how many scores it has chosen. */
TARGET_AVX512 static int64_t select_512(void *chosen, const void *scores, const int8_t *labels, int64_t size, int64_t *i,
                                        int8_t label, double low, double high, bool wide) {
    int64_t at = 0, step = wide ? 8 : 16;
    void *end = chosen;
    __m512 lows = spread_512(low, wide), highs = spread_512(high, wide);
    for (; at + 16 <= size; at += step) {
        __m512 vector = _mm512_loadu_ps(from(scores, at, wide));
        unsigned mask = _mm_cmpeq_epi8_mask(_mm_loadu_si128((const __m128i *)(labels + at)), _mm_set1_epi8(label));
        mask &= COMPARE_512(vector, lows, _CMP_GE_OQ, wide) & COMPARE_512(vector, highs, _CMP_NGE_UQ, wide);
        end = append_512(end, vector, mask, first_lanes(step, wide), wide);
    }
    *i = at;
    return ((char *)end - (char *)chosen) >> (2 + wide);
}

TARGET_AVX2 static int64_t select_256(void *chosen, const void *scores, const int8_t *labels, int64_t size, int64_t *i,
                                      int8_t label, double low, double high, bool wide) {
    int64_t at = 0;
    float *end = chosen;
    for (; at + 8 <= size; at += wide ? 4 : 8) {
        __m256 words = _mm256_loadu_ps(from(scores, at, wide));
        __m128i equal = _mm_cmpeq_epi8(_mm_loadl_epi64((const __m128i *)(labels + at)), _mm_set1_epi8(label));
        int mask = _mm_movemask_epi8(wide ? _mm_unpacklo_epi8(equal, equal) : equal);
        end = append_256(end, words, mask & at_least_256(words, low, wide) & ~at_least_256(words, high, wide));
    }
    *i = at;
    return (end - (float *)chosen) >> wide;
}
#endif

INLINE int64_t select_of(Call *call, Level level, bool wide) {
    const Argument *arguments = call->arguments;
    void *chosen = arguments[0].data;
    const void *scores = arguments[1].data;
    const int8_t *labels = arguments[2].data, label = arguments[3].integer;
    double low = arguments[4].real, high = arguments[5].real;
    int64_t size = arguments[1].shape[0], i = 0, count = 0;
    if (arguments[0].shape[0] < size) return fail(call, "`chosen` is shorter than `scores`");
#if X86
    if (level >= AVX2)
        count = (level >= AVX512 ? select_512 : select_256)(chosen, scores, labels, size, &i, label, low, high, wide);
#endif
    for (; i < size; i++) {
        double score = load(scores, i, wide);
        store(chosen, count, score, wide);
        count += (labels[i] == label) & (score >= low) & !(score >= high);
    }
    return count;
}

/* Copies the scores with this label that reach `low` but not `high`, and returns their number. No score reaches NaN. */
INLINE int64_t select_scores(Call *call, Level level) { return BY_DTYPE(select_of); }
EXPORT(select_scores, {"chosen", FLOATS | OUTPUT, "m"}, {"scores", FLOATS, "n"}, {"labels", INT8, "n"}, {"label", INTEGER},
       {"low", REAL}, {"high", REAL})

/* Counting unsorted scores.
 *
 * The scores are partitioned around the middle threshold, and each part around the middle one of its own thresholds, until
 * those fit a vector. Each score is then compared with all of them at once. The fewer the thresholds, the less work. */

#if X86
typedef struct {
    void *scores, *spare;
    int64_t size, higher;  /* the number of its scores, and of those in parts that reach all its thresholds */
    int64_t first, count;  /* its thresholds */
} Part;

typedef struct {
    const void *thresholds;
    int64_t *reaching, *tied;
} Counts;

TARGET_AVX512 INLINE void compare_512(Part part, Counts counts, bool wide) {
    unsigned lanes = first_lanes(part.count, wide);
    __m512 thresholds = load_512(from(counts.thresholds, part.first, wide), lanes, 0, wide);
    __m512i sums[2] = {0}, ones = _mm512_set1_epi32(1);
    for (int64_t i = 0; i < part.size; i++) {
        __m512 score = spread_512(load(part.scores, i, wide), wide);
        sums[0] = _mm512_mask_add_epi32(sums[0], COMPARE_512(thresholds, score, _CMP_LE_OQ, wide), sums[0], ones);
        sums[1] = _mm512_mask_add_epi32(sums[1], COMPARE_512(thresholds, score, _CMP_EQ_OQ, wide), sums[1], ones);
    }
    for (int which = 0; which < 2; which++) {
        for (int half = 0; 8 * half < part.count; half++) {
            int64_t *to = (which ? counts.tied : counts.reaching) + part.first + 8 * half;
            __m256i words = half ? _mm512_extracti64x4_epi64(sums[which], 1) : _mm512_castsi512_si256(sums[which]);
            __m512i more = _mm512_add_epi64(_mm512_cvtepu32_epi64(words), _mm512_set1_epi64(which ? 0 : part.higher));
            more = _mm512_add_epi64(more, _mm512_maskz_loadu_epi64(lanes >> 8 * half, to));
            _mm512_mask_storeu_epi64(to, lanes >> 8 * half, more);
        }
    }
}

/* Two vectors of thresholds. A true comparison is -1 in each 32-bit word. */
TARGET_AVX2 INLINE void compare_256(Part part, Counts counts, bool wide) {
    __m256 thresholds[2] = {0};
    typedef uint32_t Words __attribute__((vector_size(32)));
    Words sums[4] = {0};
    memcpy(thresholds, from(counts.thresholds, part.first, wide), part.count << (2 + wide));
    for (int64_t i = 0; i < part.size; i++) {
        double score = load(part.scores, i, wide);
        for (int v = 0; v < 2; v++) {
            sums[v] -= wide ? (Words)((__m256d)thresholds[v] <= score) : (Words)(thresholds[v] <= (float)score);
            sums[2 + v] -= wide ? (Words)((__m256d)thresholds[v] == score) : (Words)(thresholds[v] == (float)score);
        }
    }
    uint32_t words[32];
    memcpy(words, sums, sizeof words);
    for (int j = 0; j < part.count; j++) {
        counts.reaching[part.first + j] += part.higher + words[j << wide];
        counts.tied[part.first + j] += words[16 + (j << wide)];
    }
}

/* The parts follow each other from the highest thresholds down. */
INLINE void prefetch_lower(Part part, Counts counts, bool wide) {
    prefetch(from(counts.thresholds, part.first, wide), -2048);
    for (int line = 0; line < 2; line++)
        prefetch(counts.reaching + part.first, 64 * line - 512), prefetch(counts.tied + part.first, 64 * line - 512);
}

/* The upper part goes first, with the memory that it has left as its spare. The lower part then has all the spare memory.
 * This is a macro because a function with the intrinsics of one level cannot be inlined into one for all levels. */
#define COUNT_IN_PARTS(partition, compare, wide)                                                                       \
    Part waiting[64] = {all};                                                                                          \
    for (int count = 1, lanes = wide ? 8 : 16; count--;) {                                                             \
        Part part = waiting[count];                                                                                    \
        while (part.count > lanes) {                                                                                   \
            int64_t lower = (part.count / lanes + 1) / 2 * lanes, middle = part.first + lower;                         \
            double pivot = load(counts.thresholds, middle, wide);                                                      \
            int64_t below = partition(part.scores, part.size, pivot, part.scores, part.spare, wide);                   \
            int64_t above = part.size - below;                                                                         \
            waiting[count++] = (Part){part.scores, part.spare, below, part.higher + above, part.first, lower};         \
            part = (Part){part.spare, from(part.scores, below, wide), above, part.higher, middle, part.count - lower}; \
        }                                                                                                              \
        prefetch_lower(part, counts, wide);                                                                            \
        compare(part, counts, wide);                                                                                   \
    }

TARGET_AVX512 static void count_512(Part all, Counts counts, bool wide) {
    if (wide) { COUNT_IN_PARTS(partition_512, compare_512, true) } else { COUNT_IN_PARTS(partition_512, compare_512, false) }
}

TARGET_AVX2 static void count_256(Part all, Counts counts, bool wide) {
    if (wide) { COUNT_IN_PARTS(partition_256, compare_256, true) } else { COUNT_IN_PARTS(partition_256, compare_256, false) }
}
#endif

INLINE int64_t count_of(Call *call, Level level, bool wide) {
    const Argument *arguments = call->arguments;
    int64_t size = arguments[0].shape[0];
    if (arguments[2].type != arguments[0].type || arguments[2].shape[0] < size)
        return fail(call, "`spare` does not fit `scores`");
    if (level < AVX2 || size > UINT32_MAX) return fail(call, "it needs AVX2, and fewer than 2**32 scores");
#if X86
    Part all = {arguments[0].data, arguments[2].data, size, 0, 0, arguments[1].shape[0]};
    (level >= AVX512 ? count_512 : count_256)(all, (Counts){arguments[1].data, arguments[3].data, arguments[4].data}, wide);
#endif
    return 0;
}

/* Adds how many scores reach, and how many equal, each of the ascending and distinct thresholds. Overwrites the scores. */
INLINE int64_t add_counts(Call *call, Level level) { return BY_DTYPE(count_of); }
EXPORT(add_counts, {"scores", FLOATS | OUTPUT, "n"}, {"thresholds", FLOATS, "t"}, {"spare", FLOATS | OUTPUT, "m"},
       {"reaching", INT64 | OUTPUT, "t"}, {"tied", INT64 | OUTPUT, "t"})

/* Counting sorted scores. */

INLINE int64_t runs_of(Call *call, Level level, bool wide) {
    void *values = call->arguments[0].data;
    const void *ascending = call->arguments[1].data;
    int64_t *reaching = call->arguments[2].data, size = call->arguments[1].shape[0], count = 0;
    double last = NAN;
    for (int64_t i = 0; i < size; i++) {
        double score = load(ascending, i, wide);
        store(values, count, score, wide), reaching[count] = size - i;
        count += score != last;
        last = score;
    }
    return count;
}

/* Writes the distinct values, and how many values reach each. Returns their number. */
INLINE int64_t list_distinct(Call *call, Level level) { return BY_DTYPE(runs_of); }
EXPORT(list_distinct, {"values", FLOATS | OUTPUT, "n"}, {"ascending", FLOATS, "n"}, {"reaching", INT64 | OUTPUT, "n"})

INLINE int64_t merge_of(Call *call, Level level, bool wide) {
    const Argument *arguments = call->arguments;
    const void *first = arguments[0].data, *second = arguments[1].data;
    void *values = arguments[2].data;
    int64_t *of_first = arguments[3].data, *of_second = arguments[4].data;
    int64_t m = arguments[0].shape[0], n = arguments[1].shape[0], i = 0, j = 0, count = 0;
    if (arguments[2].type != arguments[0].type || arguments[2].shape[0] != m + n) return fail(call, "`values` does not fit");
    for (double last = NAN; i < m || j < n;) {
        double a = i < m ? load(first, i, wide) : INFINITY, b = j < n ? load(second, j, wide) : INFINITY, score = b < a ? b : a;
        store(values, count, score, wide), of_first[count] = m - i, of_second[count] = n - j;
        count += score != last;
        last = score;
        bool takes_first = (i < m) & !(b < a);
        i += takes_first, j += !takes_first;
    }
    return count;
}

/* As `list_distinct`, for the values of two ascending arrays together, with a count for each array. */
INLINE int64_t merge_distinct(Call *call, Level level) { return BY_DTYPE(merge_of); }
EXPORT(merge_distinct, {"first", FLOATS, "m"}, {"second", FLOATS, "n"}, {"values", FLOATS | OUTPUT, "k"},
       {"of_first", INT64 | OUTPUT, "k"}, {"of_second", INT64 | OUTPUT, "k"})
