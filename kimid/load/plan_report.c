/* plan_report.c - a memory plan, for people and for programs. */
#include <stdarg.h>
#include <stdio.h>

#include "base/size_text.h"
#include "kimid/load/plan.h"

/* What follows from a plan. */
typedef struct figures {
    size_t dense, dense_memory;
    size_t resident_experts;
    size_t used_per_token;
    size_t disk_per_token; /* if every expert is as likely as the next */
} figures;

static figures work_out(const memory_plan *plan, const model_config *config) {
    const weight_sizes *w = &plan->weights;
    size_t ends = w->embedding + w->head + w->vectors;
    size_t routed = w->expert_layers * config->moe.chosen * w->largest_expert;
    figures f = {
        .dense = ends + w->all_layers,
        .dense_memory = ends + plan->layer_bytes,
        .resident_experts = plan->expert_slots ?: w->expert_count,
        .used_per_token = w->head + w->vectors + w->all_layers + routed,
    };
    if (plan->expert_slots)
        f.disk_per_token = routed / w->expert_count * (w->expert_count - plan->expert_slots);
    for (size_t i = plan->resident_layers; i < config->layer_count; i++)
        f.disk_per_token += w->layers[i];
    return f;
}

__attribute__((format(printf, 4, 5))) static void line(kd_buffer *out, const char *label, size_t bytes,
                                                       const char *format, ...) {
    char remark[160];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(remark, sizeof remark, format, arguments);
    va_end(arguments);
    kd_buffer_printf(out, "%-16s %10s  %s\n", label, kd_size_format(bytes).text, remark);
}

void plan_write_text(const memory_plan *plan, const model_config *config, kd_buffer *out) {
    const weight_sizes *w = &plan->weights;
    figures f = work_out(plan, config);
    line(out, "memory budget", plan->memory, "%s runs it, and %s keeps every weight resident",
         kd_size_format(plan->least).text, kd_size_format(plan->resident).text);
    if (plan->resident_layers == config->layer_count)
        line(out, "  dense weights", f.dense_memory, "all resident");
    else
        line(out, "  dense weights", f.dense_memory, "of %s: %zu of %zu layers are resident, and the rest stream",
             kd_size_format(f.dense).text, plan->resident_layers, config->layer_count);
    if (plan->expert_slots)
        line(out, "  experts", plan->expert_bytes, "of %s: %zu of %zu are resident, and the rest stream",
             kd_size_format(w->experts).text, plan->expert_slots, w->expert_count);
    else
        line(out, "  experts", plan->expert_bytes, "all %zu resident", w->expert_count);
    if (config->vision.present)
        line(out, "  vision tower", w->tower, "read when the first image arrives");
    line(out, "  state", plan->budget.state_bytes, "a context holds up to %zu tokens", plan->budget.context);
    line(out, "  scratch", plan->scratch, "for steps of up to %zu tokens", plan->budget.long_rows);
    line(out, "  daemon", plan->daemon, "program, vocabulary and buffers");
    if (plan->budget.streaming)
        line(out, "read per token", f.used_per_token, "about %s of it from the disk",
             kd_size_format(f.disk_per_token).text);
    else
        line(out, "read per token", f.used_per_token, "all from memory");
    if (w->pack)
        line(out, "pack file", w->pack, "on the disk, written once");
}

size_t plan_token_bytes(const memory_plan *plan, const model_config *config) {
    return work_out(plan, config).used_per_token;
}

json_t *plan_to_json(const memory_plan *plan, const model_config *config) {
    const weight_sizes *w = &plan->weights;
    figures f = work_out(plan, config);
    const struct {
        const char *key;
        size_t value;
    } fields[] = {
        {"context", plan->budget.context},
        {"budget_bytes", plan->memory},
        {"least_budget_bytes", plan->least},
        {"resident_budget_bytes", plan->resident},
        {"dense_bytes", f.dense_memory},
        {"expert_bytes", plan->expert_bytes},
        {"vision_bytes", w->tower},
        {"state_bytes", plan->budget.state_bytes},
        {"scratch_bytes", plan->scratch},
        {"daemon_bytes", plan->daemon},
        {"all_dense_bytes", f.dense},
        {"all_expert_bytes", w->experts},
        {"layers", config->layer_count},
        {"resident_layers", plan->resident_layers},
        {"experts", w->expert_count},
        {"resident_experts", f.resident_experts},
        {"step_rows", plan->budget.step_rows},
        {"long_rows", plan->budget.long_rows},
        {"token_bytes", f.used_per_token},
        {"token_disk_bytes", f.disk_per_token},
        {"pack_bytes", w->pack},
    };
    json_auto_t *object = json_pack("{sb}", "streaming", plan->budget.streaming);
    for (size_t i = 0; i < KD_LEN(fields); i++)
        if (json_object_set_new(object, fields[i].key, json_integer((json_int_t)fields[i].value)) < 0)
            return NULL;
    return KD_MOVE(object);
}
