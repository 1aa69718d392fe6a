/* The digests of targets, as core/identity/hashing.py defines them. */
#include "extension.h"

INLINE uint64_t word_of_float(double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = value != value ? (int64_t)1 << 62 : bits;
    double clamped = value > -0x1p62 ? value : -0x1p62;
    int64_t whole = clamped < 0x1p62 ? clamped : 0x1p62;
    return (double)whole == value ? whole + 1 : bits ^ bits >> 32;
}

INLINE uint64_t word_at(const void *values, int type, int64_t at) {
    if (type == INT64) return ((const uint64_t *)values)[at] + 1;
    return word_of_float(type == FLOAT32 ? ((const float *)values)[at] : ((const double *)values)[at]);
}

INLINE uint64_t weight_of(uint64_t place) {
    int64_t mixed = place * -0x61C8864680B583EBull;
    return (mixed ^ mixed >> 29) * 0x2545F4914F6CDD1Eull + 1;
}

/* With a constant `type`, the first two loops are vectorized. */
INLINE void digest_as(int type, uint64_t *restrict digests, const Argument *values, const uint64_t *ignored) {
    int64_t rows = values->shape[0], width = values->shape[1];
    const void *data = values->data;
    if (width == 1 && !ignored) {
        for (int64_t row = 0; row < rows; row++) digests[row] = word_at(data, type, row);
        return;
    }
    for (int64_t row = 0; row < rows; row++) {
        uint64_t sum = 0, place = 0;
        for (int64_t i = 0; i < (ignored ? 0 : width); i++) sum += word_at(data, type, row * width + i) * weight_of(i);
        for (int64_t i = 0; i < (ignored ? width : 0); i++) {
            uint64_t word = word_at(data, type, row * width + i);
            sum += (word != *ignored) * word * weight_of(place);
            place += word != *ignored;
        }
        digests[row] = sum;
    }
}

INLINE int64_t digest_rows(Call *call, Level level) {
    const Argument *digests = &call->arguments[0], *values = digests + 1;
    uint64_t ignored_word = (uint64_t)call->arguments[3].integer + 1;
    const uint64_t *ignored = call->arguments[2].integer ? &ignored_word : NULL;
    if (values->type == INT64) digest_as(INT64, digests->data, values, ignored);
    else if (values->type == FLOAT32) digest_as(FLOAT32, digests->data, values, ignored);
    else digest_as(FLOAT64, digests->data, values, ignored);
    return 0;
}
EXPORT(digest_rows, {"digests", INT64 | OUTPUT, "r"}, {"values", INT64 | FLOAT32 | FLOAT64, "rn"}, {"ignores", INTEGER},
       {"ignore", INTEGER})
