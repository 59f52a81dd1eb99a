// Several callers run random lists of launches on the pool at once. Work-groups read and write plain memory, in an order that
// only the pool keeps. It follows kernels/native/pool.c.
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CALLERS = 3, JOBS = 400, LAUNCHES = 24, WORK_GROUPS = 6, WAITS = 3 };

static void *allocate_lock(void) {
    sem_t *lock = malloc(sizeof *lock);
    sem_init(lock, 0, 1);
    return lock;
}
static int acquire_lock(void *lock, int waits) { return !(waits ? sem_wait(lock) : sem_trywait(lock)); }
static void release_lock(void *lock) { sem_post(lock); }

typedef struct { void (*function)(void *), *argument; } Start;
static void *enter_thread(void *start) { return ((Start *)start)->function(((Start *)start)->argument), NULL; }

static unsigned long start_thread(void (*function)(void *), void *argument) {
    Start *start = malloc(sizeof *start);
    *start = (Start){function, argument};
    pthread_t thread;
    return pthread_create(&thread, NULL, enter_thread, start) || pthread_detach(thread) ? -1 : 0;
}

// In OpenMP's place.
typedef struct { Start start; int number; pthread_t thread; } Member;
static _Thread_local int number_in_work_group;
static int own_number(void) { return number_in_work_group; }
static void *enter_work_group(void *member) { return number_in_work_group = ((Member *)member)->number, enter_thread(member); }

static void in_parallel(void (*function)(void *), void *argument, unsigned threads, unsigned flags) {
    Member members[threads];
    for (int i = 1; i < threads; i++) {
        members[i] = (Member){{function, argument}, i};
        pthread_create(&members[i].thread, NULL, enter_work_group, members + i);
    }
    function(argument);
    for (int i = 1; i < threads; i++) pthread_join(members[i].thread, NULL);
}

typedef struct {
    Launch launches[LAUNCHES];
    Number after[LAUNCHES][WAITS], progress[LAUNCHES][2];
    unsigned sums[LAUNCHES][WORK_GROUPS];
} Work;

// Its first step is the launch's number. Some work-groups are so slow that the other threads fall asleep.
static void add_up(int number, int is_slow, int unused, int work_group, int work_groups, const Number *slots) {
    Work *work = (Work *)slots;
    unsigned sum = number * WORK_GROUPS + work_group + 1;
    for (int i = 0; i < work->launches[number].waits; i++)
        for (int other = 0; other < WORK_GROUPS; other++) sum = sum * 31 + work->sums[work->after[number][i]][other];
    if (is_slow && work_group == work_groups - 1) usleep(1000);
    work->sums[number][work_group] += sum;
}

static void *call(void *first_seed) {
    unsigned seed = (size_t)first_seed;
    for (int turn = 0; turn < JOBS; turn++) {
        Work *both = calloc(2, sizeof *both);
        for (Work *work = both; work < both + 2; work++) {
            unsigned same = seed;
            for (int n = 0; n < LAUNCHES; n++) {
                for (int i = 0; i < WAITS && n; i++) work->after[n][i] = rand_r(&same) % n;
                work->launches[n] = (Launch){add_up, (Number *)work, n, rand_r(&same) % 100 == 0, 1,
                                             1 + rand_r(&same) % WORK_GROUPS, rand_r(&same) % WORK_GROUPS,
                                             (Progress *)work->progress[n], work->after[n], n ? rand_r(&same) % 4 : 0};
            }
            Job job = {work->launches, LAUNCHES, work == both ? 1 : 2 + rand_r(&seed) % 7, work->progress[0],
                       2 * LAUNCHES, 0, turn % 3 == 0, turn % 5 ? NULL : in_parallel, own_number};
            Crew crew;
            hire(&crew, &job);
            run_job(&crew);
        }
        if (__builtin_memcmp(both[0].sums, both[1].sums, sizeof both->sums)) puts("A sum is wrong."), exit(1);
        free(both);
        if (turn % 50 == 0) usleep(2000);
    }
    return NULL;
}

int main(void) {
    begin_pool(&(Threading){allocate_lock, acquire_lock, release_lock, start_thread});
    pthread_t callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++) pthread_create(callers + i, NULL, call, (void *)(i + 1));
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    puts("All sums are right.");
}
