/* matmul.c - quantising rows, and the products of several matrices with the same rows. */
#include <assert.h>

#include "kernels/cpu/products.h"
#include "kernels/cpu/products/work.h"

enum { QUANTIZE_PIECE_VALUES = 32768 };

typedef struct quantizing {
    const kn_tile_kernels *kernels;
    kn_rows out;
    const float *x;
    size_t piece_rows;
} quantizing;

static void quantize_piece(void *job, size_t piece, size_t thread) {
    (void)thread;
    const quantizing *q = job;
    for (size_t row = piece * q->piece_rows; row < kd_min((piece + 1) * q->piece_rows, q->out.count); row++)
        q->kernels->quantize(kn_q8_span_of(q->out, row, 0, q->out.width / KN_BLOCK), q->x + row * q->out.width);
}

void kn_cpu_quantize(kn_backend *backend, kn_rows out, const float *x) {
    assert(out.type == KN_Q8 && out.width % KN_BLOCK == 0);
    const kn_cpu *cpu = kn_cpu_of(backend);
    quantizing job = {kn_tile_kernels_of(cpu), out, x, kd_div_up(QUANTIZE_PIECE_VALUES, out.width)};
    kn_pool_run(cpu->pool, kd_div_up(out.count, job.piece_rows), quantize_piece, &job);
}

/* Tasks go by product, then band, then bundle, so that a band comes from memory once. */
typedef struct multiplying {
    const kn_round *round;
    const kn_product *products;
    size_t outputs; /* of a tile */
} multiplying;

static kn_band find_band(const multiplying *m, size_t task, const kn_product **product) {
    size_t band = task / m->round->bundle_count;
    const kn_product *p = m->products;
    for (; band * m->outputs >= p->matrix->rows; p++)
        band -= kd_div_up(p->matrix->rows, m->outputs);
    *product = p;
    return kn_band_of(p->matrix, band, m->outputs);
}

static void multiply_task(const void *job, size_t task, size_t next, kn_sums scratch[2]) {
    const multiplying *m = job;
    const kn_bundle *bundle = &m->round->bundles[task % m->round->bundle_count];
    const kn_product *product, *next_product;
    kn_band band = find_band(m, task, &product);
    kn_round_multiply(m->round, bundle, band, find_band(m, next, &next_product), scratch);
    kn_store_sums(product->out, bundle, band, scratch);
}

static void multiply_round(kn_round *round, const kn_product *products, size_t count) {
    size_t matrix_rows = 0, bands = 0;
    for (size_t i = 0; i < count; i++)
        matrix_rows += products[i].matrix->rows;
    multiplying job = {round, products, kn_tile_outputs(round, matrix_rows)};
    for (size_t i = 0; i < count; i++)
        bands += kd_div_up(products[i].matrix->rows, job.outputs);
    kn_round_stage(round);
    kn_run_tasks(round->cpu, bands * round->bundle_count, multiply_task, &job);
}

void kn_cpu_matmul(kn_backend *backend, kn_rows input, const kn_product *products, size_t count) {
    kn_round round;
    for (size_t row = 0; row < input.count;) {
        kn_round_start(&round, kn_cpu_of(backend), input, 1);
        do {
            kn_bundle *bundle = &round.bundles[round.bundle_count++];
            *bundle = (kn_bundle){.first = row, .rows = kn_bundle_rows(input.count - row)};
            for (size_t i = 0; i < count; i++)
                kn_round_need(&round, bundle, products[i].matrix);
            row += bundle->rows;
        } while (row < input.count && kn_round_has_room(&round, input.width));
        multiply_round(&round, products, count);
    }
}
