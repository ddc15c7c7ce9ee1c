/* Functions of vectors of floats. Each keeps a NaN, and ends in exact zeros where its tail would
 * make products subnormal, which slows a CPU many times over.
 */
#pragma once
#include "vectors.h"

typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

/* A function's value, with its first two derivatives. */
typedef struct { Vector value, slope, bend; } Jet;

#define LOG2_E 1.44269504f
#define ROUNDER 0x1.8p23f /* adding it leaves the nearest whole number in the lowest bits */

INLINE Vector where(Mask mask, Vector a, Vector b) {
    return (Vector)((mask & (Mask)a) | (~mask & (Mask)b));
}

INLINE Vector zero_where(Mask mask, Vector x) { return (Vector)(~mask & (Mask)x); }

INLINE Vector power_of_two(Vector rounded) { return (Vector)(((Bits)rounded + 127) << 23); }

/* For x up to 88. It is 0 below -30. The polynomial is a Chebyshev interpolant, good to 2e-8. */
INLINE Vector exponential(Vector x) {
    Vector n = x * LOG2_E + ROUNDER, r = x * LOG2_E - (n - ROUNDER);
    Vector p = (r * 1.54531629e-4f + 1.33908634e-3f) * r + 9.61808256e-3f;
    p = (((p * r + 0.0555035711f) * r + 0.240226508f) * r + 0.693147188f) * r + 1;
    return zero_where(x < -30, p * power_of_two(n));
}

/* The sigmoid's jet, from its value. */
INLINE Jet of_sigmoid(Vector s) {
    Vector slope = s - s * s;
    return (Jet){s, slope, slope * (1 - 2 * s)};
}

/* It is 0 below -40. */
INLINE Jet sigmoid(Vector x) {
    Vector capped = where(x > 40, all(40), x);
    /* exp(-x) is 2^n exp(r), and exp(r) is (even + odd) / (even - odd) to within 1e-8 (Pade). */
    Vector n = ROUNDER - capped * LOG2_E, r = -capped - (n - ROUNDER) * 0.693147181f;
    Vector even = r * r * 12 + 120, odd = r * (r * r + 60), below = even - odd;
    return of_sigmoid(zero_where(x < -40, below / (below + power_of_two(n) * (even + odd))));
}

INLINE Jet swish(Vector x) {
    Jet s = sigmoid(x);
    return (Jet){x * s.value, s.value + x * s.slope, 2 * s.slope + x * s.bend};
}

INLINE Jet identity(Vector x) { return (Jet){x, all(1), all(0)}; }

/* log((1 + exp(x)) / 2) is max(x, 0) + log(1 + y / 2), with y = exp(-|x|) - 1. */
INLINE Vector shifted_softplus(Vector x) {
    Vector y = exponential((Vector)((Bits)x | 0x80000000)) - 1;
    Vector p = ((y * 2.74991542e-3f + 6.36801436e-3f) * y + 9.41417098e-3f) * y + 2.83705693e-3f;
    p = (((p * y + 8.26711196e-3f) * y - 0.01521484f) * y + 0.041707749f) * y - 0.124998437f;
    return (p * y + 0.5f) * y + zero_where(x < 0, x);
}

/* Its slope, from its value. */
INLINE Vector softplus_slope(Vector value) { return 1 - 0.5f * exponential(-value); }
