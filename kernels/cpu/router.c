/* router.c - choosing experts, and adding up what they give. */
#include <string.h>

#include "kernels/cpu/operations.h"

/* An insertion sort into the best so far. A NaN compares as no better, so the choices stay valid. */
static void choose(uint32_t *choices, const float *scores, const kn_route *route) {
    float best[KN_MAX_CHOSEN];
    for (size_t expert = 0; expert < route->experts; expert++) {
        float rank = scores[expert] + route->bias[expert];
        size_t place = kd_min(expert, route->chosen);
        for (; place > 0 && rank > best[place - 1]; place--)
            if (place < route->chosen) {
                best[place] = best[place - 1];
                choices[place] = choices[place - 1];
            }
        if (place < route->chosen) {
            best[place] = rank;
            choices[place] = (uint32_t)expert;
        }
    }
}

static void route_row(const kn_cpu *cpu, const void *job, size_t row) {
    const kn_route *route = job;
    float scores[KN_MAX_EXPERTS];
    for (size_t expert = 0; expert < route->experts; expert++)
        scores[expert] = 1;
    cpu->rows->gate(scores, route->logits + row * route->experts, route->experts);

    uint32_t *choices = route->choices + row * route->chosen;
    choose(choices, scores, route);
    float total = 0;
    for (size_t j = 0; j < route->chosen; j++)
        total += scores[choices[j]];
    float divisor = route->renormalize && route->chosen > 1 ? total + 1e-20f : 1;
    for (size_t j = 0; j < route->chosen; j++)
        route->weights[row * route->chosen + j] = scores[choices[j]] / divisor * route->scale;
}

void kn_cpu_route(kn_backend *backend, const kn_route *route) {
    kn_for_each_row(kn_cpu_of(backend), route->rows, route->experts * route->chosen, route_row, route);
}

typedef struct combine_job {
    float *out;
    const float *outputs, *weights;
    size_t width, chosen;
} combine_job;

static void combine_row(const kn_cpu *cpu, const void *job, size_t row) {
    const combine_job *combine = job;
    float *out = memset(combine->out + row * combine->width, 0, combine->width * sizeof(float));
    for (size_t slot = row * combine->chosen; slot < (row + 1) * combine->chosen; slot++)
        cpu->rows->add_scaled(out, combine->outputs + slot * combine->width, combine->weights[slot], combine->width);
}

void kn_cpu_combine(kn_backend *backend, kn_rows out, const float *outputs, const float *weights, size_t chosen) {
    combine_job job = {out.data, outputs, weights, out.width, chosen};
    kn_for_each_row(kn_cpu_of(backend), out.count, out.width * chosen, combine_row, &job);
}
