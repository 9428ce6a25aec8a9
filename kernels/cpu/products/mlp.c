/* mlp.c - gated MLPs, for any number of experts in three steps: stage the input; compute gate and up, which leaves
 * the activation staged for `down`; compute down. */
#include <assert.h>

#include "kernels/cpu/products.h"
#include "kernels/cpu/products/work.h"

/* What a bundle of the round goes through. */
typedef struct expert {
    const kn_mlp_weights *weights;
    kn_form hidden_form;
    char *hidden; /* the activation's records */
} expert;

/* Tasks go by bundle, then band. */
typedef struct mlp_round {
    const kn_mlp *mlp;
    size_t outputs, bands; /* of a tile, and of a matrix, in the running step */
    kn_round round;
    expert experts[KN_ROUND_BUNDLES];
} mlp_round;

/* Stages one row's activation over a band. */
static void stage_hidden(const mlp_round *m, size_t index, size_t row, kn_band band, float *values) {
    const kn_tile_kernels *kernels = m->round.kernels;
    const expert *e = &m->experts[index];
    size_t blocks = kd_div_up(band.count, KN_BLOCK);
    float quantized[KN_TILE_OUTPUTS]; /* more than a Q8 row of a tile needs */
    kn_rows from = {KN_F32, 1, band.count, values};
    if (m->mlp->input.type == KN_Q8) {
        from = (kn_rows){KN_Q8, 1, band.count, quantized};
        kernels->quantize(kn_q8_span_of(from, 0, 0, blocks), values);
    }
    size_t size = kernels->record_bytes[e->hidden_form], stride = m->round.bundles[index].rows * size;
    kn_stage_row(kernels, e->hidden_form, e->hidden + band.first / KN_BLOCK * stride + row * size, stride, from, 0,
                 blocks);
}

static void hidden_task(const void *job, size_t task, size_t next, kn_sums scratch[2]) {
    const mlp_round *m = job;
    size_t index = task / m->bands;
    const kn_bundle *bundle = &m->round.bundles[index];
    kn_band gate = kn_band_of(&m->experts[index].weights->gate, task % m->bands, m->outputs);
    kn_band up = kn_band_of(&m->experts[index].weights->up, task % m->bands, m->outputs);
    kn_band next_gate = kn_band_of(&m->experts[next / m->bands].weights->gate, next % m->bands, m->outputs);
    kn_round_multiply(&m->round, bundle, gate, up, &scratch[0]);
    kn_round_multiply(&m->round, bundle, up, next_gate, &scratch[1]);
    for (size_t row = 0; row < bundle->rows; row++)
        m->round.kernels->activate(scratch[0].of[row], scratch[1].of[row], kd_round_up(gate.count, KN_STRIP),
                                   m->mlp->activation);
    for (size_t row = 0; row < bundle->rows; row++)
        stage_hidden(m, index, row, gate, scratch[0].of[row]);
}

static void down_task(const void *job, size_t task, size_t next, kn_sums scratch[2]) {
    const mlp_round *m = job;
    const expert *e = &m->experts[task / m->bands];
    const kn_bundle *bundle = &m->round.bundles[task / m->bands];
    kn_tile tile = {.weights = kn_band_of(&e->weights->down, task % m->bands, m->outputs),
                    .next = kn_band_of(&m->experts[next / m->bands].weights->down, next % m->bands, m->outputs),
                    .form = e->hidden_form,
                    .records = e->hidden,
                    .rows = bundle->rows};
    m->round.kernels->multiply(&tile, scratch);
    kn_store_sums(m->mlp->out, bundle, tile.weights, scratch);
}

static void run_step(mlp_round *m, size_t matrix_rows, kn_task_fn run) {
    m->outputs = kn_tile_outputs(&m->round, matrix_rows);
    m->bands = kd_div_up(matrix_rows, m->outputs);
    kn_run_tasks(m->round.cpu, m->round.bundle_count * m->bands, run, m);
}

static void finish_round(mlp_round *m) {
    if (m->round.bundle_count == 0)
        return;
    kn_round_stage(&m->round);
    run_step(m, m->experts[0].weights->gate.rows, hidden_task);
    run_step(m, m->experts[0].weights->down.rows, down_task);
    kn_round_start(&m->round, m->round.cpu, m->mlp->input, m->mlp->slots_per_row);
}

/* Takes the group's slots from `first` on, and returns how many. */
static size_t add_bundle(mlp_round *m, const kn_mlp_group *group, size_t first) {
    const kn_mlp_weights *weights = &group->weights;
    assert(weights->down.cols <= KN_MAX_WIDTH && (m->mlp->input.type != KN_Q8 || weights->down.cols % KN_BLOCK == 0));
    if (!kn_round_has_room(&m->round, weights->gate.cols + weights->down.cols))
        finish_round(m);
    size_t index = m->round.bundle_count++;
    kn_bundle *bundle = &m->round.bundles[index];
    *bundle = (kn_bundle){.slots = group->slots, .first = first, .rows = kn_bundle_rows(group->count - first)};
    kn_round_need(&m->round, bundle, &weights->gate);
    kn_round_need(&m->round, bundle, &weights->up);
    kn_form form = kn_form_for(m->mlp->input.type, &weights->down);
    m->experts[index] = (expert){weights, form, kn_round_take(&m->round, form, bundle->rows, weights->down.cols)};
    return bundle->rows;
}

void kn_cpu_mlp(kn_backend *backend, const kn_mlp *mlp) {
    mlp_round m;
    m.mlp = mlp;
    kn_round_start(&m.round, kn_cpu_of(backend), mlp->input, mlp->slots_per_row);
    for (size_t i = 0; i < mlp->group_count; i++)
        for (size_t first = 0; first < mlp->groups[i].count;)
            first += add_bundle(&m, &mlp->groups[i], first);
    finish_round(&m);
}
