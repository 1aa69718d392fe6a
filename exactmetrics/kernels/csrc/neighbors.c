/* The inner loops of a nearest-neighbour search. kernels/neighbors.py has the same functions in NumPy, and describes them. */
#include <math.h>
#include <stdlib.h>

#include "extension.h"

#if X86
#include <immintrin.h>
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)

/* Sums of rows */

INLINE void add_to(double *restrict sums, const double *restrict terms, int64_t count) {
    for (int64_t k = 0; k < count; k++) sums[k] += terms[k];
}

/* Adds the right half of the terms to the left half until one remains, as `row_sums` does. */
INLINE double fold(double *terms, int64_t width) {
    for (; width > 1; width -= width / 2) {
        if (width == 16) {  /* the usual end, which then stays in registers */
            double t[8];
            for (int k = 0; k < 8; k++) t[k] = terms[k] + terms[k + 8];
            return ((t[0] + t[4]) + (t[2] + t[6])) + ((t[1] + t[5]) + (t[3] + t[7]));
        }
        add_to(terms, terms + width - width / 2, width / 2);
    }
    return terms[0];
}

/* Sets `sum` to the folded sum of `TERM(k)` for k below `width`. The first halving needs no pass of its own. */
#define SUM(sum, TERM, width, scratch)                                        \
    do {                                                                      \
        int64_t half = (width) / 2, rest = (width) - half;                    \
        (scratch)[rest - 1] = TERM(rest - 1);                                 \
        for (int64_t k = 0; k < half; k++) (scratch)[k] = TERM(k) + TERM(k + rest); \
        (sum) = fold(scratch, rest);                                          \
    } while (0)

INLINE double *doubles(int64_t count) { return aligned_alloc(64, (count / 8 + 1) * 64); }

INLINE bool within(const Argument *numbers, int64_t end) {
    bool outside = false;
    for (int64_t k = 0; k < numbers->shape[0]; k++) outside |= ((const uint64_t *)numbers->data)[k] >= (uint64_t)end;
    return !outside;
}

INLINE double element(const void *row, bool wide, int64_t k) { return wide ? ((const double *)row)[k] : ((const float *)row)[k]; }

INLINE const char *row_of(const Argument *matrix, bool wide, int64_t row) {
    return (const char *)matrix->data + row * matrix->shape[1] * (wide ? 8 : 4);
}

INLINE void prefetch_row(const Argument *matrix, bool wide, int64_t row) {
    for (int64_t at = 0; at < MIN(matrix->shape[1] * (wide ? 8 : 4), 1024); at += 64) __builtin_prefetch(row_of(matrix, wide, row) + at);
}

INLINE void sum_pairs(const Argument *arguments, bool wide, bool differences, double *restrict scratch) {
    const Argument *left = &arguments[1], *right = &arguments[3];
    const int64_t *i = arguments[2].data, *j = arguments[4].data, count = arguments[0].shape[0];
    for (int64_t pair = 0; pair < count; pair++) {
        if (pair + 2 < count) {
            if (i[pair + 2] != i[pair + 1]) prefetch_row(left, wide, i[pair + 2]);
            prefetch_row(right, wide, j[pair + 2]);
        }
        const char *a = row_of(left, wide, i[pair]), *b = row_of(right, wide, j[pair]);
#define DIFFERENCE(k) (element(a, wide, k) - element(b, wide, k))
#define OF_PAIR(k) (differences ? DIFFERENCE(k) * DIFFERENCE(k) : element(a, wide, k) * element(b, wide, k))
        SUM(((double *)arguments[0].data)[pair], OF_PAIR, left->shape[1], scratch);
    }
}

INLINE int64_t pair_sums(Call *call, Level level) {
    const Argument *arguments = call->arguments, *left = &arguments[1], *right = &arguments[3];
    if (left->type != right->type || !left->shape[1]) return fail(call, "the rows must have one dtype, and an element");
    if (!within(&arguments[2], left->shape[0]) || !within(&arguments[4], right->shape[0])) return fail(call, "no such row");
    double *scratch = doubles(left->shape[1]);
    if (!scratch) return fail(call, "out of memory");
    /* Constant flags give each case a loop of its own. */
    if (left->type == FLOAT64) arguments[5].integer ? sum_pairs(arguments, true, true, scratch) : sum_pairs(arguments, true, false, scratch);
    else arguments[5].integer ? sum_pairs(arguments, false, true, scratch) : sum_pairs(arguments, false, false, scratch);
    free(scratch);
    return 0;
}
EXPORT(pair_sums, {"sums", FLOAT64 | OUTPUT, "p"}, {"left", FLOAT32 | FLOAT64, "md"}, {"i", INT64, "p"},
       {"right", FLOAT32 | FLOAT64, "nd"}, {"j", INT64, "p"}, {"differences", INTEGER})

/* The sums of all pairs. Each vector lane follows one right row, so `fold` becomes additions of whole vectors. */

enum { SIDE_BY_SIDE = 16 };
typedef double Lanes[SIDE_BY_SIDE];

INLINE void sum_panel(Lanes *restrict sums, const double *restrict row, const Lanes *restrict panel, int64_t width, bool differences) {
#define OF_LANE(k) (differences ? (row[k] - panel[k][lane]) * (row[k] - panel[k][lane]) : row[k] * panel[k][lane])
    const int64_t half = width / 2, rest = width - half;
    for (int lane = 0; lane < SIDE_BY_SIDE; lane++) sums[rest - 1][lane] = OF_LANE(rest - 1);
    for (int64_t k = 0; k < half; k++)
        _Pragma("GCC unroll 1") for (int lane = 0; lane < SIDE_BY_SIDE; lane++) sums[k][lane] = OF_LANE(k) + OF_LANE(k + rest);
    for (width = rest; width > 1; width -= width / 2) add_to(sums[0], sums[width - width / 2], width / 2 * SIDE_BY_SIDE);
}

INLINE int64_t all_pair_sums(Call *call, Level level) {
    const Argument *arguments = call->arguments;
    const double *left = arguments[1].data, *right = arguments[2].data;
    const int64_t rows = arguments[1].shape[0], columns = arguments[2].shape[0], width = arguments[1].shape[1];
    if (!width) return fail(call, "the rows must have an element");
    Lanes *panel = (Lanes *)doubles(2 * width * SIDE_BY_SIDE);
    if (!panel) return fail(call, "out of memory");
    Lanes *sums = panel + width;
    for (int64_t first = 0; first < columns; first += SIDE_BY_SIDE) {
        const int count = MIN(SIDE_BY_SIDE, columns - first);
        for (int lane = 0; lane < SIDE_BY_SIDE; lane++)
            for (int64_t k = 0; k < width; k++) panel[k][lane] = lane < count ? right[(first + lane) * width + k] : 0;
        for (int64_t row = 0; row < rows; row++) {
            arguments[3].integer ? sum_panel(sums, left + row * width, panel, width, true) : sum_panel(sums, left + row * width, panel, width, false);
            double *out = (double *)arguments[0].data + row * columns + first;
            count == SIDE_BY_SIDE ? memcpy(out, sums, sizeof *sums) : memcpy(out, sums, count * sizeof *out);
        }
    }
    free(panel);
    return 0;
}
EXPORT(all_pair_sums, {"sums", FLOAT64 | OUTPUT, "mn"}, {"left", FLOAT64, "md"}, {"right", FLOAT64, "nd"}, {"differences", INTEGER})

INLINE int64_t cosine_keys(Call *call, Level level) {
    const Argument *arguments = call->arguments;
    const double *left = arguments[1].data, *restrict right = arguments[2].data, near = arguments[3].real;
    const int64_t columns = arguments[0].shape[1];
    for (int64_t row = 0; row < arguments[0].shape[0]; row++) {
        double *restrict values = (double *)arguments[0].data + row * columns;
        for (int64_t k = 0; k < columns; k++) {
            double key = copysign(sqrt(values[k] * values[k] / (left[row] * right[k])), values[k]) * -2 + 2;
            values[k] = key < near ? NAN : key;
        }
    }
    return 0;
}
EXPORT(cosine_keys, {"products", FLOAT64 | OUTPUT, "mn"}, {"left", FLOAT64, "m"}, {"right", FLOAT64, "n"}, {"near", REAL})

/* Quantizing */

INLINE void quantize_row(const Argument *arguments, double *restrict point, double *restrict scratch, int8_t *restrict codes, double *sizes) {
    const int64_t dim = arguments[2].shape[1];
    const double *centre = arguments[5].data, *axis = arguments[7].data, zoom = arguments[6].real;
#define SQUARE(k) (point[k] * point[k])
    double length = 1;
    if (arguments[4].integer) SUM(length, SQUARE, dim, scratch);
    double factor = length == 0 ? 1 : 1 / sqrt(length), largest;
    for (int64_t k = 0; k < dim; k++) point[k] = (point[k] * factor - centre[k]) * zoom;
#define ALONG(k) (point[k] * axis[k])
    sizes[3] = 0;
    if (axis) SUM(sizes[3], ALONG, dim, scratch);
    const int64_t *outlying = arguments[9].data;
    for (int64_t k = 0; k < arguments[9].shape[0]; k++) sizes[5 + k] = point[outlying[k]], point[outlying[k]] = 0;
    int64_t most = 0;  /* floats without a sign order as their bits do, and a maximum of integers is vectorized */
    for (int64_t k = 0; k < dim; k++) {
        int64_t bits;
        memcpy(&bits, &point[k], 8);
        most = MAX(most, bits & INT64_MAX);
    }
    memcpy(&largest, &most, 8);
    double step = sizes[0] = (float)MAX(largest / arguments[8].integer, 0x1p-60), inverse = 1 / step;
    SUM(sizes[1], SQUARE, dim, scratch);
    for (int64_t k = 0; k < dim; k++) {
        double code = rint(point[k] * inverse);
        codes[k] = (int32_t)code;
        point[k] -= code * step;
    }
    SUM(sizes[2], SQUARE, dim, scratch);
    sizes[4] = length == 0;
}

INLINE int64_t quantize(Call *call, Level level) {
    const Argument *arguments = call->arguments, *rows = &arguments[2];
    const int64_t *i = arguments[3].data, count = arguments[3].shape[0], dim = rows->shape[1], width = arguments[0].shape[1];
    if (!dim || width < dim || arguments[8].integer < 1 || arguments[8].integer > 127) return fail(call, "the codes do not fit");
    if (arguments[1].shape[1] != 5 + arguments[9].shape[0]) return fail(call, "the sizes do not fit");
    if (!within(&arguments[3], rows->shape[0]) || !within(&arguments[9], dim)) return fail(call, "no such row or column");
    double *point = doubles(2 * dim + 8);
    if (!point) return fail(call, "out of memory");
    bool wide = rows->type == FLOAT64;
    for (int64_t row = 0; row < count; row++) {
        if (row + 2 < count) prefetch_row(rows, wide, i[row + 2]);
        const char *values = row_of(rows, wide, i[row]);
        for (int64_t k = 0; k < dim; k++) point[k] = element(values, wide, k);
        int8_t *codes = (int8_t *)arguments[0].data + row * width;
        quantize_row(arguments, point, point + (dim + 7) / 8 * 8, codes, (double *)arguments[1].data + row * arguments[1].shape[1]);
        memset(codes + dim, 0, width - dim);
    }
    free(point);
    return 0;
}
EXPORT(quantize, {"codes", INT8 | OUTPUT, "nw"}, {"sizes", FLOAT64 | OUTPUT, "ns"}, {"rows", FLOAT32 | FLOAT64, "md"},
       {"i", INT64, "n"}, {"normalize", INTEGER}, {"centre", FLOAT64, "d"}, {"zoom", REAL}, {"axis", FLOAT64 | OR_NONE, "d"},
       {"top", INTEGER}, {"outlying", INT64, "o"})

/* Screening a tile. It is cut into patches of ROWS x COLUMNS pairs, whose sums fill the vector registers. */

enum { ROWS = 8, COLUMNS = 48, MOST_PANELS = 10, CACHED_BYTES = 1 << 18 };
enum { OFFSET, SCALE, ERROR, LENGTH, SLACK, OUTLYING, MOST_TERMS = OUTLYING + 8 };

typedef struct {
    const int8_t *codes;
    const float *terms;
    float *bounds, *highs;  /* `bounds` is NULL if these rows are not queries */
    int64_t *room, start, count, depth, term_count;
} Side;

/* Right rows, laid out for the instructions that multiply four unsigned bytes by four signed ones and add the products. */
typedef struct {
    uint8_t *codes;  /* [width / 4][COLUMNS][4], each with a bias that makes it positive */
    _Alignas(64) float terms[MOST_TERMS][COLUMNS], bounds[COLUMNS];
    int64_t start, count, term_count;
} Panel;

/* Left rows. */
typedef struct {
    const int8_t *codes[ROWS];
    int32_t first[ROWS];  /* what a sum starts from, so that the bias cancels */
    int64_t rows[ROWS];
    int count;
} Group;

typedef int32_t Sums[ROWS][COLUMNS];

typedef struct {
    int32_t *pairs;
    float *keys;
    int64_t count, capacity;
} Output;

INLINE int32_t four_codes(const int8_t *codes) {
    int32_t four;
    memcpy(&four, codes, 4);
    return four;
}

INLINE float spread(const float *terms, const Panel *panel, int column) {
    return terms[ERROR] * panel->terms[LENGTH][column] + terms[LENGTH] * panel->terms[ERROR][column];
}

INLINE float lower_bound(int32_t sum, const float *terms, const Panel *panel, int column) {
    float product = (float)sum * panel->terms[SCALE][column] * terms[SCALE];
    for (int term = OUTLYING; term < panel->term_count; term++) product += terms[term] * panel->terms[term][column];
    return terms[OFFSET] + panel->terms[OFFSET][column] - (product + spread(terms, panel, column));
}

#if X86
/* The sums of HEIGHT rows with VECTORS vectors of columns at a time. `add(sums, unsigned, signed)` takes in four products. */
#define MULTIPLY(Vector, repeat, add, HEIGHT, VECTORS)                                                       \
    const int lanes = sizeof(Vector) / 4;                                                                    \
    for (int top = 0; top < ROWS; top += HEIGHT)                                                             \
        for (int left = 0; left < COLUMNS; left += VECTORS * lanes) {                                        \
            Vector totals[HEIGHT][VECTORS];                                                                  \
            EACH(r, HEIGHT) EACH(v, VECTORS) totals[r][v] = repeat(group->first[top + r]);                   \
            for (int64_t k = 0; k < width; k += 4) {                                                         \
                const Vector *columns = (const Vector *)(panel->codes + k * COLUMNS + left * 4);             \
                EACH(r, HEIGHT) {                                                                            \
                    Vector row = repeat(four_codes(group->codes[top + r] + k));                              \
                    EACH(v, VECTORS) totals[r][v] = add(totals[r][v], columns[v], row);                      \
                }                                                                                            \
            }                                                                                                \
            EACH(r, HEIGHT) EACH(v, VECTORS) *(Vector *)&sums[top + r][left + v * lanes] = totals[r][v];     \
        }

/* `passing`, with the arithmetic of `lower_bound` on vectors. `at_most(a, b)` has a bit for each lane. */
#define PASSING(Vector, Integers, prefix, at_most)                                                                       \
    enum { LANES = sizeof(Vector) / 4, VECTORS = COLUMNS / LANES };                                                      \
    const Vector(*other)[VECTORS] = (const Vector(*)[VECTORS])panel->terms;                                              \
    Vector products[VECTORS];                                                                                            \
    EACH(v, VECTORS) products[v] = prefix##_cvtepi32_ps(((const Integers *)sums)[v]) * other[SCALE][v] * terms[SCALE];   \
    for (int term = OUTLYING; term < panel->term_count; term++) EACH(v, VECTORS) products[v] += terms[term] * other[term][v]; \
    uint64_t mask = 0;                                                                                                   \
    EACH(v, VECTORS) {                                                                                                   \
        Vector spreads = terms[ERROR] * other[LENGTH][v] + terms[LENGTH] * other[ERROR][v];                              \
        Vector limits = prefix##_max_ps(prefix##_set1_ps(bound), ((const Vector *)panel->bounds)[v]);                    \
        mask |= (uint64_t)at_most(terms[OFFSET] + other[OFFSET][v] - (products[v] + spreads), limits) << LANES * v;      \
    }                                                                                                                    \
    return mask;

#define AT_MOST_256(a, b) _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ))
#define AT_MOST_512(a, b) _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ)
#define ADD_256(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1)))
#define ADD_512(sums, a, b) _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1)))

TARGET_AVX2 static void multiply_avx2(Sums sums, const Group *group, const Panel *panel, int64_t width) {
    MULTIPLY(__m256i, _mm256_set1_epi32, ADD_256, 4, 2)
}

TARGET_AVX512 static void multiply_avx512(Sums sums, const Group *group, const Panel *panel, int64_t width) {
    MULTIPLY(__m512i, _mm512_set1_epi32, ADD_512, 4, 3)
}

TARGET_AVX512_VNNI static void multiply_vnni(Sums sums, const Group *group, const Panel *panel, int64_t width) {
    MULTIPLY(__m512i, _mm512_set1_epi32, _mm512_dpbusd_epi32, 8, 3)
}

TARGET_AVX2 static inline uint64_t passing_avx2(const int32_t *sums, const float *terms, float bound, const Panel *panel) {
    PASSING(__m256, __m256i, _mm256, AT_MOST_256)
}

TARGET_AVX512 static inline uint64_t passing_avx512(const int32_t *sums, const float *terms, float bound, const Panel *panel) {
    PASSING(__m512, __m512i, _mm512, AT_MOST_512)
}
#endif

INLINE void multiply(Sums sums, const Group *group, const Panel *panel, int64_t width, Level level) {
#if X86
    if (level >= AVX2) {
        (level == AVX2 ? multiply_avx2 : level == AVX512 ? multiply_avx512 : multiply_vnni)(sums, group, panel, width);
        return;
    }
#endif
    for (int r = 0; r < ROWS; r++)
        for (int column = 0; column < COLUMNS; column++) {
            int64_t sum = group->first[r];
            for (int64_t k = 0; k < width; k++) sum += group->codes[r][k] * panel->codes[k / 4 * 4 * COLUMNS + column * 4 + k % 4];
            sums[r][column] = sum;
        }
}

/* A bit for each column whose lower bound may be within the row's bound or its own. */
INLINE uint64_t passing(const int32_t *sums, const float *terms, float bound, const Panel *panel, Level level) {
#if X86
    if (level >= AVX512) return passing_avx512(sums, terms, bound, panel);
    if (level >= AVX2) return passing_avx2(sums, terms, bound, panel);
#endif
    return UINT64_MAX;
}

/* A query's bound, with minus infinity in place of NaN. */
INLINE float bound_of(const Side *side, int64_t row) { return side->bounds && side->bounds[row] > -INFINITY ? side->bounds[row] : -INFINITY; }

INLINE void pack(Panel *panel, const Side *side, int64_t start, int64_t width, int bias) {
    panel->start = start, panel->term_count = side->term_count;
    panel->count = MIN(COLUMNS, side->count - start);
    for (int column = 0; column < COLUMNS; column++) {
        int64_t row = start + MIN(column, panel->count - 1);
        for (int64_t k = 0; k < width; k += 4) memcpy(panel->codes + k * COLUMNS + column * 4, side->codes + row * width + k, 4);
        for (int term = 0; term < side->term_count; term++) panel->terms[term][column] = side->terms[row * side->term_count + term];
        panel->bounds[column] = bound_of(side, row);
    }
    uint8_t *codes = panel->codes;
    for (int64_t k = 0; k < width * COLUMNS; k++) codes[k] += bias;
}

/* Fills a group with the next rows from `row` on that are needed, and returns where it stopped. */
INLINE int64_t next_group(Group *group, const Side *side, int64_t row, bool all, int64_t width, int bias) {
    for (group->count = 0; group->count < ROWS && row < side->count; row++) {
        if (!all && bound_of(side, row) == -INFINITY) continue;
        const int8_t *codes = side->codes + row * width;
        int32_t sum = 0;
        for (int64_t k = 0; k < width; k++) sum += codes[k];
        for (int r = group->count++; r < ROWS; r++) group->codes[r] = codes, group->first[r] = -bias * sum, group->rows[r] = row;
    }
    return row;
}

/* Replaces the largest entry of a max-heap with a smaller value. */
static void replace_top(float *heap, int64_t size, float value) {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += heap[MIN(child + 1, size - 1)] > heap[child];
        if (heap[child] <= value) break;
        heap[at] = heap[child];
    }
    heap[at] = value;
}

/* Drops the pairs that are no longer within their query's bound. A negative query is `~row` of the right side. */
static void compact(Output *out, const Side *left, const Side *right) {
    int64_t kept = 0;
    for (int64_t k = 0; k < out->count; k++) {
        int32_t query = out->pairs[2 * k];
        bool wanted = out->keys[2 * k] <= *(query < 0 ? right->bounds + ~query : left->bounds + query);
        memmove(out->pairs + 2 * kept, out->pairs + 2 * k, 8);
        memmove(out->keys + 2 * kept, out->keys + 2 * k, 8);
        kept += wanted;
    }
    out->count = kept;
}

INLINE void record(Output *out, const Side *side, int64_t query, int32_t name, int32_t row, float low, float high) {
    if (--side->room[query] < 0 || out->count == out->capacity) {
        side->bounds[query] = NAN;
        return;
    }
    out->pairs[2 * out->count] = name, out->pairs[2 * out->count + 1] = row;
    out->keys[2 * out->count] = low, out->keys[2 * out->count + 1] = high;
    out->count++;
    float *highs = side->highs + query * side->depth;
    if (side->depth && high < highs[0]) {
        replace_top(highs, side->depth, high);
        side->bounds[query] = MIN(side->bounds[query], highs[0]);
    }
}

INLINE void screen_patch(Output *out, const Side *left, const Side *right, const Group *group, Panel *panel, int64_t width, Level level) {
    _Alignas(64) Sums sums;
    multiply(sums, group, panel, width, level);
    uint64_t masks[ROWS], rows = 0;
    for (int r = 0; r < ROWS; r++) {
        masks[r] = passing(sums[r], left->terms + group->rows[r] * left->term_count, bound_of(left, group->rows[r]), panel, level);
        masks[r] &= (1ull << panel->count) - 1;
        rows |= (uint64_t)(masks[r] != 0) << r;
    }
    for (rows &= (1u << group->count) - 1; rows; rows &= rows - 1) {
        int r = __builtin_ctzll(rows);
        int64_t i = group->rows[r];
        const float *terms = left->terms + i * left->term_count;
        for (uint64_t mask = masks[r]; mask; mask &= mask - 1) {
            int column = __builtin_ctzll(mask);
            int64_t j = panel->start + column;
            float low = lower_bound(sums[r][column], terms, panel, column);
            float high = low + (2 * spread(terms, panel, column) + (terms[SLACK] + panel->terms[SLACK][column]));
            if (low <= left->bounds[i]) record(out, left, i, i, right->start + j, low, high);
            if (right->bounds && low <= right->bounds[j]) {
                record(out, right, j, ~j, left->start + i, low, high);
                panel->bounds[column] = bound_of(right, j);
            }
        }
    }
}

INLINE Side side_of(const Argument *arguments) {
    return (Side){.codes = arguments[0].data, .terms = arguments[1].data, .start = arguments[2].integer, .bounds = arguments[3].data,
                  .highs = arguments[4].data, .room = arguments[5].data, .count = arguments[0].shape[0], .depth = arguments[4].shape[1],
                  .term_count = arguments[1].shape[1]};
}

INLINE int64_t screen_tile(Call *call, Level level) {
    const Argument *arguments = call->arguments;
    const Side left = side_of(arguments + 2), right = side_of(arguments + 8);
    const int64_t width = arguments[2].shape[1];
    const int bias = level == AVX2 || level == AVX512 ? 90 : 128;
    Output out = {arguments[0].data, arguments[1].data, 0, arguments[0].shape[0]};
    if (!width || width % 4 || width > 1 << 16) return fail(call, "the width must be a multiple of 4, up to 65,536");
    if (left.term_count < OUTLYING || left.term_count > MOST_TERMS) return fail(call, "a row must have 5 to 13 terms");
    if (left.start < 0 || right.start < 0 || left.start > INT32_MAX - left.count || right.start > INT32_MAX - right.count)
        return fail(call, "the numbers of the rows must fit an int32");
    if (right.bounds && (!arguments[12].type || !arguments[13].type)) return fail(call, "the right side lacks some of its limits");

    /* A few panels stay in the cache while all left rows pass them. */
    const int most = MAX(1, MIN(MOST_PANELS, CACHED_BYTES / (width * COLUMNS)));
    uint8_t *codes = aligned_alloc(64, most * width * COLUMNS);
    if (!codes) return fail(call, "out of memory");
    Panel panels[MOST_PANELS];
    Group group;
    for (int64_t column = 0, compacted = 0; column < right.count;) {
        int count = 0;
        for (; count < most && column < right.count; count++, column += COLUMNS) {
            panels[count].codes = codes + count * width * COLUMNS;
            pack(&panels[count], &right, column, width, bias);
        }
        for (int64_t row = 0; row = next_group(&group, &left, row, right.bounds, width, bias), group.count;) {
            for (int panel = 0; panel < count; panel++) screen_patch(&out, &left, &right, &group, &panels[panel], width, level);
            if (2 * out.count > out.capacity + compacted) compact(&out, &left, &right), compacted = out.count;
        }
    }
    free(codes);
    compact(&out, &left, &right);
    for (int32_t *query = out.pairs; query < out.pairs + 2 * out.count; query += 2) *query = *query < 0 ? right.start + ~*query : left.start + *query;
    return out.count;
}
EXPORT(screen_tile, {"pairs", INT32 | OUTPUT, "c2"}, {"keys", FLOAT32 | OUTPUT, "c2"},
       {"left codes", INT8, "mw"}, {"left terms", FLOAT32, "mt"}, {"left start", INTEGER},
       {"left bounds", FLOAT32 | OUTPUT, "m"}, {"left highs", FLOAT32 | OUTPUT, "mk"}, {"left room", INT64 | OUTPUT, "m"},
       {"right codes", INT8, "nw"}, {"right terms", FLOAT32, "nt"}, {"right start", INTEGER},
       {"right bounds", FLOAT32 | OUTPUT | OR_NONE, "n"}, {"right highs", FLOAT32 | OUTPUT | OR_NONE, "nk"},
       {"right room", INT64 | OUTPUT | OR_NONE, "n"})

/* Placing values among sorted levels. A table of evenly spaced buckets leaves few levels to compare a value with. */

enum { BATCH = 256, FEW_LEVELS = 12 };

typedef struct {
    double low, scale, last;
} Buckets;

/* It never falls as the value rises, so a level in an earlier bucket is lower, and one in a later bucket is higher. */
INLINE int32_t bucket(Buckets buckets, double value) {
    double at = (value - buckets.low) * buckets.scale;
    at = at > 0 ? at : 0;
    return at < buckets.last ? at : buckets.last;
}

#if X86
TARGET_AVX2 static inline int compare_avx2(const double *four, double low, double high) {
    __m256d levels = _mm256_loadu_pd(four);
    return _mm256_movemask_pd(_mm256_cmp_pd(levels, _mm256_set1_pd(high), _CMP_LE_OQ)) << 4 |
           _mm256_movemask_pd(_mm256_cmp_pd(levels, _mm256_set1_pd(low), _CMP_LT_OQ));
}
#endif

/* Of four ascending levels, how many after the first are below `low`. Negative unless the next is above `high`. */
INLINE int levels_passed(const double *four, double low, double high, Level level) {
    static const int8_t PASSED[256] = {[0x11] = 1, [0x33] = 2, [0x77] = 3};
    int flags = 0;
#if X86
    if (level >= AVX2) return PASSED[compare_avx2(four, low, high)] - 1;
#endif
    for (int k = 0; k < 4; k++) flags |= (four[k] <= high) << (k + 4) | (four[k] < low) << k;
    return PASSED[flags] - 1;
}

/* It reads eight places before it writes a count, since some processors let no load pass a store whose address is unknown. */
INLINE void tally(int32_t *counts, const int32_t *places, int64_t count) {
    int64_t k = 0;
    for (; k + 8 <= count; k += 8) {
        int32_t eight[8];
        EACH(n, 8) eight[n] = places[k + n];
        EACH(n, 8) counts[eight[n]]++;
    }
    for (; k < count; k++) counts[places[k]]++;
}

/* Moves each place past those of the next `sizes` levels that are below its value, or equal with a cut that is not above
 * its column. The bisections take their steps in turns, so that the processor can overlap them. */
INLINE void bisect(int32_t *restrict places, int32_t *restrict sizes, const double *values, const int64_t *columns, int count,
                   const double *levels, const int64_t *cuts) {
    for (int32_t left = 1; left;) {
        left = 0;
        for (int k = 0; k < count; k++) {
            int32_t half = sizes[k] / 2, at = sizes[k] ? places[k] + half : 0;
            int32_t passed = cuts ? (levels[at] < values[k]) | ((levels[at] == values[k]) & (cuts[at] <= columns[k])) : levels[at] <= values[k];
            places[k] += -passed & (sizes[k] - half);
            left |= sizes[k] = half;
        }
    }
}

/* Among few levels, a pass over the values for each is faster than the table. A value that is NaN passes no level.
 * Returns whether a value may be in doubt. */
INLINE bool count_in_passes(int32_t *counts, const double *values, int64_t batch, int64_t counted, double slack, const double *levels,
                            const int64_t *cuts, int64_t size, int64_t first) {
    int64_t close = 0;
    for (int64_t place = 0; place < size; place++) {
        const double level = levels[place];
        int64_t passed = 0, cut = cuts ? MIN(MAX(cuts[place], first), first + batch) - first : 0;
        for (int64_t k = 0; k < cut; k++) passed += level < values[k];
        for (int64_t k = cut; k < batch; k++) passed += level <= values[k] + slack;
        if (!cuts) {
            close += passed;
            for (int64_t k = 0; k < batch; k++) close -= level < values[k];
        }
        counts[place] += counted - passed, counted = passed;
    }
    counts[size] += counted;
    return close;
}

INLINE int64_t place_values(Call *call, Level level) {
    const Argument *arguments = call->arguments, *values = &arguments[2], *skip = &arguments[3];
    const int64_t size = arguments[5].shape[1], columns = values->shape[1], most = arguments[1].shape[0];
    if (arguments[0].shape[1] != size + 1 || size > 1 << 28 || columns > INT32_MAX) return fail(call, "there must be one more place than levels");
    const int64_t count = 3 + MIN(4 * size + 256, columns);  /* the last is for values beyond all levels */
    int32_t *starts = malloc((count + size + 10) * sizeof *starts);  /* for each bucket, the levels in those before it */
    double *padded = doubles(size + 4);
    int64_t *doubts = arguments[1].data, doubtful = 0;
    for (int64_t row = 0; starts && padded && row < values->shape[0]; row++) {
        int32_t *counts = starts + count + 1, finite = size;  /* eight more take the values that are not counted at once */
        const int64_t *cuts = arguments[6].type ? (const int64_t *)arguments[6].data + row * size : NULL;
        const double slack = ((const double *)arguments[4].data)[row];
        double *levels = memcpy(padded + 1, (const double *)arguments[5].data + row * size, size * sizeof *levels);
        levels[-1] = -INFINITY, levels[size] = levels[size + 1] = levels[size + 2] = NAN;
        while (finite && levels[finite - 1] == INFINITY) finite--;
        Buckets buckets = {levels[0], (count - 2) / (levels[finite - 1] - levels[0]), count - 1};
        if (!(buckets.scale > 0 && buckets.scale < INFINITY)) buckets.scale = 0;
        memset(starts, 0, (count + size + 10) * sizeof *starts);
        for (int64_t k = 0; k < finite; k++) starts[bucket(buckets, levels[k]) + 1]++;
        for (int64_t k = 0, sum = 0; k <= count; k++) starts[k] = sum += starts[k];

        for (int64_t first = 0; first < columns; first += BATCH) {
            const int64_t batch = MIN(BATCH, columns - first), at = row * columns + first;
            const uint8_t *skipped = (const uint8_t *)skip->data + at;
            double lows[BATCH], highs[BATCH];
            int32_t homes[BATCH], places[BATCH], sizes[BATCH], hard_ones = 0;
            int64_t hard[BATCH];
            for (int64_t k = 0; k < batch; k++) lows[k] = element(values->data, values->type == FLOAT64, at + k);
            if (size <= FEW_LEVELS && level >= AVX2) {
                int64_t counted = batch;
                for (int64_t k = 0; k < batch; k++) lows[k] = skipped[k] ? NAN : lows[k], counted -= skipped[k] != 0;
                if (!count_in_passes(counts, lows, batch, counted, slack, levels, cuts, size, first)) continue;
                for (int64_t k = 0; k < batch; k++) {
                    int64_t place = 0;
                    for (int64_t at = 0; at < size; at++) place += levels[at] <= lows[k] + slack;
                    if (levels[place - 1] >= lows[k] && doubtful++ < most) *doubts++ = row, *doubts++ = first + k, *doubts++ = place;
                }
                continue;
            }
            for (int64_t k = 0; k < batch; k++) highs[k] = lows[k] + slack, homes[k] = bucket(buckets, highs[k]);
            uint8_t unsure[BATCH] = {0};
            for (int64_t k = 0; k < batch; k++) {
                int32_t start = starts[homes[k]], passed = levels_passed(levels + start - 1, lows[k], highs[k], level);
                places[k] = (start + passed) | (passed >> 31);
            }
            for (int64_t k = 0; k < batch; k++) {
                unsure[k] = (places[k] < 0) & !skipped[k];
                places[k] = (places[k] < 0) | skipped[k] ? size + 1 + k % 8 : places[k];
            }
            tally(counts, places, batch);
            for (int64_t k = 0; k < batch; k += 8) {
                uint64_t flags = 0;
                EACH(n, 8) flags |= (uint64_t)unsure[k + n] << 8 * n;
                for (; flags; flags &= flags - 1) hard[hard_ones++] = k + __builtin_ctzll(flags) / 8;
            }
            for (int h = 0; h < hard_ones; h++) {
                const int32_t *home = starts + homes[hard[h]];
                places[h] = home[0], sizes[h] = home[1] - home[0], highs[h] = lows[hard[h]] + slack, hard[h] += first;
            }
            cuts ? bisect(places, sizes, highs, hard, hard_ones, levels, cuts) : bisect(places, sizes, highs, hard, hard_ones, levels, NULL);
            tally(counts, places, hard_ones);
            for (int h = 0; h < hard_ones; h++) {
                if (!cuts && levels[places[h] - 1] >= lows[hard[h] - first] && doubtful++ < most)
                    *doubts++ = row, *doubts++ = hard[h], *doubts++ = places[h];
            }
        }
        for (int64_t k = 0; k <= size; k++) ((int64_t *)arguments[0].data)[row * (size + 1) + k] = counts[k];
    }
    bool failed = !starts || !padded;
    free(starts), free(padded);
    return failed ? fail(call, "out of memory") : doubtful;
}
EXPORT(place_values, {"counts", INT64 | OUTPUT, "qp"}, {"doubts", INT64 | OUTPUT, "c3"}, {"values", FLOAT32 | FLOAT64, "qn"},
       {"skip", BOOL, "qn"}, {"slack", FLOAT64, "q"}, {"levels", FLOAT64, "qm"}, {"cuts", INT64 | OR_NONE, "qm"})
