/* plan.c - a plan starts as the least that runs: small steps, one short context, one dense layer and two experts.
 * The rest of the budget is spare. If it covers all the weights and a useful context, the weights come first. If not,
 * room to read ahead does; then longer steps and more state get a share each, and what remains goes to dense layers,
 * which every token reads, and then to experts. */
#include "kimid/load/plan.h"

#include "base/size_text.h"
#include "kimid/model/pass.h"
#include "kimid/model/vision.h"

#define TINY_MODEL_BYTES (256 * KD_MIB)
#define DAEMON_BYTES (48 * KD_MIB)
#define MOST_BUFFER_BYTES KD_GIB
enum {
    BYTES_PER_VOCABULARY_ENTRY = 384, /* the tokenizer's tables, and rows of logits */
    BYTES_PER_EXPERT = 512,           /* the loader's tables */
    LEAST_CONTEXT = 4096,
    USEFUL_CONTEXT = 32768,
    LEAST_IMAGE_TOKENS = 1024,
    WORKING_STATES = 3, /* a running sequence's two, and a snapshot to go back to */
    WORKING_JOURNAL_PAGES = 4,
    LEAST_SLOTS = 2,
    LEAST_ROWS = 64,
    USEFUL_ROWS = 1024,
    STEP_ROWS = 256,
    RESIDENT_LONG_ROWS = 2048,
    STREAMING_LONG_ROWS = 8192,
};

static size_t measure_expert_matrix(const wc_matrix *m, model_quant quant, weight_sizes *w) {
    size_t bytes = kn_matrix_bytes(converted_type(m, quant), m->rows, m->cols);
    w->pack += converted_type(m, quant) != m->type ? bytes : 0;
    return bytes;
}

static void measure(const model_config *config, const tensor_table *table, model_quant quant, weight_sizes *w) {
    for (const matrix_tensor *m = table->matrices; m < table->matrices + table->matrix_count; m++) {
        size_t bytes = kn_matrix_bytes(bound_type(m, quant), m->source.rows, m->source.cols);
        if (m->use == MATRIX_EMBEDDING)
            w->embedding += bytes;
        else if (m->part >= config->layer_count)
            *(m->part == MODEL_TOWER ? &w->tower : &w->head) += bytes;
        else
            w->layers[m->part] += bytes;
        w->pack += quant != QUANT_NONE && m->use != MATRIX_EMBEDDING ? bytes : 0;
    }
    for (size_t i = 0; i < table->vector_count; i++)
        w->vectors += table->vectors[i].length * sizeof(float);
    for (const wc_expert *e = table->experts; e < table->experts + table->expert_count; e++) {
        size_t bytes = measure_expert_matrix(&e->gate, quant, w) + measure_expert_matrix(&e->up, quant, w) +
                       measure_expert_matrix(&e->down, quant, w);
        w->experts += bytes;
        w->largest_expert = kd_max(w->largest_expert, bytes);
    }
    for (size_t i = 0; i < config->layer_count; i++) {
        w->all_layers += w->layers[i];
        w->expert_layers += config->layers[i].moe;
    }
    w->expert_count = w->expert_layers * config->moe.experts;
}

typedef struct planner {
    const model_config *config;
    const plan_request *request;
    state_layout layout;
    memory_plan *plan;
    size_t spare;
} planner;

/* Raises a part of the plan to `bytes`, if the spare memory covers that. */
static bool grow(planner *p, size_t *part, size_t bytes) {
    if (bytes > *part + p->spare)
        return false;
    p->spare = p->spare + *part - bytes;
    *part = bytes;
    return true;
}

/* The memory for the layers from `first`, which stream: the largest of them, or with the one that is read ahead. */
static size_t window_bytes(const planner *p, size_t first, bool ahead) {
    const size_t *layers = p->plan->weights.layers;
    size_t most = 0;
    for (size_t i = first; i < p->config->layer_count; i++) {
        size_t next = plan_next_streamed(i, first, p->config->layer_count);
        most = kd_max(most, layers[i] + (ahead && next != i ? layers[next] : 0));
    }
    return most;
}

/* If the spare memory covers it, keeps the first `count` layers resident and reads the others ahead. */
static bool keep_layers(planner *p, size_t count) {
    size_t window = window_bytes(p, count, true), bytes = window;
    for (size_t i = 0; i < count; i++)
        bytes += p->plan->weights.layers[i];
    if (!grow(p, &p->plan->layer_bytes, bytes))
        return false;
    p->plan->resident_layers = count;
    p->plan->window_bytes = window;
    return true;
}

static size_t store_bytes(const weight_sizes *w, size_t slots) {
    return kd_min(slots * wc_store_slot_bytes(w->largest_expert), w->experts);
}

static size_t scratch_bytes(const planner *p, size_t long_rows) {
    return p->request->workspace + model_pass_bytes(p->config, p->plan->quant, kd_min(long_rows, STEP_ROWS)) +
           model_pass_bytes(p->config, p->plan->quant, long_rows);
}

static size_t state_bytes(const planner *p, size_t context) {
    size_t image = kd_min(context, LEAST_IMAGE_TOKENS);
    size_t image_bytes = vision_job_bytes(p->config, image) + image * p->config->hidden * sizeof(float);
    return WORKING_STATES * p->layout.state_bytes + WORKING_JOURNAL_PAGES * p->layout.journal_bytes +
           (kd_div_up(context, MODEL_PAGE_POSITIONS) + 2) * p->layout.page_bytes +
           (p->config->vision.present ? image_bytes : 0);
}

/* The spare memory that a resident model needs, so that it is of more use than one that streams a little. */
static size_t useful_spare(const planner *p) {
    size_t longer_steps = scratch_bytes(p, USEFUL_ROWS) - scratch_bytes(p, LEAST_ROWS);
    size_t more_state = state_bytes(p, USEFUL_CONTEXT) - state_bytes(p, LEAST_CONTEXT);
    return 2 * kd_max(longer_steps, p->request->context ? 0 : more_state);
}

static int start_with_least(planner *p, kd_error *err) {
    const model_config *c = p->config;
    const plan_request *request = p->request;
    memory_plan *plan = p->plan;
    const weight_sizes *w = &plan->weights;
    if (request->context > c->max_positions)
        return kd_fail(err, -EINVAL, "--context %zu is more than the model's %zu", request->context, c->max_positions);
    plan->budget.context = request->context ?: kd_min(LEAST_CONTEXT, c->max_positions);
    size_t state = state_bytes(p, plan->budget.context);
    if (request->state_memory && request->state_memory < state)
        return kd_fail(err, -EINVAL, "--state-memory %s is too small: a context of %zu tokens needs at least %zuM",
                       kd_size_format(request->state_memory).text, plan->budget.context, kd_div_up(state, KD_MIB));
    plan->budget.state_bytes = request->state_memory ?: state;
    plan->budget.long_rows = LEAST_ROWS;
    plan->scratch = scratch_bytes(p, LEAST_ROWS);
    plan->daemon = DAEMON_BYTES + c->vocab * BYTES_PER_VOCABULARY_ENTRY + w->expert_count * BYTES_PER_EXPERT;
    plan->layer_bytes = plan->window_bytes = window_bytes(p, 0, false);
    plan->expert_bytes = store_bytes(w, LEAST_SLOTS);
    size_t fixed = kd_add_capped(plan->budget.state_bytes,
                                 plan->daemon + plan->scratch + w->embedding + w->head + w->vectors + w->tower);
    plan->least = kd_add_capped(fixed, plan->layer_bytes + plan->expert_bytes);
    plan->resident = kd_add_capped(fixed, w->all_layers + w->experts + useful_spare(p));
    if (request->memory < plan->least)
        return kd_fail(err, -ENOMEM,
                       "a memory budget of %s is too small: at %s, with a context of %zu tokens, the least that would "
                       "do is --memory %zuM",
                       kd_size_format(request->memory).text, MODEL_QUANT_NAMES[plan->quant], plan->budget.context,
                       kd_div_up(plan->least, KD_MIB));
    p->spare = request->memory - plan->least;
    return 0;
}

static void lengthen_steps(planner *p, size_t most_rows, size_t share) {
    size_t allowed = p->plan->scratch + share, *rows = &p->plan->budget.long_rows;
    while (*rows < most_rows && scratch_bytes(p, 2 * *rows) <= allowed)
        *rows *= 2;
    grow(p, &p->plan->scratch, scratch_bytes(p, *rows));
    p->plan->budget.step_rows = kd_min(*rows, STEP_ROWS);
}

/* The longest context's pages may take three quarters of what state has beyond the least. */
static void widen_state(planner *p, size_t share) {
    model_budget *budget = &p->plan->budget;
    if (!p->request->state_memory)
        grow(p, &budget->state_bytes, budget->state_bytes + share);
    if (p->request->context)
        return;
    size_t beyond = budget->state_bytes - state_bytes(p, budget->context);
    size_t pages = p->layout.page_bytes ? beyond / 4 * 3 / p->layout.page_bytes : p->config->max_positions;
    budget->context = kd_min(budget->context + pages * MODEL_PAGE_POSITIONS / 1024 * 1024, p->config->max_positions);
}

static void keep_weights(planner *p) {
    memory_plan *plan = p->plan;
    const weight_sizes *w = &plan->weights;
    size_t layers = p->config->layer_count;
    while (layers > 0 && !keep_layers(p, layers))
        layers--;
    if (grow(p, &plan->expert_bytes, w->experts))
        return;
    size_t slot = wc_store_slot_bytes(w->largest_expert);
    plan->expert_slots = (plan->expert_bytes + p->spare) / slot;
    grow(p, &plan->expert_bytes, plan->expert_slots * slot);
}

static void widen_buffers(planner *p) {
    grow(p, &p->plan->daemon, p->plan->daemon + kd_min(p->spare / 32, MOST_BUFFER_BYTES));
}

static void plan_resident(planner *p) {
    keep_weights(p);
    lengthen_steps(p, RESIDENT_LONG_ROWS, p->spare / 2);
    widen_buffers(p);
    size_t useful = kd_max(p->request->memory / 4, 2 * state_bytes(p, p->config->max_positions));
    widen_state(p, kd_min(p->spare, useful));
}

static void plan_streaming(planner *p) {
    keep_layers(p, 0);
    grow(p, &p->plan->expert_bytes, store_bytes(&p->plan->weights, kd_max(p->config->moe.chosen, LEAST_SLOTS)));
    widen_buffers(p);
    size_t spare = p->spare;
    lengthen_steps(p, STREAMING_LONG_ROWS, spare / 3);
    widen_state(p, spare / 8);
    keep_weights(p);
}

int plan_make(const model_config *config, const tensor_table *table, model_quant quant, const plan_request *request,
              memory_plan *plan, kd_error *err) {
    if (quant != QUANT_NONE && table->unquantizable.code)
        return kd_fail(err, -ENOTSUP, "--quant %s cannot convert this model, but --quant none runs it: %s",
                       MODEL_QUANT_NAMES[quant], table->unquantizable.message);
    *plan = (memory_plan){.quant = quant, .memory = request->memory};
    measure(config, table, quant, &plan->weights);
    planner p = {.config = config, .request = request, .plan = plan};
    state_layout_make(config, quant, &p.layout);
    KD_TRY(start_with_least(&p, err));
    if (request->memory >= plan->resident)
        plan_resident(&p);
    else
        plan_streaming(&p);
    plan->budget.streaming = plan->expert_slots > 0 || plan->resident_layers < config->layer_count;
    return 0;
}

model_quant plan_choose_quant(const model_config *config, const tensor_table *table, const plan_request *request) {
    weight_sizes stored = {0};
    measure(config, table, QUANT_NONE, &stored);
    if (table->unquantizable.code ||
        stored.all_layers + stored.head + stored.tower + stored.experts <= TINY_MODEL_BYTES)
        return QUANT_NONE;
    memory_plan q8;
    if (plan_make(config, table, QUANT_Q8, request, &q8, NULL) < 0 || q8.resident_layers < config->layer_count)
        return QUANT_Q4;
    bool experts_converted = q8.weights.experts != stored.experts;
    return experts_converted && q8.expert_slots > 0 ? QUANT_Q4 : QUANT_Q8;
}
