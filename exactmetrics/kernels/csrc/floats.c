/* Exact sums of floats and of their products, added to the totals that floats.py describes.
 *
 * The elements go in blocks that stay in the cache. Adding a large constant to a float rounds it to a multiple of a power of
 * two, and leaves that multiple, a *digit*, in the low bits of the result. Digits add up as integers, in vector registers,
 * and what the rounding left over is again a float. Two digits of 52 bits use up most blocks; the others take more rounds.
 *
 * A block with NaN, an infinity or an extreme size is added element by element, from the bits. So no operation here
 * overflows or gives a subnormal number, which a processor may be set to flush to zero.
 */
#include <math.h>

#include "extension.h"

enum { WIDTH = 72, WIDE = 140, POINT = 1075 };
enum { COUNT, NANS, POSITIVE_INFS, NEGATIVE_INFS, COUNTERS };
enum { ONE, X, Y, FACTORS };
enum {
    BLOCK = 512,            /* so many digits add up within int64 */
    CARRY_EVERY = 1 << 20,  /* elements, each of which adds less than 2**33 to a limb */
    EXTREME = 450,          /* a size outside 2**-450 to 2**450 is extreme */
    REPEAT_BITS = 20,       /* of a weight's digit: see weights.py */
};
#define FLOATS (FLOAT32 | FLOAT64 | STRIDED)

typedef struct {
    int64_t *limbs, *counters;
    int point;
} Total;

typedef struct {
    _Alignas(64) double values[BLOCK];
    int bound;       /* no value is larger in size than 2**bound */
    bool is_narrow;  /* no value has more than 26 bits, so the product of two is exact */
    bool is_extreme;
} Block;

INLINE uint64_t bits_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE double from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Totals. */

INLINE Total total_at(const Argument *totals, int64_t row, int64_t cell) {
    int64_t width = totals->shape[2], *limbs = (int64_t *)totals->data + (row * totals->shape[1] + cell) * width;
    return (Total){limbs, limbs + width - COUNTERS, width == WIDTH ? POINT : 2 * POINT};
}

/* Adds sign * size * 2**exponent. */
INLINE void deposit(Total total, int64_t sign, uint64_t size, int exponent) {
    int position = total.point + exponent;
    uint64_t low = size << (position & 31), high = size >> 1 >> (63 - (position & 31));
    volatile int64_t *limbs = total.limbs + (position >> 5);  /* or vector loads would wait for the stores that they overlap */
    limbs[0] += sign * (uint32_t)low;
    limbs[1] += sign * (int64_t)(low >> 32);
    limbs[2] += sign * (int64_t)high;
}

/* As floats.carry, after the block that ends at `end` if that is due. */
INLINE void carry_if_due(const Argument *totals, int64_t row, int64_t end, int64_t length) {
    if (end < length && end % CARRY_EVERY) return;
    for (int64_t cell = 0; cell < totals->shape[1]; cell++) {
        uint64_t *limbs = (uint64_t *)total_at(totals, row, cell).limbs, overflow[WIDE];
        int64_t last = totals->shape[2] - COUNTERS - 1;
        for (int64_t i = 0; i < last; i++) {
            overflow[i] = (int32_t)((limbs[i] + (1u << 31)) >> 32);
            limbs[i] -= overflow[i] << 32;
        }
        for (int64_t i = 0; i < last; i++) limbs[i + 1] += overflow[i];
    }
}

/* One element at a time. */

typedef struct {
    int64_t sign;
    uint64_t size;
    int exponent;
    bool is_finite, is_nan;
} Unpacked;

INLINE Unpacked unpack(double value) {
    uint64_t bits = bits_of(value), fraction = bits & ((1ull << 52) - 1);
    int field = bits >> 52 & 2047;
    uint64_t size = fraction | (uint64_t)(field > 0) << 52;
    return (Unpacked){1 - 2 * (int64_t)(bits >> 63), size, field + !field - POINT, field < 2047, field == 2047 && fraction};
}

/* Adds value * factor, `times` times. Without a factor, pass NULL. */
INLINE void add_element(Total total, double value, const double *factor, uint64_t times) {
    Unpacked a = unpack(value), b = factor ? unpack(*factor) : (Unpacked){1, 1, 0, true, false};
    int64_t sign = a.sign * b.sign;
    if (a.is_finite && b.is_finite) {
        unsigned __int128 size = (unsigned __int128)a.size * b.size * times;
        deposit(total, sign, (uint64_t)size, a.exponent + b.exponent);
        if (size >> 64) deposit(total, sign, size >> 64, a.exponent + b.exponent + 64);
        total.counters[COUNT] += times;
    } else {
        bool is_nan = a.is_nan || b.is_nan || !a.size || !b.size;
        total.counters[is_nan ? NANS : sign > 0 ? POSITIVE_INFS : NEGATIVE_INFS] += times;
    }
}

/* Reading blocks. */

INLINE int block_size(int64_t start, int64_t length) { return length - start < BLOCK ? length - start : BLOCK; }

/* Asks for the block after this one, so that it arrives during the arithmetic. */
INLINE void prefetch(const Argument *array, int64_t row, int64_t start) {
    if (array->strides[1] != 1 || start + 2 * BLOCK > array->shape[1]) return;
    int size = array->type == FLOAT32 ? 4 : 8;
    const char *next = (const char *)array->data + (row * array->strides[0] + start + BLOCK) * size;
    for (int at = 0; at < BLOCK * size; at += 64) __builtin_prefetch(next + at, 0, 2);
}

INLINE void load(double *restrict values, const Argument *array, int64_t row, int64_t start, int n) {
    int64_t step = array->strides[1], first = row * array->strides[0] + start * step;
#define LOAD(type)                                                   \
    const type *from = (const type *)array->data + first;            \
    if (step == 1) for (int i = 0; i < n; i++) values[i] = from[i];  \
    else for (int i = 0; i < n; i++) values[i] = from[i * step];
    if (array->type == FLOAT32) { LOAD(float) } else { LOAD(double) }
    prefetch(array, row, start);
}

INLINE double error(double difference, bool squared) { return squared ? difference * difference : fabs(difference); }

/* |preds - target| or its square, rounded as in float64. */
INLINE void load_errors(double *restrict errors, const Argument *pair, bool squared, int64_t row, int64_t start, int n) {
    if (pair[0].type == FLOAT32 && pair[1].type == FLOAT32 && pair[0].strides[1] == 1 && pair[1].strides[1] == 1) {
        const float *preds = (const float *)pair[0].data + row * pair[0].strides[0] + start;
        const float *target = (const float *)pair[1].data + row * pair[1].strides[0] + start;
        for (int i = 0; i < n; i++) errors[i] = error((double)preds[i] - target[i], squared);
        for (int i = 0; i < 2; i++) prefetch(&pair[i], row, start);
    } else {
        _Alignas(64) double target[BLOCK];
        load(errors, &pair[0], row, start, n);
        load(target, &pair[1], row, start, n);
        for (int i = 0; i < n; i++) errors[i] = error(errors[i] - target[i], squared);
    }
}

INLINE int bound_of(const double *values, int n) {
    int32_t largest = 0;
    for (int i = 0; i < n; i++) {
        int32_t upper_half = bits_of(values[i]) >> 32 & INT32_MAX;
        largest = upper_half > largest ? upper_half : largest;
    }
    return (largest >> 20) - 1022;
}

/* Nothing that comes from float32 is tiny, not even the square of a difference. */
INLINE void measure(Block *block, int n, bool from_float32) {
    uint64_t tiny = 0, smallest = (uint64_t)(1023 - EXTREME) << 52;
    for (int i = 0; i < (from_float32 ? 0 : n); i++) {
        uint64_t size = bits_of(block->values[i]) & INT64_MAX;
        tiny |= (size - smallest) & -size;  /* the top bit says that 0 < size < smallest */
    }
    block->bound = bound_of(block->values, n);
    block->is_extreme = tiny >> 63 || block->bound > EXTREME;
}

INLINE void load_block(Block *block, const Argument *array, int64_t row, int64_t start, int n) {
    load(block->values, array, row, start, n);
    block->is_narrow = array->type == FLOAT32;
    measure(block, n, block->is_narrow);
}

/* Returns their sum, or -1 if one is out of range. */
INLINE int64_t load_repeats(Block *block, const Argument *repeats, int64_t row, int64_t start, int n) {
    const int64_t *from = (const int64_t *)repeats->data + row * repeats->strides[0] + start * repeats->strides[1];
    uint64_t sum = 0, all_bits = 0;
    for (int i = 0; i < n; i++) {
        uint64_t times = from[i * repeats->strides[1]];
        block->values[i] = (int32_t)times;
        sum += times;
        all_bits |= times;
    }
    return all_bits >> REPEAT_BITS ? -1 : (int64_t)sum;
}

/* A block at a time. */

/* Adds two digits of each values[i] * factors[i], and leaves the rest. Returns whether any rest is not 0. */
INLINE bool add_two_digits(Total total, const double *values, const double *factors, double *rest, int n, int bound) {
    bound = bound < -970 ? -970 : bound;
    /* 1.5 * 2**(bound + 1), whose last bit weighs 2**(bound - 51); and the same for what that leaves. */
    uint64_t high_bits = (uint64_t)(bound + 1024) << 52 | 1ull << 51, low_bits = high_bits - (52ull << 52);
    double high_shift = from_bits(high_bits), low_shift = from_bits(low_bits);
    uint64_t sums[2] = {-n * high_bits, -n * low_bits}, rest_bits = 0;
    for (int i = 0; i < n; i++) {
        double value = factors ? values[i] * factors[i] : values[i], high = value + high_shift;
        value -= high - high_shift;
        double low = value + low_shift;
        rest[i] = value -= low - low_shift;
        sums[0] += bits_of(high);
        sums[1] += bits_of(low);
        rest_bits |= bits_of(value);
    }
    for (int i = 0; i < 2; i++) {
        int64_t sign = 1 - 2 * (int64_t)(sums[i] >> 63);
        deposit(total, sign, sign * sums[i], bound - 51 - 52 * i);
    }
    return rest_bits << 1;
}

/* Adds the values, or their products with `factors`, which must be exact. None is larger in size than 2**bound. */
INLINE void add_exactly(Total total, const double *values, const double *factors, int n, int bound) {
    _Alignas(64) double rest[BLOCK];
    bool more = factors ? add_two_digits(total, values, factors, rest, n, bound)  /* a loop for each case */
                        : add_two_digits(total, values, NULL, rest, n, bound);
    while (more) more = add_two_digits(total, rest, NULL, rest, n, bound_of(rest, n));
}

/* The upper 26 bits, rounded so that the remainder has no more (Veltkamp's splitting). */
INLINE double upper_part(double value) {
    double scaled = value * (0x1p27 + 1);
    return scaled - (scaled - value);
}

/* a * b is products + errors, exactly. Without a fused multiply-add, this is Dekker's product. */
INLINE void multiply(const double *a, const double *b, double *restrict products, double *restrict errors, int n, Level level) {
#if defined(FP_FAST_FMA) || defined(__ARM_FEATURE_FMA)
    bool has_fma = true;
#else
    bool has_fma = level >= AVX2;
#endif
    for (int i = 0; i < n; i++) {
        double product = products[i] = a[i] * b[i];
        double a1 = upper_part(a[i]), a0 = a[i] - a1, b1 = upper_part(b[i]), b0 = b[i] - b1;
        errors[i] = has_fma ? __builtin_fma(a[i], b[i], -product) : a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0;
    }
}

/* Adds a * b, each element `repeats` times, which makes `count` addends. `b` and `repeats` may be NULL. */
INLINE void add_block(Total total, const Block *a, const Block *b, const Block *repeats, int64_t count, int n, Level level) {
    if (a->is_extreme || (b && b->is_extreme)) {
        for (int i = 0; i < n; i++) add_element(total, a->values[i], b ? &b->values[i] : NULL, repeats ? repeats->values[i] : 1);
        return;
    }
    total.counters[COUNT] += count;
    int bound = a->bound + (b ? b->bound : 0);
    bool is_exact = !b || (a->is_narrow && b->is_narrow);
    if (is_exact && !repeats) {
        add_exactly(total, a->values, b ? b->values : NULL, n, bound);
        return;
    }
    /* Each multiplication gives two parts: the products, and their errors, which are 53 bits smaller. */
    _Alignas(64) double parts[2][BLOCK], repeated[2][BLOCK];
    if (b) multiply(a->values, b->values, parts[0], parts[1], n, level);
    for (int part = 0; part < (is_exact ? 1 : 2); part++, bound -= 53) {
        const double *values = b ? parts[part] : a->values;
        if (repeats) multiply(values, repeats->values, repeated[0], repeated[1], n, level);
        for (int i = 0; i < (repeats ? 2 : 1); i++)
            add_exactly(total, repeats ? repeated[i] : values, NULL, n, repeats ? bound + REPEAT_BITS - 53 * i : bound);
    }
}

/* The functions. Each adds along the rows of its arrays to the totals of the same row, and leaves those carried. Their
 * outer loop is over the blocks, since the rows are often the columns of a batch, and then share their cache lines. */

INLINE int64_t add_sums(Call *call, Level level) {
    const Argument *totals = &call->arguments[0], *values = totals + 1, *cells = totals + 2, *repeats = totals + 3;
    if (totals->shape[2] != WIDTH || !totals->shape[1]) return fail(call, "`totals` has the wrong shape");
    Block block, times;
    for (int64_t start = 0, length = values->shape[1]; start < length; start += BLOCK) {
        for (int64_t row = 0; row < values->shape[0]; row++) {
            int n = block_size(start, length);
            int64_t count = repeats->type ? load_repeats(&times, repeats, row, start, n) : n;
            if (count < 0) return fail(call, "`repeats` is out of range");
            load_block(&block, values, row, start, n);
            if (!cells->type) add_block(total_at(totals, row, 0), &block, NULL, repeats->type ? &times : NULL, count, n, level);
            for (int i = 0; i < (cells->type ? n : 0); i++) {
                int64_t at = row * cells->strides[0] + (start + i) * cells->strides[1];
                int64_t cell = cells->type == INT64 ? ((int64_t *)cells->data)[at] : ((uint8_t *)cells->data)[at];
                if (cell < 0 || cell >= totals->shape[1]) return fail(call, "`cells` is out of range");
                add_element(total_at(totals, row, cell), block.values[i], NULL, repeats->type ? (int64_t)times.values[i] : 1);
            }
            carry_if_due(totals, row, start + n, length);
        }
    }
    return 0;
}
EXPORT(add_sums, {"totals", INT64 | OUTPUT, "rcw"}, {"values", FLOATS, "rn"},
       {"cells", BOOL | UINT8 | INT64 | STRIDED | OR_NONE, "rn"}, {"repeats", INT64 | STRIDED | OR_NONE, "rn"})

INLINE int64_t add_products(Call *call, Level level) {
    const Argument *totals = &call->arguments[0], *x = totals + 1, *y = totals + 2, *pairs = totals + 3, *repeats = totals + 4;
    if (totals->shape[2] != WIDE) return fail(call, "`totals` has the wrong shape");
    Block blocks[2], times;
    const Block *factors[FACTORS] = {[X] = &blocks[0], [Y] = y->type ? &blocks[1] : NULL};  /* NULL stands for ones */
    for (int64_t start = 0, length = x->shape[1]; start < length; start += BLOCK) {
        for (int64_t row = 0; row < x->shape[0]; row++) {
            int n = block_size(start, length);
            int64_t count = repeats->type ? load_repeats(&times, repeats, row, start, n) : n;
            if (count < 0) return fail(call, "`repeats` is out of range");
            for (int i = 0; i < (y->type ? 2 : 1); i++) load_block(&blocks[i], x + i, row, start, n);
            for (int64_t cell = 0; cell < totals->shape[1]; cell++) {
                uint8_t first = ((uint8_t *)pairs->data)[2 * cell], second = ((uint8_t *)pairs->data)[2 * cell + 1];
                if (first >= FACTORS || second >= FACTORS) return fail(call, "`pairs` is out of range");
                const Block *a = factors[first], *b = factors[second];
                Total total = total_at(totals, row, cell);
                if (a || b) {
                    add_block(total, a ? a : b, a ? b : NULL, repeats->type ? &times : NULL, count, n, level);
                } else {
                    deposit(total, 1, count, 0);
                    total.counters[COUNT] += count;
                }
            }
            carry_if_due(totals, row, start + n, length);
        }
    }
    return 0;
}
EXPORT(add_products, {"totals", INT64 | OUTPUT, "rcw"}, {"x", FLOATS, "rn"}, {"y", FLOATS | OR_NONE, "rn"},
       {"pairs", UINT8, "c2"}, {"repeats", INT64 | STRIDED | OR_NONE, "rn"})

INLINE int64_t add_errors(Call *call, Level level) {
    const Argument *totals = &call->arguments[0], *pair = totals + 1;
    if (totals->shape[2] != WIDTH || !totals->shape[1]) return fail(call, "`totals` has the wrong shape");
    Block block;
    for (int64_t start = 0, length = pair->shape[1]; start < length; start += BLOCK) {
        for (int64_t row = 0; row < pair->shape[0]; row++) {
            int n = block_size(start, length);
            load_errors(block.values, pair, call->arguments[3].integer, row, start, n);
            measure(&block, n, pair[0].type == FLOAT32 && pair[1].type == FLOAT32);
            add_block(total_at(totals, row, 0), &block, NULL, NULL, n, n, level);
            carry_if_due(totals, row, start + n, length);
        }
    }
    return 0;
}
EXPORT(add_errors, {"totals", INT64 | OUTPUT, "rcw"}, {"preds", FLOATS, "rn"}, {"target", FLOATS, "rn"}, {"squared", INTEGER})

INLINE int64_t write_errors(Call *call, Level level) {
    const Argument *errors = &call->arguments[0];
    for (int64_t start = 0, length = errors->shape[1]; start < length; start += BLOCK)
        load_errors((double *)errors->data + start, errors + 1, call->arguments[3].integer, 0, start, block_size(start, length));
    return 0;
}
EXPORT(write_errors, {"errors", FLOAT64 | OUTPUT, "1n"}, {"preds", FLOATS, "1n"}, {"target", FLOATS, "1n"}, {"squared", INTEGER})
