/* Products of stacks of matrices. products.py owns all memory. */
#include "matrices.h"

/* So many rows of the left factor stay in the second cache. */
enum { HEIGHT = 240 };

typedef struct { Real *start; Int next, down, across; } Stack;
typedef struct { Int threads, count, rows, depth, columns; Stack a, b, out; } Product;

INLINE Matrix pick(Stack s, Int m) { return (Matrix){s.start + m * s.next, s.down, s.across}; }

/* Where `out` has no step from matrix to matrix, it gets the sum of the products. */
void multiply_stacks(const Product *p) {
    Int summed = p->out.next ? 1 : p->count, height = MIN(HEIGHT, (p->rows - 1) / p->threads + 1);
#pragma omp parallel for collapse(2) num_threads(p->threads)
    for (Int first = 0; first < p->count; first += summed)
        for (Int top = 0; top < p->rows; top += height)
            for (Int m = first; m < first + summed; m++) {
                Matrix out = from(pick(p->out, m), top, 0), a = from(pick(p->a, m), top, 0);
                multiply(out, m > first ? out : NONE, a, pick(p->b, m), MIN(height, p->rows - top),
                         p->columns, p->depth, 0);
            }
}
