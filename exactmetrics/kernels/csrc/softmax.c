/* The steps before and after the exponential of a softmax or a sigmoid. That stays with torch, whose bits are the reference. */
#include "scores.h"

typedef enum { DOUBLE, SINGLE, HALF, BFLOAT } Format;

/* The score that has these bits. */
INLINE double value_of(int64_t bits, Format format) {
    union { int64_t bits; double value; } wide = {bits};
    union { uint32_t bits; float value; } narrow = {format == BFLOAT ? (uint32_t)bits << 16 : (uint32_t)bits};
    if (format == HALF) {
        int32_t size = narrow.bits & 0x7FFF, sign = narrow.bits & 0x8000;
        narrow.bits = (size << 13) + (size < 0x7C00 ? 112 << 23 : 224 << 23);  /* moves the exponent's bias, or keeps it full */
        narrow.value = size < 0x400 ? size * 0x1p-24f : narrow.value;
        narrow.bits |= (uint32_t)sign << 16;
    }
    return format == DOUBLE ? wide.value : narrow.value;
}

INLINE double score_at(const void *row, int64_t i, Format format) {
    if (format <= SINGLE) return load(row, i, format == DOUBLE);
    return value_of(((const int16_t *)row)[i], format);
}

typedef struct { double low, high; } Range;

/* Of a row that is not empty. One end is NaN if a score is. It compares integers of the same order, since compilers do not
 * vectorize a maximum of floats. */
INLINE Range range_of(const void *row, int64_t size, Format format) {
#define FLIPPED(bits, most) ((bits) ^ ((bits) < 0 ? most : 0))
#define RANGE(Bits, most)                                                                            \
    {                                                                                                \
        Bits low = most, high = -most - 1, key;                                                      \
        for (int64_t i = 0; i < size; i++) {                                                         \
            memcpy(&key, (const Bits *)row + i, sizeof key);                                         \
            key = FLIPPED(key, most);                                                                \
            low = key < low ? key : low, high = key > high ? key : high;                             \
        }                                                                                            \
        return (Range){value_of(FLIPPED(low, most), format), value_of(FLIPPED(high, most), format)}; \
    }
    if (format == DOUBLE) RANGE(int64_t, INT64_MAX)
    if (format == SINGLE) RANGE(int32_t, INT32_MAX)
    RANGE(int16_t, INT16_MAX)
}

/* Cross-entropy, for cross_entropy.py. */

INLINE int64_t shift_rows(Call *call, Format format) {
    const Argument *arguments = call->arguments, *logits = &arguments[2];
    double *tops = arguments[1].data;
    const int64_t *tokens = arguments[3].data, *shape = logits->shape, *strides = logits->strides;
    int64_t count = arguments[3].shape[0], width = shape[2], bytes = format == DOUBLE ? 8 : format == SINGLE ? 4 : 2;
    if (!width || strides[2] != 1) return fail(call, "the logits of a token are missing or not contiguous");
    for (int64_t r = 0; r < count; r++) {
        if (tokens[r] < 0 || tokens[r] >= shape[0] * shape[1]) return fail(call, "a token is out of range");
        int64_t offset = tokens[r] / shape[1] * strides[0] + tokens[r] % shape[1] * strides[1];
        const char *row = (const char *)logits->data + offset * bytes;
        double *restrict shifted = (double *)arguments[0].data + r * width, top = tops[r] = range_of(row, width, format).high;
        int64_t i = 0;
        for (; i + 64 <= width; i += 64) {  /* meanwhile the next token's logits come from memory */
            for (int64_t line = 0; line < bytes; line++) prefetch(row + i * bytes, strides[1] * bytes + 64 * line);
            for (int64_t j = 0; j < 64; j++) shifted[i + j] = score_at(row, i + j, format) - top;
        }
        for (; i < width; i++) shifted[i] = score_at(row, i, format) - top;
    }
    return 0;
}

/* For each of these tokens, its largest logit and all its logits minus that. Half precision comes as int16. */
INLINE int64_t shift_logits(Call *call, Level level) {
    int type = call->arguments[2].type;
    if (type == INT16) return call->arguments[4].integer ? shift_rows(call, BFLOAT) : shift_rows(call, HALF);
    return type == FLOAT64 ? shift_rows(call, DOUBLE) : shift_rows(call, SINGLE);
}
EXPORT(shift_logits, {"shifted", FLOAT64 | OUTPUT, "rv"}, {"tops", FLOAT64 | OUTPUT, "r"},
       {"logits", FLOATS | INT16 | STRIDED, "btv"}, {"tokens", INT64, "r"}, {"is_bfloat", INTEGER})

/* Calibration, for classification/_shared/confidences.py. One column of scores stands for a binary task. */

INLINE double clamped(double value, double low, double high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

/* The last edge that a score reaches. The search starts from where its probability lies among bins of equal width. */
INLINE int32_t bin_of(double score, double probability, const Argument *edges) {
    const double *edge = edges->data;
    int64_t last = edges->shape[0] - 1, bin = probability > 0 ? clamped(probability, 0, 1) * last : 0;
    while (bin < last && edge[bin + 1] <= score) bin++;
    while (bin > 0 && edge[bin] > score) bin--;
    return bin;
}

enum { SCORES, EDGES, GAPS, BINS, POWERS, OUTCOMES, TARGET, IGNORES, IGNORE_INDEX, LOWEST, HIGHEST, HUGE_LOGIT };
enum { CORRECT = 1, IGNORED = 2 };  /* the flags in `outcomes` */
#define SHARED_PARAMETERS \
    {"scores", FLOATS, "nc"}, {"edges", FLOAT64, "e"}, {"gaps", FLOAT64 | OUTPUT, "n"}, {"bins", UINT8 | OUTPUT, "n"}

INLINE bool has_classes_and_edges(const Argument *arguments) {
    return arguments[SCORES].shape[1] && arguments[SCORES].shape[1] < INT32_MAX && arguments[EDGES].shape[0];
}

INLINE int64_t bin_rows(Call *call, bool binary, bool wide) {
    const Argument *arguments = call->arguments;
    const int64_t *target = arguments[TARGET].data;
    double *gaps = arguments[GAPS].data, *powers = arguments[POWERS].data, huge = arguments[HUGE_LOGIT].real;
    int32_t edges = arguments[EDGES].shape[0], classes = binary ? 1 : arguments[SCORES].shape[1];
    uint8_t *bins = arguments[BINS].data, *outcomes = arguments[OUTCOMES].data;
    int64_t all_outside = 0;
    for (int64_t r = 0; r < arguments[SCORES].shape[0]; r++) {
        const void *row = from(arguments[SCORES].data, r * classes, wide);
        Range range = binary ? (Range){load(row, 0, wide), load(row, 0, wide)} : range_of(row, classes, wide ? DOUBLE : SINGLE);
        bool counts = !arguments[IGNORES].integer | (target[r] != arguments[IGNORE_INDEX].integer);
        if (isunordered(range.low, range.high) | (counts & ((uint64_t)target[r] >= (uint64_t)(classes + binary)))) return -1;
        int32_t winner = binary ? 1 : classes;
        for (int32_t c = 0; !binary && c < classes; c++) {
            bool is_top = wide ? load(row, c, true) == range.high : ((const float *)row)[c] == (float)range.high;
            int32_t candidate = is_top ? c : classes;
            winner = candidate < winner ? candidate : winner;
        }
        bool outside = (range.low < arguments[LOWEST].real) | (range.high > arguments[HIGHEST].real);
        double confidence = clamped(range.high, 0, 1), top = clamped(range.high, -huge, huge);
        outcomes[r] = CORRECT * (winner == target[r]) | IGNORED * !counts;
        gaps[r] = confidence - (winner == target[r]);
        int32_t bin = bin_of(confidence, confidence, &arguments[EDGES]);
        bins[r] = !counts ? edges + 1 : outside ? edges : bin;
        all_outside += outside & counts;
        for (int32_t c = 0; powers && c < classes; c++)
            powers[r * classes + c] = binary ? -range.high : clamped(load(row, c, wide), -huge, huge) - top;
    }
    return all_outside;
}

/* Reads the scores as probabilities, and leaves in `powers` the exponents for reading them as logits.
 * Returns how many rows that count have a score outside the limits, or -1 for a NaN or a label out of range. */
INLINE int64_t bin_probabilities(Call *call, Level level) {
    if (!has_classes_and_edges(call->arguments)) return fail(call, "there are no classes or no edges");
    bool wide = call->arguments[SCORES].type == FLOAT64;
    if (call->arguments[SCORES].shape[1] == 1) return wide ? bin_rows(call, true, true) : bin_rows(call, true, false);
    return wide ? bin_rows(call, false, true) : bin_rows(call, false, false);
}
EXPORT(bin_probabilities, SHARED_PARAMETERS, {"powers", FLOAT64 | OUTPUT | OR_NONE, "nc"}, {"outcomes", UINT8 | OUTPUT, "n"},
       {"target", INT64, "n"}, {"ignores", INTEGER}, {"ignore_index", INTEGER}, {"lowest", REAL}, {"highest", REAL}, {"huge", REAL})

/* As `class_sums` in logit_rules.py: each power is rounded to a multiple of 2**-52, and their exact sum is rounded once. */
INLINE double class_sum(const double *powers, int64_t classes) {
    uint64_t high = 0, low = 0;
    for (int64_t c = 0; c < classes; c++) {
        union { double value; uint64_t bits; } fixed = {powers[c] + 1};
        fixed.bits -= 1023ull << 52;
        high += fixed.bits >> 26, low += fixed.bits & ((1 << 26) - 1);
    }
    return (int64_t)high * 0x1p-26 + (int64_t)low * 0x1p-52;
}

/* Reads the scores as logits, from the exponentials of what `bin_probabilities` left. Binary edges are logits too. */
INLINE int64_t bin_logits(Call *call, Level level) {
    const Argument *arguments = call->arguments;
    if (!has_classes_and_edges(arguments)) return fail(call, "there are no classes or no edges");
    const uint8_t *outcomes = arguments[OUTCOMES].data;
    const double *powers = arguments[POWERS].data;
    double *gaps = arguments[GAPS].data;
    uint8_t *bins = arguments[BINS].data;
    for (int64_t r = 0, classes = arguments[SCORES].shape[1]; r < arguments[SCORES].shape[0]; r++) {
        double confidence = 1 / (classes == 1 ? powers[r] + 1 : class_sum(powers + r * classes, classes));
        confidence = classes == 1 ? confidence : clamped(confidence, 0, 1 - 0x1p-53);
        double score = classes == 1 ? load(arguments[SCORES].data, r, arguments[SCORES].type == FLOAT64) : confidence;
        gaps[r] = confidence - (outcomes[r] & CORRECT);
        bins[r] = outcomes[r] & IGNORED ? arguments[EDGES].shape[0] + 1 : bin_of(score, confidence, &arguments[EDGES]);
    }
    return 0;
}
EXPORT(bin_logits, SHARED_PARAMETERS, {"powers", FLOAT64, "nc"}, {"outcomes", UINT8, "n"})
