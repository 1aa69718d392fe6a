/* Arrays of scores: float32 or, if `wide`, float64. With `wide` as a constant, an INLINE function is compiled for each. */
#pragma once

#include <math.h>

#include "extension.h"

#if X86
#include <immintrin.h>
#endif

enum { FLOATS = FLOAT32 | FLOAT64 };

/* `function(call, level, wide)`, for the dtype that the first two arguments must share. */
#define BY_DTYPE(function)                                                                         \
    (call->arguments[0].type != call->arguments[1].type ? fail(call, "the arrays differ in dtype") \
     : call->arguments[0].type == FLOAT64               ? function(call, level, true)              \
                                                        : function(call, level, false))

INLINE void *from(const void *scores, int64_t i, bool wide) { return (char *)scores + i * (wide ? 8 : 4); }

INLINE double load(const void *scores, int64_t i, bool wide) {
    return wide ? ((const double *)scores)[i] : ((const float *)scores)[i];
}

INLINE void store(void *scores, int64_t i, double score, bool wide) {
    if (wide) ((double *)scores)[i] = score;
    else ((float *)scores)[i] = score;
}

/* Asks for the memory so many bytes from an address, which may lie outside the array. */
INLINE void prefetch(const void *address, int64_t bytes) { __builtin_prefetch((const void *)((uintptr_t)address + bytes)); }

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
