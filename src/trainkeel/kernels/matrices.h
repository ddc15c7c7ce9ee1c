/* The matrix product of every kernel. It is made for factors that are already in the cache. */
#pragma once
#include <string.h>

#include "vectors.h"

/* With its steps from row to row and from column to column. */
typedef struct { Real *start; Int down, across; } Matrix;

#define NONE ((Matrix){0})
#define AT(m, i, j) VECTOR((m).start + (i) * (m).down + (j))

INLINE Matrix matrix(Real *start, Int down) { return (Matrix){start, down, 1}; }
INLINE Matrix transposed(Matrix m) { return (Matrix){m.start, m.across, m.down}; }
INLINE Real *cell(Matrix m, Int i, Int j) { return m.start + i * m.down + j * m.across; }
INLINE Matrix from(Matrix m, Int i, Int j) {
    return m.start ? (Matrix){cell(m, i, j), m.down, m.across} : NONE;
}

/* Memory to fetch while the products keep the core busy, in the order in which it is expected. */
typedef struct { int done, count; uintptr_t next[16], end[16]; } Ahead;

INLINE void expect(Ahead *ahead, Matrix m, Int first, Int rows) {
    if (!m.start) return;
    ahead->next[ahead->count] = (uintptr_t)m.start + first * m.down * BYTES;
    ahead->end[ahead->count++] = (uintptr_t)m.start + (first + rows) * m.down * BYTES;
}

/* A block has at most SUMS vectors, of which WIDEST lie side by side, and fills most registers. */
#if defined(__AVX512F__) || defined(__aarch64__)
enum { SUMS = 24, WIDEST = 4 };
#else
enum { SUMS = 12, WIDEST = 2 };
#endif
/* So many rows of a strip of the right factor stay in the nearest cache. */
enum { DEPTH = 128, TALLEST = 8 };

typedef struct { Matrix c, base, a, b; Int rows, depth; Ahead *ahead; } Strip;

INLINE void block(const Strip *s, Int row, int height, int vectors) {
    Vector sums[SUMS];
    Matrix c = s->c, base = s->base, a = s->a, b = s->b;
#define EACH_SUM(i, j) \
    _Pragma("GCC unroll 8") for (int i = 0; i < height; i++) \
    _Pragma("GCC unroll 4") for (int j = 0; j < vectors; j++)
    if (base.start) EACH_SUM(i, j) sums[i * vectors + j] = AT(base, row + i, j * LANES);
    else EACH_SUM(i, j) sums[i * vectors + j] = all(0);
    /* One line is fetched in each turn. A burst of them would stall the core. */
    Ahead *ahead = s->ahead && s->ahead->done < s->ahead->count ? s->ahead : 0;
    uintptr_t line = ahead ? ahead->next[ahead->done] : (uintptr_t)s, pace = ahead ? 64 : 0;
    const Real *left = cell(a, row, 0), *right = b.start;
    for (Int k = s->depth; k > 0; k--, left += a.across, right += b.down, line += pace) {
        __builtin_prefetch((void *)line, 0, 2);
        EACH_SUM(i, j) sums[i * vectors + j] += left[i * a.down] * VECTOR(right + j * LANES);
    }
    if (ahead && (ahead->next[ahead->done] = line) >= ahead->end[ahead->done]) ahead->done++;
    EACH_SUM(i, j) AT(c, row + i, j * LANES) = sums[i * vectors + j];
}

INLINE void blocks(const Strip *s, int vectors) {
    const int tallest = MIN(SUMS / vectors, TALLEST);
    Int row = 0;
    for (; row + tallest <= s->rows; row += tallest) block(s, row, tallest, vectors);
    for (; row + 4 <= s->rows; row += 4) block(s, row, 4, vectors);
    for (; row + 2 <= s->rows; row += 2) block(s, row, 2, vectors);
    if (row < s->rows) block(s, row, 1, vectors);
}

static __attribute__((noinline)) void strip(const Strip *s, int vectors) {
    if (WIDEST >= 4 && vectors == 4) blocks(s, 4);
    else if (WIDEST >= 3 && vectors == 3) blocks(s, 3);
    else if (vectors == 2) blocks(s, 2);
    else blocks(s, 1);
}

/* One square of a transposed source, whose columns are short vectors. */
INLINE void copy_square(Matrix to, Matrix source) {
    Short in[SHORT_LANES];
    for (int j = 0; j < SHORT_LANES; j++) in[j] = *(Short *)cell(source, 0, j);
    for (int i = 0; i < SHORT_LANES; i++)
#if BYTES == 4
        *(Short *)cell(to, i, 0) = (Short){in[0][i], in[1][i], in[2][i], in[3][i]};
#else
        *(Short *)cell(to, i, 0) = (Short){in[0][i], in[1][i]};
#endif
}

/* Only the source may be transposed. */
static void copy(Matrix to, Matrix source, Int rows, Int columns) {
    int is_transposed = source.across != 1 && source.down == 1;
    for (Int i = 0, height; i < rows; i += height) {
        Int j = 0;
        height = is_transposed && i + SHORT_LANES <= rows ? SHORT_LANES : 1;
        if (height > 1)
            for (; j + height <= columns; j += height)
                copy_square(from(to, i, j), from(source, i, j));
        else if (source.across == 1)
            for (; j + LANES <= columns; j += LANES) AT(to, i, j) = AT(source, i, j);
        for (Int row = i; row < i + height; row++)
            for (Int rest = j; rest < columns; rest++)
                *cell(to, row, rest) = *cell(source, row, rest);
    }
}

/* The last few columns, which fill no vector, go by way of rows that do. */
static void narrow_strip(Strip s, Int columns) {
    Vector room[TALLEST] = {0};
    Matrix wide = matrix((Real *)room, LANES);
    for (Int row = 0; row < s.rows; row += TALLEST) {
        Int rows = MIN(TALLEST, s.rows - row);
        if (s.base.start) copy(wide, from(s.base, row, 0), rows, columns);
        Matrix base = s.base.start ? wide : NONE;
        strip(&(Strip){wide, base, from(s.a, row, 0), s.b, rows, s.depth, s.ahead}, 1);
        copy(from(s.c, row, 0), wide, rows, columns);
    }
}

/* c = base + a b. Either factor may be transposed. `base` may be c, NONE, or one row for all, with
 * no step down. `ahead` may be null. Each sum is taken in order, whatever the other sizes are. */
static __attribute__((noinline)) void multiply(Matrix c, Matrix base, Matrix a, Matrix b, Int rows,
                                               Int columns, Int depth, Ahead *ahead) {
    _Alignas(64) Real panel[DEPTH * WIDEST * LANES];
    /* Rows that lie far apart compete for the same few lines of the cache. */
    int is_scattered = b.across != 1 || (b.down * BYTES > 1024 && rows >= 48);
    for (Int k = 0; k == 0 || k < depth; k += DEPTH, base = c)
        for (Int j = 0, width; j < columns; j += width) {
            Int whole = (columns - j) / LANES;
            int vectors = whole == WIDEST + 1 ? WIDEST - 1 : MIN(whole, WIDEST);
            width = vectors ? vectors * LANES : columns - j;
            Strip s = {from(c, 0, j), from(base, 0, j), from(a, 0, k), from(b, k, j), rows,
                       MIN(DEPTH, depth - k), ahead};
            if (is_scattered || !vectors) {
                Matrix packed = matrix(panel, vectors ? width : LANES);
                if (!vectors) memset(panel, 0, s.depth * sizeof(Vector));
                copy(packed, s.b, s.depth, width);
                s.b = packed;
            }
            if (vectors) strip(&s, vectors);
            else narrow_strip(s, width);
        }
}

INLINE void set_product(Matrix c, Matrix a, Matrix b, Int rows, Int columns, Int depth) {
    multiply(c, NONE, a, b, rows, columns, depth, 0);
}

INLINE void add_product(Matrix c, Matrix a, Matrix b, Int rows, Int columns, Int depth) {
    multiply(c, c, a, b, rows, columns, depth, 0);
}
