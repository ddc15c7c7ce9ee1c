/* Vectors as wide as the CPU's. Their numbers are floats, unless a kernel defines BYTES as 8. */
#pragma once
#include <stdint.h>

#ifndef BYTES
#define BYTES 4
#endif
#if BYTES == 4
typedef float Real;
#else
typedef double Real;
#endif

#if defined(__AVX512F__)
#define LANES (64 / BYTES)
#elif defined(__AVX__)
#define LANES (32 / BYTES)
#else
#define LANES (16 / BYTES)
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define VECTOR(pointer) (*(Vector *)(pointer))

typedef int64_t Int;
typedef Real Vector __attribute__((vector_size(BYTES * LANES), aligned(BYTES)));
typedef Real Short __attribute__((vector_size(16), aligned(BYTES), may_alias));
enum { SHORT_LANES = 16 / BYTES };

INLINE Vector all(Real x) { return x - (Vector){0}; }

/* to += share * from, for any count. */
INLINE void add_scaled(Real *to, Real share, const Real *from, Int count) {
    Int j = 0;
    for (; j + LANES <= count; j += LANES) VECTOR(to + j) += share * VECTOR(from + j);
    for (; j < count; j++) to[j] += share * from[j];
}

/* For a count that is a multiple of LANES. */
INLINE Real dot(const Real *a, const Real *b, Int count) {
    Vector terms = {0};
    for (Int j = 0; j < count; j += LANES) terms += VECTOR(a + j) * VECTOR(b + j);
    Short *shorts = (Short *)&terms, sums = shorts[0];
    for (int k = 1; k < sizeof terms / sizeof sums; k++) sums += shorts[k];
    Real sum = sums[0];
    for (int k = 1; k < SHORT_LANES; k++) sum += sums[k];
    return sum;
}
