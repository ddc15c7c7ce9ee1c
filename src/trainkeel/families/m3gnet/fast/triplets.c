/* The contraction of M3GNet's three-body sum. triplets.py has the formula and owns all memory.
 * It defines DEGREES and RADIALS, so that the loops over a bond's few numbers unroll.
 */
#include "vectors.h"

typedef struct { Int atoms, threads, *starts; } Groups;

/* A row has each degree's values in turn: one for each order m, or one for each zero n. */
INLINE int size(int by_order, int l) { return by_order ? 2 * l + 1 : RADIALS; }
INLINE int offset(int by_order, int l) { return by_order ? l * l : l * RADIALS; }

#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_TERM \
    UNROLLED for (int l = 0; l < DEGREES; l++) \
        UNROLLED for (int a = offset(by_order, l); a < offset(by_order, l + 1); a++) \
            UNROLLED for (int n = 0, b = offset(!by_order, l); n < size(!by_order, l); n++, b++)

INLINE void contract(const Groups *g, Int atom, int by_order, const Real *restrict p,
                     const Real *restrict q, const Real *restrict x, Real *restrict out) {
    const int wide = offset(by_order, DEGREES), other = offset(!by_order, DEGREES);
    Real sums[DEGREES * (DEGREES + RADIALS)][2 * DEGREES + RADIALS];
    EACH_TERM sums[a][n] = 0;
    for (Int k = g->starts[atom]; k < g->starts[atom + 1]; k++)
        EACH_TERM sums[a][n] += q[k * wide + a] * x[k * other + b];
    for (Int j = g->starts[atom]; j < g->starts[atom + 1]; j++) {
        Real row[DEGREES * (DEGREES + RADIALS)];
        UNROLLED for (int b = 0; b < other; b++) row[b] = 0;
        EACH_TERM row[b] += p[j * wide + a] * (sums[a][n] - q[j * wide + a] * x[j * other + b]);
        UNROLLED for (int b = 0; b < other; b++) out[j * other + b] = row[b];
    }
}

void sum_over_others(const Groups *g, Int by_order, Real *p, Real *q, Real *x, Real *out) {
#pragma omp parallel for num_threads(g->threads)
    for (Int atom = 0; atom < g->atoms; atom++)
        if (by_order) contract(g, atom, 1, p, q, x, out);
        else contract(g, atom, 0, p, q, x, out);
}
