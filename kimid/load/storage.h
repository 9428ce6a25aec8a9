/* storage.h - carries a plan out: puts each weight where the plan says, and brings in those that stream. */
#pragma once

#include "kimid/load/meter.h"
#include "kimid/load/plan.h"
#include "weights-cache/pack.h"
#include "weights-cache/region.h"

/* Regions go by a matrix's part, and one more holds the routed experts when they are resident. */
enum { EXPERT_REGION = MODEL_TOWER + 1, REGION_COUNT };

typedef struct storage {
    model_residency residency;
    /* The caller fills these in, and they outlive the storage. */
    const model_config *config;
    const memory_plan *plan;
    const tensor_table *table;
    wc_pack *pack; /* NULL at full precision */
    wc_io *io;
    size_t threads;

    wc_region regions[REGION_COUNT];
    enum { ABSENT, ARRIVING, PRESENT } presence[REGION_COUNT];
    wc_store *store; /* NULL when the experts are resident */
} storage;

/* Maps and binds the table's matrices, and brings in those that stay. Release `s` after a failure too. */
int storage_load(storage *s, meter *m, kd_error *err);
void storage_release(storage *s);

/* The weights of an expert that is resident, or held in the store. It may wait for the disk. */
int storage_expert(storage *s, size_t expert, kn_mlp_weights *out, kd_error *err);
