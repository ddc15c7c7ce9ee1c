/* Nets that are recorded on a tape as they run, so that their gradient is that tape in reverse.
 *
 * Rows pass through a whole net a tile at a time, so that what lies between the layers stays in
 * the cache. The width of an activated layer is a multiple of 16, and none exceeds MAX_WIDTH.
 */
#pragma once
#include <setjmp.h>
#include <stdlib.h>

#define TILE 32
#include "functions.h"
#include "layers.h"

/* ---- The tape ---- */

/* A matrix, and the gradient by it if one may be asked for. */
typedef struct { Int rows, width; float *values, *gradient; } Node;

typedef struct Tape Tape;
typedef struct Record { struct Record *earlier; void (*backward)(Tape *, void *); } Record;
typedef struct Memory { struct Memory *earlier; Int to_clear; } Memory;

struct Tape {
    Int threads, keeps, size; /* `keeps` what the gradient needs; `size` is that of the kernels */
    float *sums;              /* (threads, size), in the backward pass */
    float *spare;             /* (threads - 1, 2, room): what other threads add to shared rows */
    Int room;
    Record *last;
    Memory *memory;
    jmp_buf on_failure;
};

/* It is aligned to a line of the cache, and lives as long as the tape. */
static void *allocate(Tape *tape, size_t bytes) {
    Memory *memory = aligned_alloc(64, (bytes + 191) / 64 * 64); /* with a vector to spare */
    if (!memory) longjmp(tape->on_failure, 1);
    *memory = (Memory){tape->memory};
    tape->memory = memory;
    return (char *)memory + 64;
}

static float *floats(Tape *tape, Int count) { return allocate(tape, count * sizeof(float)); }

static float *zeros(Tape *tape, Int count) {
    return memset(floats(tape, count), 0, count * sizeof(float));
}

/* Each backward pass starts by clearing these. */
static float *new_gradient(Tape *tape, Int count) {
    if (!tape->keeps) return 0;
    float *gradient = floats(tape, count);
    tape->memory->to_clear = count;
    return gradient;
}

static Node new_node(Tape *tape, Int rows, Int width) {
    return (Node){rows, width, floats(tape, rows * width), new_gradient(tape, rows * width)};
}

static Node zero_node(Tape *tape, Int rows, Int width) {
    return (Node){rows, width, zeros(tape, rows * width), new_gradient(tape, rows * width)};
}

/* Keep a copy of an operation, for its `backward`. */
static void record(Tape *tape, void (*backward)(Tape *, void *), const void *what, size_t size) {
    Record *record = allocate(tape, sizeof(Record) + size);
    *record = (Record){tape->last, backward};
    tape->last = record;
    memcpy(record + 1, what, size);
}

static void clear_gradients(Tape *tape) {
    for (Memory *memory = tape->memory; memory; memory = memory->earlier)
        memset((char *)memory + 64, 0, memory->to_clear * sizeof(float));
}

static void play_backward(Tape *tape) {
    for (Record *record = tape->last; record; record = record->earlier)
        record->backward(tape, record + 1);
}

void release(Tape *tape) {
    for (Memory *memory = tape->memory, *earlier; memory; memory = earlier) {
        earlier = memory->earlier;
        free(memory);
    }
    free(tape);
}

INLINE float *value_of(Node n, Int row) { return n.values + row * n.width; }
INLINE float *gradient_of(Node n, Int row) { return n.gradient + row * n.width; }

/* ---- Means ---- */

/* Row i counts towards the mean of the group `of_row[i]` with the weight `shares[i]`. */
typedef struct { Int count, *of_row; float *shares; } Groups;
typedef struct { Node rows, means; Groups groups; } Mean;

static void mean_backward(Tape *tape, void *recorded) {
    const Mean m = *(Mean *)recorded;
    for (Int i = 0; i < m.rows.rows; i++)
        add_scaled(gradient_of(m.rows, i), m.groups.shares[i],
                   gradient_of(m.means, m.groups.of_row[i]), m.rows.width);
}

static Node mean(Tape *tape, Node rows, Groups groups) {
    Mean m = {rows, zero_node(tape, groups.count, rows.width), groups};
    for (Int i = 0; i < rows.rows; i++)
        add_scaled(value_of(m.means, groups.of_row[i]), groups.shares[i], value_of(rows, i),
                   rows.width);
    record(tape, mean_backward, &m, sizeof m);
    return m.means;
}

/* ---- Nets ---- */

/* It adds to row i of a layer's output its own row `index[i]`, or else row i. */
typedef struct { Node node; Int *index; } Term;
typedef struct { Layer layer; int is_activated; Term terms[2]; float *kept; } Step;

typedef struct {
    Node input;
    float *centres; /* if given, the input holds lengths, and stands for their Gaussians */
    Step steps[6];  /* which end at one with no layer */
    Node skip;      /* if given, it is added to the output, and has no later use */
    Groups groups;  /* if given, the output's means are taken, before the skip */
    Node result, means;
    Int depth, parts;
} Net;

#define SCRATCH(name) _Alignas(64) float name[2][TILE * MAX_WIDTH + LANES]
#define BORDER(part) (net->input.rows * (part) / net->parts)
#define EACH_ROWS(t, sums) EACH_TILE(t, net->parts, BORDER, sums, tape->size)
#define EACH_TERM(step, n) for (int n = 0; n < 2 && (step)->terms[n].node.values; n++)

INLINE Matrix rows(const Tile *t, float *start, Int width) {
    return from(matrix(start, width), t->start, 0);
}
INLINE Int row_in(Term term, Int row) { return term.index ? term.index[row] : row; }

/* The first thread adds to shared rows themselves, and each of the others to a spare copy. */
INLINE float *own_copy(const Tape *tape, Int part, int which, float *shared) {
    return part ? tape->spare + (2 * (part - 1) + which) * tape->room : shared;
}

static void merge_copies(const Tape *tape, Int parts, int which, float *shared, Int count) {
    for (Int part = 1; part < parts; part++) {
        add_scaled(shared, 1, own_copy(tape, part, which, 0), count);
        memset(own_copy(tape, part, which, 0), 0, count * sizeof(float));
    }
}

static Matrix net_input(const Net *net, const Tile *t, float *scratch) {
    Int width = net->steps[0].layer.inputs;
    if (!net->centres) return rows(t, net->input.values, width);
    Matrix gaussians = matrix(scratch, (width + LANES - 1) / LANES * LANES);
    for (Int i = 0; i < t->count; i++)
        for (Int j = 0; j < width; j += LANES) {
            Vector distance = net->input.values[t->start + i] - VECTOR(net->centres + j);
            AT(gaussians, i, j) = exponential(-distance * distance);
        }
    return gaussians;
}

static void net_forward(const Tape *tape, const Net *net) {
    Int width = net->result.width;
    EACH_ROWS(t, 0) {
        SCRATCH(scratch);
        Matrix x = net_input(net, t, scratch[1]), y;
        for (Int k = 0; k < net->depth; k++, x = y) {
            const Step *step = net->steps + k;
            Int outputs = step->layer.outputs;
            y = step->kept ? rows(t, step->kept, outputs) : matrix(scratch[k % 2], outputs);
            apply(t, step->layer, y, bias_of(step->layer), x);
            EACH_TERM(step, n)
                for (Int i = 0; i < t->count; i++) {
                    Term term = step->terms[n];
                    const float *added = value_of(term.node, row_in(term, t->start + i));
                    add_scaled(cell(y, i, 0), 1, added, outputs);
                }
            if (step->is_activated)
                for (Int j = 0; j < t->count * outputs; j += LANES)
                    AT(y, 0, j) = shifted_softplus(AT(y, 0, j));
        }
        float *means = own_copy(tape, t->part, 0, net->means.values);
        for (Int i = t->start; net->groups.of_row && i < t->start + t->count; i++)
            add_scaled(means + net->groups.of_row[i] * width, net->groups.shares[i],
                       value_of(net->result, i), width);
        if (net->skip.values)
            add_scaled(x.start, 1, value_of(net->skip, t->start), t->count * width);
    }
    merge_copies(tape, net->parts, 0, net->means.values, net->means.rows * width);
}

static void net_backward(Tape *tape, void *recorded) {
    const Net *net = recorded;
    EACH_ROWS(t, tape->sums) {
        SCRATCH(scratch);
        for (Int k = net->depth - 2; k >= 0; k--)
            expect(&t->ahead, matrix(net->steps[k].kept, net->steps[k].layer.outputs),
                   t->start + TILE, TILE);
        Matrix by_y = matrix(scratch[(net->depth - 1) % 2], net->result.width);
        copy(by_y, rows(t, net->result.gradient, by_y.down), t->count, by_y.down);
        for (Int i = 0; net->groups.of_row && i < t->count; i++)
            add_scaled(cell(by_y, i, 0), net->groups.shares[t->start + i],
                       gradient_of(net->means, net->groups.of_row[t->start + i]), by_y.down);
        for (Int k = net->depth - 1; k >= 0; k--) {
            const Step *step = net->steps + k;
            Layer layer = step->layer;
            Matrix y = rows(t, step->kept, layer.outputs);
            if (step->is_activated)
                for (Int j = 0; j < t->count * layer.outputs; j += LANES)
                    AT(by_y, 0, j) *= softplus_slope(AT(y, 0, j));
            EACH_TERM(step, n) {
                Term term = step->terms[n];
                float *by_term = own_copy(tape, t->part, n, term.node.gradient);
                for (Int i = 0; i < t->count; i++)
                    add_scaled(by_term + row_in(term, t->start + i) * layer.outputs, 1,
                               cell(by_y, i, 0), layer.outputs);
            }
            float *spare = scratch[(k + 1) % 2];
            Matrix x = k ? rows(t, step[-1].kept, layer.inputs) : net_input(net, t, spare);
            learn(t, layer, x, by_y);
            learn_bias(t, layer, by_y);
            Matrix by_x =
                k ? matrix(spare, layer.inputs) : rows(t, net->input.gradient, layer.inputs);
            pull(t, layer, by_x, k ? NONE : by_x, by_y);
            by_y = by_x;
        }
    }
    for (const Step *step = net->steps; step < net->steps + net->depth; step++)
        EACH_TERM(step, n) {
            Node node = step->terms[n].node;
            merge_copies(tape, net->parts, n, node.gradient, node.rows * node.width);
        }
}

/* Run and record a net, of which at most one step has terms. It fills in the `result`. */
static Net run(Tape *tape, Net net) {
    Int rows = net.input.rows;
    while (net.steps[net.depth].layer.outputs) net.depth++;
    net.parts = MIN(tape->threads, 1 + rows / ROWS_PER_THREAD);
    Step *last = net.steps + net.depth - 1;
    for (Step *step = net.steps; step < last && tape->keeps; step++)
        step->kept = floats(tape, rows * step->layer.outputs);
    Int width = last->layer.outputs;
    last->kept = floats(tape, rows * width);
    /* The gradient by the sum passes to the skip as it is, so the two can share it. */
    float *gradient = net.skip.values ? net.skip.gradient : new_gradient(tape, rows * width);
    net.result = (Node){rows, width, last->kept, gradient};
    if (net.groups.count) net.means = zero_node(tape, net.groups.count, width);
    net_forward(tape, &net);
    record(tape, net_backward, &net, sizeof net);
    return net;
}
