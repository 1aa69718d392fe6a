/* Exact sums of floats, into the totals that floats.py describes. */
#include "extension.h"

enum { WIDTH = 72, COUNT = WIDTH - 4 };

INLINE int64_t add_sums(Call *call, Level level) {
    const Argument *totals = &call->arguments[0], *values = &call->arguments[1];
    int64_t rows = values->shape[0], size = totals->shape[1], length = values->shape[1];
    if (totals->shape[2] != WIDTH || size < 1 || length > 1024) return fail(call, "the totals do not suit the values");
    for (int64_t row = 0; row < rows; row++) {
        int64_t *total = (int64_t *)totals->data + row * size * WIDTH;
        for (int64_t i = 0; i < length; i++) {
            uint64_t bits;
            memcpy(&bits, (double *)values->data + row * length + i, sizeof bits);
            int64_t exponent = bits >> 52 & 2047, fraction = bits & ((1ull << 52) - 1), sign = bits >> 63 ? -1 : 1;
            total[COUNT + (exponent < 2047 ? 0 : fraction ? 1 : sign > 0 ? 2 : 3)]++;
            if (exponent == 2047) continue;
            int64_t position = exponent ? exponent : 1;
            unsigned __int128 whole = (unsigned __int128)(fraction | (int64_t)(exponent > 0) << 52) << (position & 31);
            for (int limb = 0; limb < 3; limb++) total[(position >> 5) + limb] += sign * (uint32_t)(whole >> 32 * limb);
        }
    }
    return 0;
}
EXPORT(add_sums, {"totals", INT64 | OUTPUT, "rcw"}, {"values", FLOAT64, "rn"})
