#include <criterion/criterion.h>
#include <semaphore.h>

#include "base/numbers.h"
#include "kimid/request/workers.h"

static sem_t entered, gate;
static char order[16];
static size_t ran;

static void set_up(void) {
    sem_init(&entered, 0, 0);
    sem_init(&gate, 0, 0);
}

TestSuite(workers, .init = set_up, .timeout = 60);

static void wait_at_gate(void *context) {
    (void)context;
    sem_post(&entered);
    sem_wait(&gate);
}

static void note(void *name) {
    order[ran++] = *(const char *)name;
}

Test(workers, lanes_take_turns_and_each_keeps_its_order) {
    workers *pool;
    cr_assert_eq(workers_start("test", 1, &pool, NULL), 0);
    work blocker = {.run = wait_at_gate};
    workers_post(pool, &blocker);
    sem_wait(&entered);

    char names[] = "abcdXY1";
    const uint64_t lanes[] = {1, 1, 1, 1, 2, 2, 3};
    work items[KD_LEN(lanes)];
    for (size_t i = 0; i < KD_LEN(lanes); i++) {
        items[i] = (work){.run = note, .context = &names[i], .lane = lanes[i]};
        workers_post(pool, &items[i]);
    }
    sem_post(&gate);
    workers_stop(pool);
    cr_assert_str_eq(order, "aX1bYcd");
}

static void open_gate(void *context) {
    (void)context;
    sem_post(&gate);
    sem_post(&gate);
}

/* If the first lane took both threads, nothing would be left to open the gate. */
Test(workers, one_lane_never_holds_every_thread) {
    workers *pool;
    cr_assert_eq(workers_start("test", 2, &pool, NULL), 0);
    work slow[2] = {{.run = wait_at_gate, .lane = 1}, {.run = wait_at_gate, .lane = 1}};
    workers_post(pool, &slow[0]);
    workers_post(pool, &slow[1]);
    sem_wait(&entered);
    work other = {.run = open_gate, .lane = 2};
    workers_post(pool, &other);
    workers_stop(pool);
    cr_assert_eq(sem_trywait(&entered), 0, "the lane's second work never ran");
}
