// Runs a list of launches on the caller's thread and on helpers that the whole process shares.
//
// Each team has a home thread, so that its data stays in one core's cache. A thread that has waited a little takes
// whatever is left of the earliest launch. So a helper that is asleep, busy elsewhere or never started holds up nothing.
// It includes no header: threads and locks are the host's own, which Python has on every system.

typedef long long Number;

#define EXPORTED __attribute__((visibility("default")))
#define CACHE_LINE 128
#define MOST_HELPERS 1023

// Counted in turns of `relax`, which take some tens of nanoseconds.
#define TURNS_BEFORE_STEALING 128
#define TURNS_BEFORE_SLEEPING 4096

typedef struct {
    void *(*allocate_lock)(void);
    int (*acquire_lock)(void *lock, int waits);
    void (*release_lock)(void *lock);
    unsigned long (*start_thread)(void (*function)(void *), void *argument);
} Threading;

typedef void Entry(int first_step, int step_count, int column_teams, int team, int teams, const Number *slots);

typedef struct {
    int done;        // teams
    char claimed[];  // by team
} Progress;

// tnn/_runtimes/native/pool.py lays these two out.
typedef struct {
    Entry *entry;
    const Number *slots;
    Number first_step, step_count, column_teams, teams;
    Number home;  // The thread of team 0.
    Progress *progress;
    const Number *after, waits;  // The earlier launches that it waits for.
} Launch;

typedef struct {
    const Launch *launches;
    Number count, threads;
    Number *progress, progress_size;  // All the launches'.
    Number is_cancelled;
} Job;

typedef struct {
    void *lock;  // It is held, except from a wake-up until the sleeper has it.
    int is_asleep;
} Sleeper;

typedef struct Crew Crew;
enum { ABSENT, FREE, HELD, OFFERED, WORKING, FINISHED };

typedef struct {
    _Alignas(CACHE_LINE) int state;
    int seat;
    Crew *crew;
    _Alignas(CACHE_LINE) Sleeper self, caller;  // A caller sleeps only while it has a helper, so it borrows that.
} Helper;

struct Crew {
    Job *job;
    int size;
    Helper *helpers[MOST_HELPERS];
};

static Threading host;
static Helper helpers[MOST_HELPERS];

#define LOAD(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
#define EXCHANGE(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)

static int change(int *state, int from, int to) {
    return LOAD(state) == from && __atomic_compare_exchange_n(state, &from, to, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

// Kernels round to nearest, trap nothing, and take subnormal numbers for zero, which would slow them many times over.
#if defined(__x86_64__)
#define KERNELS_MODE 0x9fc0
static void relax(void) { __builtin_ia32_pause(); }
static Number swap_float_mode(Number mode) {
    const Number before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    return before;
}
#else
#define KERNELS_MODE (1 << 24)
static void relax(void) { __asm__ volatile("isb"); }
static Number swap_float_mode(Number mode) {
    Number before;
    __asm__ volatile("mrs %0, fpcr\n msr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
#endif

// It may wake early. Whoever clears the flag decides whether the lock is released.
#define SLEEP_UNLESS(sleeper, condition) \
    do { \
        STORE(&(sleeper)->is_asleep, 1); \
        if (!(condition) || !EXCHANGE(&(sleeper)->is_asleep, 0)) host.acquire_lock((sleeper)->lock, 1); \
    } while (0)

static void wake(Sleeper *sleeper) {
    if (LOAD(&sleeper->is_asleep) && EXCHANGE(&sleeper->is_asleep, 0)) host.release_lock(sleeper->lock);
}

static void await_state(Helper *helper, int state, Sleeper *sleeper) {
    for (int turns = 0; LOAD(&helper->state) != state; turns += turns < TURNS_BEFORE_SLEEPING)
        if (turns < TURNS_BEFORE_SLEEPING) relax();
        else SLEEP_UNLESS(sleeper, LOAD(&helper->state) == state);
}

static void run_team(const Job *job, const Launch *launch, int team) {
    if (!LOAD(&job->is_cancelled))
        launch->entry(launch->first_step, launch->step_count, launch->column_teams, team, launch->teams, launch->slots);
}

// Whether the team was still to be had. All that the launch waits for must be done.
static int take_team(const Crew *crew, const Launch *launch, int team) {
    Progress *const progress = launch->progress;
    if (EXCHANGE(&progress->claimed[team], 1)) return 0;
    run_team(crew->job, launch, team);
    if (__atomic_add_fetch(&progress->done, 1, __ATOMIC_SEQ_CST) == launch->teams) {
        wake(&crew->helpers[0]->caller);
        for (int i = 0; i < crew->size; i++) wake(&crew->helpers[i]->self);
    }
    return 1;
}

static int is_done(const Launch *launch) { return LOAD(&launch->progress->done) == launch->teams; }

static int steal(const Crew *crew, const Launch *launch) {
    for (int team = launch->teams - 1; team >= 0; team--)
        if (!LOAD(&launch->progress->claimed[team]) && take_team(crew, launch, team)) return 1;
    return 0;
}

// All launches before `*earliest` are done. So that one can always run, and no thread waits for ever.
static void await_launch(const Crew *crew, const Launch *launch, const Launch **earliest, Sleeper *sleeper) {
    for (int turns = 0; !is_done(launch); turns++) {
        if (turns % TURNS_BEFORE_STEALING < TURNS_BEFORE_STEALING - 1) {
            relax();
            continue;
        }
        for (; *earliest < launch && is_done(*earliest); ++*earliest) turns = -1;
        if (steal(crew, *earliest)) turns = -1;
        else if (turns >= TURNS_BEFORE_SLEEPING) {
            SLEEP_UNLESS(sleeper, is_done(launch) || is_done(*earliest));
            turns = -1;
        }
    }
}

// The caller has seat 0, and stays to the end.
static void work(const Crew *crew, int seat, Sleeper *sleeper) {
    const Launch *const first = crew->job->launches, *const end = first + crew->job->count, *earliest = first;
    const int seats = crew->size + 1;
    for (const Launch *launch = first; launch < end; launch++) {
        int team = (seat + seats - (int)launch->home % seats) % seats;
        for (Number i = 0; team < launch->teams && i < launch->waits; i++)
            await_launch(crew, first + launch->after[i], &earliest, sleeper);
        for (; team < launch->teams; team += seats) take_team(crew, launch, team);
    }
    for (const Launch *launch = end - 1; !seat && launch >= earliest; launch--)
        await_launch(crew, launch, &earliest, sleeper);
}

static void help(void *argument) {
    Helper *const helper = argument;
    swap_float_mode(KERNELS_MODE);
    for (;;) {
        await_state(helper, OFFERED, &helper->self);
        if (!change(&helper->state, OFFERED, WORKING)) continue;
        work(helper->crew, helper->seat, &helper->self);
        STORE(&helper->state, FINISHED);
        wake(&helper->caller);
    }
}

static int make_sleeper(Sleeper *sleeper) {
    *sleeper = (Sleeper){host.allocate_lock(), 0};
    return sleeper->lock && host.acquire_lock(sleeper->lock, 0);
}

static int start(Helper *helper) {
    if (!change(&helper->state, ABSENT, HELD)) return 0;
    return make_sleeper(&helper->self) && make_sleeper(&helper->caller)
           && host.start_thread(help, helper) != (unsigned long)-1;
}

// Those that are free. Jobs that run at once share the helpers, and so start no more threads than the largest wants.
static void hire(Crew *crew, Job *job) {
    crew->job = job, crew->size = 0;
    for (Helper *helper = helpers; helper < helpers + MOST_HELPERS && helper - helpers < job->threads - 1; helper++)
        if (change(&helper->state, FREE, HELD) || start(helper)) crew->helpers[crew->size++] = helper;
}

static void run_job(Crew *crew) {
    Job *const job = crew->job;
    const Number mode = swap_float_mode(KERNELS_MODE);
    if (!crew->size)
        for (const Launch *launch = job->launches; launch < job->launches + job->count; launch++)
            for (int team = 0; team < launch->teams; team++) run_team(job, launch, team);
    else {
        for (Number i = 0; i < job->progress_size; i++) job->progress[i] = 0;
        for (int i = 0; i < crew->size; i++) {
            Helper *const helper = crew->helpers[i];
            helper->crew = crew, helper->seat = i + 1;
            STORE(&helper->state, OFFERED);
            wake(&helper->self);
        }
        work(crew, 0, &crew->helpers[0]->caller);
        for (int i = 0; i < crew->size; i++) {
            Helper *const helper = crew->helpers[i];
            if (!change(&helper->state, OFFERED, FINISHED)) await_state(helper, FINISHED, &helper->caller);
        }
        for (int i = 0; i < crew->size; i++) STORE(&crew->helpers[i]->state, FREE);
    }
    swap_float_mode(mode);
}

// Also in a forked child, to which no helper came along.
EXPORTED void begin_pool(const Threading *threading) {
    host = *threading;
    for (int i = 0; i < MOST_HELPERS && helpers[i].state != ABSENT; i++) helpers[i].state = ABSENT;
}
