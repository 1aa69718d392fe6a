/* All that a compiled function needs. It is plain C and sees nothing of Python:
 *
 *     INLINE int64_t add_rows(Call *call, Level level) {
 *         const Argument *sums = &call->arguments[0], *rows = &call->arguments[1];
 *         ...
 *     }
 *     EXPORT(add_rows, {"sums", INT64 | OUTPUT, "r"}, {"rows", INT32 | INT64, "rn"})
 *
 * module.c checks the arguments against that declaration, releases the GIL, and returns the function's result as an int.
 * The function itself must check whatever the declaration cannot say: integers, and each index that it reads from an array.
 */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || (FLT_EVAL_METHOD != 0 && FLT_EVAL_METHOD != 16)
#error "Every float operation must round once, to its own type, as IEEE 754 says."
#endif

enum { MOST_ARGUMENTS = 16, MOST_AXES = 4 };

/* What a parameter accepts. Join them with |. */
enum {
    /* An array of one of these types. It is aligned, and in C order unless it is STRIDED. */
    BOOL = 1 << 0,
    INT8 = 1 << 1, INT16 = 1 << 2, INT32 = 1 << 3, INT64 = 1 << 4,
    UINT8 = 1 << 5, UINT16 = 1 << 6, UINT32 = 1 << 7, UINT64 = 1 << 8,
    FLOAT32 = 1 << 9, FLOAT64 = 1 << 10,
    OUTPUT = 1 << 11,   /* it is writable, and overlaps no other argument */
    STRIDED = 1 << 12,  /* it may have any strides */
    OR_NONE = 1 << 13,  /* it may be None, and then its `type` is 0 */
    /* A Python number. */
    INTEGER = 1 << 14, REAL = 1 << 15,
};

typedef struct {
    const char *name;
    int accepts;
    const char *axes;  /* of an array, a character for each: a digit is that size, and equal letters are equal sizes */
} Parameter;

typedef struct {
    int type;
    void *data;
    int64_t shape[MOST_AXES], strides[MOST_AXES];  /* strides count elements, not bytes */
    int64_t integer;
    double real;
} Argument;

typedef struct {
    Argument arguments[MOST_ARGUMENTS];
    const char *error;
} Call;

/* `return fail(call, "...")` raises a ValueError. */
static inline int64_t fail(Call *call, const char *message) {
    call->error = message;
    return 0;
}

/* Sets of vector instructions. Each includes those before it. */
typedef enum { PORTABLE, AVX2, AVX512, AVX512_VNNI, LEVELS } Level;

/* EXPORT compiles a function once for each level, with `level` as a constant, so the compiler vectorizes its loops and those
 * of its INLINE helpers for that level. Put intrinsics under `#if X86`, in a `TARGET_AVX512 static` function that is called
 * `if (level >= AVX512)`. */
#define INLINE static inline __attribute__((always_inline))

#ifdef __x86_64__
#define X86 1
#define TARGET_AVX2 __attribute__((target("avx2,fma")))
#define TARGET_AVX512 __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#define TARGET_AVX512_VNNI __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#define VERSIONS(name)                                                                           \
    static int64_t name##_at_0(Call *call) { return name(call, PORTABLE); }                      \
    TARGET_AVX2 static int64_t name##_at_1(Call *call) { return name(call, AVX2); }              \
    TARGET_AVX512 static int64_t name##_at_2(Call *call) { return name(call, AVX512); }          \
    TARGET_AVX512_VNNI static int64_t name##_at_3(Call *call) { return name(call, AVX512_VNNI); }
#define BY_LEVEL(name) {name##_at_0, name##_at_1, name##_at_2, name##_at_3}
#else
#define X86 0
#define VERSIONS(name) static int64_t name##_at_0(Call *call) { return name(call, PORTABLE); }
#define BY_LEVEL(name) {name##_at_0}
#endif

typedef struct Function {
    const char *name;
    int64_t (*versions[LEVELS])(Call *);
    Parameter parameters[MOST_ARGUMENTS + 1];  /* ends at the first without a name */
    struct Function *next;
} Function;

extern Function *exported;  /* a list, which each function joins when the library is loaded */

#define EXPORT(name, ...)                                                     \
    VERSIONS(name)                                                            \
    __attribute__((constructor)) static void name##_export(void) {            \
        static Function function = {#name, BY_LEVEL(name), {__VA_ARGS__}, 0}; \
        function.next = exported;                                             \
        exported = &function;                                                 \
    }
