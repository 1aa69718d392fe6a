/* Sums of rows in a fixed order, for row_sums.py. */
#include "extension.h"

/* Adds the right half of each row to its left half, until the first column holds the sum. */
INLINE int64_t fold_rows(Call *call, Level level) {
    const Argument *rows = &call->arguments[0];
    for (int64_t r = 0; r < rows->shape[0]; r++) {
        double *row = (double *)rows->data + r * rows->shape[1];
        for (int64_t width = rows->shape[1]; width > 1;) {
            if (width % 8 == 0) {  /* three folds in one pass */
                int64_t n = width /= 8;
                double *restrict sums = row;
                const double *restrict rest = row + n;
                for (int64_t i = 0; i < n; i++)
                    sums[i] = ((sums[i] + rest[i + 3 * n]) + (rest[i + n] + rest[i + 5 * n])) +
                              ((rest[i] + rest[i + 4 * n]) + (rest[i + 2 * n] + rest[i + 6 * n]));
            } else {
                int64_t half = width / 2;
                width -= half;
                for (int64_t i = 0; i < half; i++) row[i] += row[width + i];
            }
        }
    }
    return 0;
}
EXPORT(fold_rows, {"rows", FLOAT64 | OUTPUT, "rn"})
