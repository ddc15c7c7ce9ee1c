/* M3GNet's block, with the two derivatives that training on forces needs.
 *
 * Bonds pass through all three nets a tile at a time, so that what lies between the layers stays
 * in the cache. gated.py has the formulas and owns all memory. It defines WIDTH, a multiple of 16,
 * and the widths of t and h, COLUMNS and RADIALS.
 */
#define TILE 48
#include "functions.h"
#include "layers.h"

/* The nets on all bonds, and the planes of WIDTH numbers in which each keeps a bond's state. */
enum { BONDS, MESSAGES };
enum { MAIN, GATE, HIDDEN, PLANES = HIDDEN + 2 };
/* The parts of their first layers. An atom's `ends` are its products with the first two. */
enum { CENTRE, NEIGHBOUR, BOND };

/* Each pair is `main` and `gate`. Only a block that is given no e has the embedding. */
typedef struct { Layer first[2], second[2], radial; } Net;
typedef struct { Layer angles[2]; Net nets[2]; Layer embedding; } Layers;

/* A block's inputs and outputs, or the gradients by them, or their moves. */
typedef struct { float *v, *e, *t, *h, *new_v, *new_e, *states[2]; } Flow;

typedef struct {
    Int atoms, bonds, parts, size;
    Int *centre, *neighbour, *shorts, *shorts_before;
    Layers *layers;
    Flow values;
    float *angled; /* e after the angles' update */
} Block;

/* What `backward` leaves for `tangent`: its gradients by the ends, which are (parts, atoms,
 * 8 WIDTH), by the new e in all, and, unless they are null, by each net's hidden activations. */
typedef struct { float *ends, *new_e, *actives[2]; } Trail;

/* ---- Tiles ---- */

#define EACH(i, j, t) \
    for (Int i = 0; i < (t)->count; i++) PRAGMA(GCC unroll 4) for (Int j = 0; j < WIDTH; j += LANES)
#define EACH_HALF(half) for (Int half = 0; half < 2; half++)
#define SCRATCH(name, planes) \
    _Alignas(64) float name##_[TILE * (planes) * WIDTH]; \
    Matrix name = matrix(name##_, (planes) * WIDTH)

INLINE Matrix rows(const Tile *t, float *start, Int width) {
    return from(matrix(start, width), t->start, 0);
}
INLINE Matrix plane(Matrix all, Int which) { return from(all, 0, which * WIDTH); }
INLINE Matrix ends_of(float *ends, Int end, Int k, Int half) {
    return plane(matrix(ends, 8 * WIDTH), 4 * end + 2 * k + half);
}
INLINE Layer first(const Net *net, Int half, Int part) {
    return part_of(net->first[half], part * WIDTH, WIDTH);
}

/* No two parts add to one centre. */
static Int border(const Block *b, Int part) {
    Int i = b->bonds * part / b->parts;
    while (i > 0 && i < b->bonds && b->centre[i] == b->centre[i - 1]) i++;
    return i;
}
#define BOND_BORDER(part) border(b, part)
#define ATOM_BORDER(part) (b->atoms * (part) / b->parts)
#define EACH_BONDS(t, sums) EACH_TILE(t, b->parts, BOND_BORDER, sums, b->size)
#define EACH_ATOMS(t, sums) EACH_TILE(t, b->parts, ATOM_BORDER, sums, b->size)

/* Have the next tile's rows of an array fetched. */
INLINE void next(Tile *t, float *start, Int planes) {
    expect(&t->ahead, matrix(start, planes * WIDTH), t->start + TILE, TILE);
}

/* The short bonds among a tile's. PLACE gives the row that one has in the whole tile. */
INLINE Tile short_ones(const Block *b, const Tile *t) {
    Int start = b->shorts_before[t->start];
    return (Tile){t->part, start, b->shorts_before[t->start + t->count] - start, t->sums};
}
#define PLACE(i) (b->shorts[s.start + (i)] - t->start)

/* The row to which a net's output is added: that of the tile's bond, or of its centre. */
#define TARGET(i) (k == MESSAGES ? b->centre[t->start + (i)] : t->start + (i))

/* ---- The product swish(main) sigmoid(gate) scale, and its derivatives ---- */

typedef struct { Jet main, gate, scale; } Factors;
typedef struct { Vector main, gate, scale; } Triple;

INLINE Vector product_of(Factors f) { return f.main.value * f.gate.value * f.scale.value; }

/* The gradients by the three arguments, given that by the product. */
INLINE Triple slopes(Factors f, Vector y) {
    Vector scaled = y * f.scale.value;
    return (Triple){scaled * f.gate.value * f.main.slope, scaled * f.main.value * f.gate.slope,
                    y * f.scale.slope * (f.main.value * f.gate.value)};
}

INLINE Vector move_of(Factors f, Triple d) {
    Triple s = slopes(f, all(1));
    return s.main * d.main + s.gate * d.gate + s.scale * d.scale;
}

/* How `slopes` move as the arguments do. */
INLINE Triple bends(Factors f, Vector y, Triple d) {
    Jet a = f.main, b = f.gate, c = f.scale;
    Vector da = a.slope * d.main, db = b.slope * d.gate, dc = c.slope * d.scale;
    return (Triple){
        y * (a.bend * d.main * b.value * c.value + a.slope * (db * c.value + b.value * dc)),
        y * (b.bend * d.gate * a.value * c.value + b.slope * (da * c.value + a.value * dc)),
        y * (c.bend * d.scale * a.value * b.value + c.slope * (da * b.value + a.value * db)),
    };
}

/* A state holds the gate after its sigmoid, from which the derivatives follow. */
INLINE Factors factors(Int k, Matrix state, Matrix scale, Int i, Int j) {
    Jet scaled = k == MESSAGES ? swish(AT(scale, i, j)) : identity(AT(scale, i, j));
    return (Factors){swish(AT(plane(state, MAIN), i, j)), of_sigmoid(AT(plane(state, GATE), i, j)),
                     scaled};
}

INLINE Factors angle_factors(Matrix both, Int i, Int j) {
    Jet gate = sigmoid(AT(plane(both, GATE), i, j));
    return (Factors){swish(AT(plane(both, MAIN), i, j)), gate, identity(all(1))};
}

INLINE void put(Matrix both, Int i, Int j, Triple values) {
    AT(plane(both, MAIN), i, j) = values.main;
    AT(plane(both, GATE), i, j) = values.gate;
}

/* ---- The linear parts, which serve the values and their moves alike ---- */

static void find_ends(const Block *b, float *v, float *ends) {
    EACH_ATOMS(t, 0)
        for (Int end = 0; end < 2; end++)
            for (Int k = 0; k < 2; k++)
                EACH_HALF(half)
                    apply(t, first(b->layers->nets + k, half, end),
                          from(ends_of(ends, end, k, half), t->start, 0), NONE, rows(t, v, WIDTH));
}

/* `by_v` is added to, unless it is null. */
static void ends_backward(const Block *b, float *v, float *by_ends, float *by_v, float *sums) {
    EACH_ATOMS(t, sums)
        for (Int end = 0; end < 2; end++)
            for (Int k = 0; k < 2; k++)
                EACH_HALF(half) {
                    Layer layer = first(b->layers->nets + k, half, end);
                    Matrix by_end = from(ends_of(by_ends, end, k, half), t->start, 0);
                    pull(t, layer, rows(t, by_v, WIDTH), rows(t, by_v, WIDTH), by_end);
                    learn(t, layer, rows(t, v, WIDTH), by_end);
                }
}

INLINE void first_layer(const Block *b, Tile *t, Int k, Int half, Matrix out, Matrix bias,
                        float *ends, Matrix e) {
    Matrix centres = ends_of(ends, CENTRE, k, half), neighbours = ends_of(ends, NEIGHBOUR, k, half);
    EACH(i, j, t)
        AT(out, i, j) = AT(centres, b->centre[t->start + i], j)
            + AT(neighbours, b->neighbour[t->start + i], j)
            + (bias.start ? AT(bias, 0, j) : all(0));
    apply(t, first(b->layers->nets + k, half, BOND), out, out, e);
}

INLINE void angle_layer(const Block *b, Tile *s, Matrix both, float *t) {
    EACH_HALF(half) apply(s, b->layers->angles[half], plane(both, half), NONE, rows(s, t, COLUMNS));
}

/* `by_t` may be null. */
INLINE void angle_layer_backward(const Block *b, Tile *s, Matrix by_both, float *t, float *by_t) {
    Matrix out = rows(s, by_t, COLUMNS);
    EACH_HALF(half) {
        pull(s, b->layers->angles[half], out, half ? out : NONE, plane(by_both, half));
        learn(s, b->layers->angles[half], rows(s, t, COLUMNS), plane(by_both, half));
    }
}

INLINE void radial_layer(Tile *t, Layer layer, Matrix out, float *h) {
    apply(t, layer, out, NONE, rows(t, h, RADIALS));
}

/* `by_h` is added to, unless it is null. */
INLINE void radial_layer_backward(Tile *t, Layer layer, Matrix by_out, float *h, float *by_h) {
    pull(t, layer, rows(t, by_h, RADIALS), rows(t, by_h, RADIALS), by_out);
    learn(t, layer, rows(t, h, RADIALS), by_out);
}

/* ---- The forward pass ---- */

INLINE void net_forward(const Block *b, Tile *t, Int k, float *ends, Matrix e, Matrix out) {
    const Net *net = b->layers->nets + k;
    Matrix state = rows(t, b->values.states[k], PLANES * WIDTH);
    SCRATCH(own, 1);
    EACH_HALF(half) {
        Matrix hidden = plane(state, HIDDEN + half);
        first_layer(b, t, k, half, hidden, bias_of(net->first[half]), ends, e);
        EACH(i, j, t) AT(own, i, j) = swish(AT(hidden, i, j)).value;
        apply(t, net->second[half], plane(state, half), bias_of(net->second[half]), own);
    }
    radial_layer(t, net->radial, own, b->values.h);
    EACH(i, j, t) AT(plane(state, GATE), i, j) = sigmoid(AT(plane(state, GATE), i, j)).value;
    EACH(i, j, t) {
        Vector before = k == MESSAGES ? AT(out, TARGET(i), j) : AT(e, i, j);
        AT(out, TARGET(i), j) = before + product_of(factors(k, state, own, i, j));
    }
}

/* The new v starts as v. `ends` is room. */
void forward(const Block *b, float *ends) {
    const Flow x = b->values;
    find_ends(b, x.v, ends);
    EACH_BONDS(t, 0) {
        next(t, x.e, 1), next(t, b->angled, 1), next(t, x.new_e, 1);
        for (Int k = 0; k < 2; k++) next(t, x.states[k], PLANES);
        Matrix e = rows(t, b->angled, WIDTH);
        if (x.e) copy(e, rows(t, x.e, WIDTH), t->count, WIDTH);
        else {
            radial_layer(t, b->layers->embedding, e, x.h);
            EACH(i, j, t) AT(e, i, j) = swish(AT(e, i, j)).value;
        }
        SCRATCH(both, 2);
        Tile s = short_ones(b, t);
        angle_layer(b, &s, both, x.t);
        EACH(i, j, &s) AT(e, PLACE(i), j) += product_of(angle_factors(both, i, j));
        net_forward(b, t, BONDS, ends, e, matrix(x.new_e, WIDTH));
        net_forward(b, t, MESSAGES, ends, rows(t, x.new_e, WIDTH), matrix(x.new_v, WIDTH));
    }
}

/* ---- The backward pass ---- */

/* by_e = passing + the gradient through the net, given that by its output. */
INLINE void net_backward(const Block *b, Tile *t, Int k, const Flow *by, const Trail *trail,
                         Matrix by_out, Matrix e, Matrix by_e, Matrix passing) {
    const Net *net = b->layers->nets + k;
    Matrix state = rows(t, b->values.states[k], PLANES * WIDTH);
    Matrix given = rows(t, by->states[k], PLANES * WIDTH);
#define GIVEN(which) (given.start ? AT(plane(given, which), i, j) : all(0))
    SCRATCH(both, 2);
    SCRATCH(own, 1);
    SCRATCH(active, 1);
    radial_layer(t, net->radial, own, b->values.h);
    EACH(i, j, t) {
        Triple s = slopes(factors(k, state, own, i, j), AT(by_out, TARGET(i), j));
        put(both, i, j, (Triple){s.main + GIVEN(MAIN), s.gate + GIVEN(GATE)});
        AT(own, i, j) = s.scale;
    }
    radial_layer_backward(t, net->radial, own, b->values.h, by->h);
    float *ends = trail->ends + t->part * b->atoms * 8 * WIDTH;
    EACH_HALF(half) {
        Matrix kept = plane(rows(t, trail->actives[k], 2 * WIDTH), half);
        Matrix by_active = kept.start ? kept : own;
        pull(t, net->second[half], by_active, NONE, plane(both, half));
        EACH(i, j, t) {
            Jet h = swish(AT(plane(state, HIDDEN + half), i, j));
            Vector gradient = AT(by_active, i, j) * h.slope + GIVEN(HIDDEN + half);
            AT(active, i, j) = h.value;
            AT(own, i, j) = gradient;
            AT(ends_of(ends, CENTRE, k, half), b->centre[t->start + i], j) += gradient;
            AT(ends_of(ends, NEIGHBOUR, k, half), b->neighbour[t->start + i], j) += gradient;
        }
        learn(t, net->second[half], active, plane(both, half));
        learn_bias(t, net->second[half], plane(both, half));
        pull(t, first(net, half, BOND), by_e, half ? by_e : passing, own);
        learn(t, first(net, half, BOND), e, own);
        learn_bias(t, first(net, half, BOND), own);
    }
}

/* From the gradients by the outputs to those by the inputs. That by v starts as that by the new v,
 * and those by h and the ends as zeros. Those by the new e, the states and h may be null, as may
 * the sums. */
void backward(const Block *b, const Flow *by, const Trail *trail, float *sums) {
    const Flow x = b->values;
    EACH_BONDS(t, sums) {
        for (Int k = 1; k >= 0; k--)
            next(t, x.states[k], PLANES), next(t, by->states[k], PLANES),
                next(t, trail->actives[k], 2);
        next(t, by->new_e, 1), next(t, trail->new_e, 1), next(t, by->e, 1);
        if (sums) next(t, x.new_e, 1), next(t, b->angled, 1);
        Matrix by_new_e = rows(t, trail->new_e, WIDTH), by_e = rows(t, by->e, WIDTH);
        net_backward(b, t, MESSAGES, by, trail, matrix(by->new_v, WIDTH), rows(t, x.new_e, WIDTH),
                     by_new_e, rows(t, by->new_e, WIDTH));
        net_backward(b, t, BONDS, by, trail, matrix(trail->new_e, WIDTH), rows(t, b->angled, WIDTH),
                     by_e, by_new_e);
        SCRATCH(both, 2);
        Tile s = short_ones(b, t);
        angle_layer(b, &s, both, x.t);
        EACH(i, j, &s) put(both, i, j, slopes(angle_factors(both, i, j), AT(by_e, PLACE(i), j)));
        angle_layer_backward(b, &s, both, x.t, by->t);
        if (x.e) continue;
        radial_layer(t, b->layers->embedding, both, x.h);
        EACH(i, j, t) AT(both, i, j) = AT(by_e, i, j) * swish(AT(both, i, j)).slope;
        radial_layer_backward(t, b->layers->embedding, both, x.h, by->h);
    }
    Int size = b->atoms * 8 * WIDTH;
    for (Int part = 1; part < b->parts; part++)
        add_scaled(trail->ends, 1, trail->ends + part * size, size);
    ends_backward(b, x.v, trail->ends, by->v, sums);
}

/* ---- The derivative of the backward pass ---- */

/* That pass, the moves that the gradients by its results give the inputs, and what is sought. */
typedef struct { const Flow *by, *moves, *bends; const Trail *trail; float *ends; } Tangent;

INLINE void net_tangent(const Block *b, Tile *t, Int k, const Tangent *g, Matrix by_out, Matrix e,
                        Matrix out) {
    const Net *net = b->layers->nets + k;
    Matrix state = rows(t, b->values.states[k], PLANES * WIDTH);
    Matrix bent = rows(t, g->bends->states[k], PLANES * WIDTH);
    /* These hold the moves at first, and then what `backward` had in their place. */
    SCRATCH(both, 2);
    SCRATCH(own, 1);
    SCRATCH(active, 2);
    SCRATCH(scale, 1);
    EACH_HALF(half) {
        Matrix by_active = plane(rows(t, g->trail->actives[k], 2 * WIDTH), half);
        first_layer(b, t, k, half, own, NONE, g->ends, e);
        EACH(i, j, t) {
            Jet h = swish(AT(plane(state, HIDDEN + half), i, j));
            Vector move = AT(own, i, j), y = AT(by_active, i, j);
            AT(plane(active, half), i, j) = h.slope * move;
            AT(plane(bent, HIDDEN + half), i, j) = y * h.bend * move;
            AT(own, i, j) = y * h.slope;
        }
        learn(t, first(net, half, BOND), e, own);
        apply(t, net->second[half], plane(both, half), NONE, plane(active, half));
    }
    radial_layer(t, net->radial, scale, b->values.h);
    radial_layer(t, net->radial, own, g->moves->h);
    EACH(i, j, t) {
        Factors f = factors(k, state, scale, i, j);
        Triple d = {AT(plane(both, MAIN), i, j), AT(plane(both, GATE), i, j), AT(own, i, j)};
        Vector y = AT(by_out, TARGET(i), j);
        Vector before = k == MESSAGES ? AT(out, TARGET(i), j) : AT(e, i, j);
        AT(out, TARGET(i), j) = before + move_of(f, d);
        Triple s = slopes(f, y), moved = bends(f, y, d);
        put(both, i, j, s), put(bent, i, j, moved);
        AT(own, i, j) = s.scale, AT(scale, i, j) = moved.scale;
    }
    EACH_HALF(half) learn(t, net->second[half], plane(active, half), plane(both, half));
    radial_layer_backward(t, net->radial, own, g->moves->h, 0);
    radial_layer_backward(t, net->radial, scale, b->values.h, g->bends->h);
}

INLINE void embedding_tangent(const Block *b, Tile *t, const Tangent *g, Matrix e) {
    SCRATCH(both, 2);
    Matrix slope = plane(both, 0), bend = plane(both, 1), by_e = rows(t, g->by->e, WIDTH);
    radial_layer(t, b->layers->embedding, slope, b->values.h);
    radial_layer(t, b->layers->embedding, e, g->moves->h);
    EACH(i, j, t) {
        Jet f = swish(AT(slope, i, j));
        AT(slope, i, j) = AT(by_e, i, j) * f.slope;
        AT(bend, i, j) = AT(by_e, i, j) * f.bend * AT(e, i, j);
        AT(e, i, j) *= f.slope;
    }
    radial_layer_backward(t, b->layers->embedding, slope, g->moves->h, 0);
    radial_layer_backward(t, b->layers->embedding, bend, b->values.h, g->bends->h);
}

INLINE void angles_tangent(const Block *b, Tile *t, const Tangent *g, Matrix e) {
    SCRATCH(both, 2);
    SCRATCH(moved, 2);
    Tile s = short_ones(b, t);
    angle_layer(b, &s, both, b->values.t);
    angle_layer(b, &s, moved, g->moves->t);
    EACH(i, j, &s) {
        Factors f = angle_factors(both, i, j);
        Triple d = {AT(plane(moved, MAIN), i, j), AT(plane(moved, GATE), i, j), all(0)};
        Vector y = AT(rows(t, g->by->e, WIDTH), PLACE(i), j);
        AT(e, PLACE(i), j) += move_of(f, d);
        put(both, i, j, slopes(f, y)), put(moved, i, j, bends(f, y, d));
    }
    angle_layer_backward(b, &s, both, g->moves->t, 0);
    angle_layer_backward(b, &s, moved, b->values.t, g->bends->t);
}

/* Gives the outputs' moves, of which the new v's starts as v's, and as `bends` the gradients by
 * the states, t and h. That by h starts as zeros, or is null. `ends` is room. */
void tangent(const Block *b, const Flow *by, const Trail *trail, const Flow *moves,
             const Flow *bends, float *ends, float *sums) {
    const Tangent g = {by, moves, bends, trail, ends};
    find_ends(b, moves->v, ends);
    ends_backward(b, moves->v, trail->ends, 0, sums);
    EACH_BONDS(t, sums) {
        next(t, moves->e, 1), next(t, by->e, 1), next(t, trail->new_e, 1), next(t, moves->new_e, 1);
        for (Int k = 0; k < 2; k++)
            next(t, b->values.states[k], PLANES), next(t, trail->actives[k], 2),
                next(t, bends->states[k], PLANES);
        SCRATCH(e, 1);
        if (b->values.e) copy(e, rows(t, moves->e, WIDTH), t->count, WIDTH);
        else embedding_tangent(b, t, &g, e);
        angles_tangent(b, t, &g, e);
        net_tangent(b, t, BONDS, &g, matrix(trail->new_e, WIDTH), e, matrix(moves->new_e, WIDTH));
        net_tangent(b, t, MESSAGES, &g, matrix(by->new_v, WIDTH), rows(t, moves->new_e, WIDTH),
                    matrix(moves->new_v, WIDTH));
    }
}
