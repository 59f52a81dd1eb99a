// Runs a list of launches on the caller's thread and on helpers that the whole process shares.
//
// Each work-group has a home thread, so that its data stays in one core's cache. A thread that has waited a little
// takes what is left of the earliest launch. So a helper that is asleep, busy or never started holds up nothing.
// It includes no header: threads and locks are the host's own, which Python has on every system.

typedef long long Number;

#define EXPORTED __attribute__((visibility("default")))
#define CACHE_LINE 128
#define MOST_HELPERS 1023

// Microseconds that a thread spins for.
#define BEFORE_STEALING 2
#define BEFORE_SLEEPING 200

typedef struct {
    void *(*allocate_lock)(void);
    int (*acquire_lock)(void *lock, int waits);
    void (*release_lock)(void *lock);
    unsigned long (*start_thread)(void (*function)(void *), void *argument);
} Threading;

typedef void Entry(int first_step, int step_count, int column_work_groups, int work_group, int work_groups,
                   const Number *slots);

typedef struct {
    int done;        // work-groups
    char claimed[];  // by work-group
} Progress;

// tnn/_runtimes/native/pool.py lays these two out.
typedef struct {
    Entry *entry;
    const Number *slots;
    Number first_step, step_count, column_work_groups, work_groups;
    Number home;  // The thread of work-group 0.
    Progress *progress;
    const Number *after;  // The earlier launches that it waits for,
    Number waits;         // and how many they are.
} Launch;

typedef struct {
    const Launch *launches;
    Number count, threads;
    Number *progress, progress_size;  // All the launches'.
    Number is_cancelled;
    Number is_brief;  // It would be over before a helper had woken.
    // OpenMP's GOMP_parallel and omp_get_thread_num, if its threads are to stand in for the helpers' own.
    void (*in_parallel)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
    int (*own_number)(void);
} Job;

typedef struct {
    void *lock;  // It is held, except from a wake-up until the sleeper has it.
    int is_asleep;
} Sleeper;

typedef struct Crew Crew;
enum { ABSENT, FREE, HELD };
enum { IDLE, OFFERED, WORKING };

// A helper keeps reading its state while it spins, so all else lies in other cache lines.
typedef struct {
    _Alignas(CACHE_LINE) int holder, has_thread;  // Only callers use these.
    _Alignas(CACHE_LINE) int state;
    int seat;
    Crew *crew;
    // For between jobs, and within one. A caller sleeps only while it has a helper, so it borrows the third.
    _Alignas(CACHE_LINE) Sleeper idle, self, caller;
} Helper;

struct Crew {
    Job *job;
    int size;
    Helper *helpers[MOST_HELPERS];
};

static Threading host;
static Helper helpers[MOST_HELPERS];
static int is_forked;
static Number last_end;  // Of a job that could use helpers.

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
static Number ticks(void) { return __builtin_ia32_rdtsc(); }
static Number ticks_in(int microseconds) { return 3000 * microseconds; }  // Near enough, from 1.5 to 5 GHz.
static Number swap_float_mode(Number mode) {
    const Number before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    return before;
}
#else
#define KERNELS_MODE (1 << 24)
static void relax(void) { __asm__ volatile("isb"); }
#define SYSTEM_REGISTER(name) ({ Number value; __asm__ volatile("mrs %0, " name : "=r"(value)); value; })
static Number ticks(void) { return SYSTEM_REGISTER("cntvct_el0"); }
static Number ticks_in(int microseconds) { return SYSTEM_REGISTER("cntfrq_el0") * microseconds / 1000000; }
static Number swap_float_mode(Number mode) {
    const Number before = SYSTEM_REGISTER("fpcr");
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
    return before;
}
#endif

// A clock that has jumped back counts as late.
static int have_passed(int microseconds, Number since) {
    return (unsigned long long)(ticks() - since) > ticks_in(microseconds);
}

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
    for (Number since = ticks(); LOAD(&helper->state) != state; relax())
        if (have_passed(BEFORE_SLEEPING, since)) {
            SLEEP_UNLESS(sleeper, LOAD(&helper->state) == state);
            since = ticks();
        }
}

static void run_work_group(const Job *job, const Launch *launch, int work_group) {
    if (!LOAD(&job->is_cancelled))
        launch->entry(launch->first_step, launch->step_count, launch->column_work_groups, work_group,
                      launch->work_groups, launch->slots);
}

// Whether the work-group was still to be had. All that the launch waits for must be done.
static int take_work_group(const Crew *crew, const Launch *launch, int work_group) {
    Progress *const progress = launch->progress;
    if (EXCHANGE(&progress->claimed[work_group], 1)) return 0;
    run_work_group(crew->job, launch, work_group);
    if (__atomic_add_fetch(&progress->done, 1, __ATOMIC_SEQ_CST) == launch->work_groups) {
        wake(&crew->helpers[0]->caller);
        for (int i = 0; i < crew->size; i++) wake(&crew->helpers[i]->self);
    }
    return 1;
}

static int is_done(const Launch *launch) { return LOAD(&launch->progress->done) == launch->work_groups; }

static int steal(const Crew *crew, const Launch *launch) {
    for (int work_group = launch->work_groups - 1; work_group >= 0; work_group--)
        if (!LOAD(&launch->progress->claimed[work_group]) && take_work_group(crew, launch, work_group)) return 1;
    return 0;
}

// All launches before `*earliest` are done. So that one can always run, and no thread waits for ever.
static void await_launch(const Crew *crew, const Launch *launch, const Launch **earliest, Sleeper *sleeper) {
    if (is_done(launch)) return;
    for (Number since = ticks(); !is_done(launch); relax()) {
        if (!have_passed(BEFORE_STEALING, since)) continue;
        const Launch *const before = *earliest;
        while (*earliest < launch && is_done(*earliest)) ++*earliest;
        if (steal(crew, *earliest) || *earliest != before) since = ticks();
        else if (have_passed(BEFORE_SLEEPING, since)) {
            SLEEP_UNLESS(sleeper, is_done(launch) || is_done(*earliest));
            since = ticks();
        }
    }
}

// The caller has seat 0, and stays to the end.
static void work(const Crew *crew, int seat, Sleeper *sleeper) {
    const Launch *const first = crew->job->launches, *const end = first + crew->job->count, *earliest = first;
    const int seats = crew->size + 1;
    for (const Launch *launch = first; launch < end; launch++) {
        int work_group = (seat + seats - (int)launch->home % seats) % seats;
        for (Number i = 0; work_group < launch->work_groups && i < launch->waits; i++)
            await_launch(crew, first + launch->after[i], &earliest, sleeper);
        for (; work_group < launch->work_groups; work_group += seats) take_work_group(crew, launch, work_group);
    }
    for (const Launch *launch = end - 1; !seat && launch >= earliest; launch--)
        await_launch(crew, launch, &earliest, sleeper);
}

static void help(void *argument) {
    Helper *const helper = argument;
    swap_float_mode(KERNELS_MODE);
    for (;;) {
        await_state(helper, OFFERED, &helper->idle);
        if (!change(&helper->state, OFFERED, WORKING)) continue;
        work(helper->crew, helper->seat, &helper->self);
        STORE(&helper->state, IDLE);
        wake(&helper->caller);
    }
}

static void stand_in(void *argument) {
    const Crew *const crew = argument;
    const int seat = crew->job->own_number();
    const Number mode = swap_float_mode(KERNELS_MODE);
    work(crew, seat, seat ? &crew->helpers[seat - 1]->self : &crew->helpers[0]->caller);
    swap_float_mode(mode);
}

static int make_sleeper(Sleeper *sleeper) {
    *sleeper = (Sleeper){host.allocate_lock(), 0};
    return sleeper->lock && host.acquire_lock(sleeper->lock, 0);
}

static int make_helper(Helper *helper) {
    if (!change(&helper->holder, ABSENT, HELD)) return 0;
    helper->state = IDLE, helper->has_thread = 0;
    return make_sleeper(&helper->idle) && make_sleeper(&helper->self) && make_sleeper(&helper->caller);
}

// Those that are free. Jobs that run at once share the helpers, and so start no more threads than the largest wants.
static void hire(Crew *crew, Job *job) {
    crew->job = job, crew->size = 0;
    if (is_forked) job->in_parallel = 0;  // OpenMP would wait for the parent's threads.
    if (job->is_brief && have_passed(BEFORE_SLEEPING, LOAD(&last_end))) return;  // They are asleep, and may stay so.
    for (Helper *helper = helpers; helper < helpers + MOST_HELPERS && helper - helpers < job->threads - 1; helper++) {
        if (!change(&helper->holder, FREE, HELD) && !make_helper(helper)) continue;
        if (!job->in_parallel && !helper->has_thread)
            helper->has_thread = host.start_thread(help, helper) != (unsigned long)-1;
        crew->helpers[crew->size++] = helper;
    }
}

static void work_with_helpers(Crew *crew) {
    for (int i = 0; i < crew->size; i++) {
        Helper *const helper = crew->helpers[i];
        helper->crew = crew, helper->seat = i + 1;
        STORE(&helper->state, OFFERED);
        wake(&helper->idle);
    }
    work(crew, 0, &crew->helpers[0]->caller);
    for (int i = 0; i < crew->size; i++) {
        Helper *const helper = crew->helpers[i];
        if (!change(&helper->state, OFFERED, IDLE)) await_state(helper, IDLE, &helper->caller);
    }
}

static void run_job(Crew *crew) {
    Job *const job = crew->job;
    const Number mode = swap_float_mode(KERNELS_MODE);
    if (crew->size) {
        for (Number i = 0; i < job->progress_size; i++) job->progress[i] = 0;
        if (job->in_parallel) job->in_parallel(stand_in, crew, crew->size + 1, 0);
        else work_with_helpers(crew);
        for (int i = 0; i < crew->size; i++) STORE(&crew->helpers[i]->holder, FREE);
    } else
        for (const Launch *launch = job->launches; launch < job->launches + job->count; launch++)
            for (int work_group = 0; work_group < launch->work_groups; work_group++)
                run_work_group(job, launch, work_group);
    if (job->threads > 1) STORE(&last_end, ticks());
    swap_float_mode(mode);
}

// Also in a forked child, to which no thread came along.
EXPORTED void begin_pool(const Threading *threading) {
    is_forked = host.start_thread != 0;
    host = *threading;
    for (int i = 0; i < MOST_HELPERS && helpers[i].holder != ABSENT; i++) helpers[i].holder = ABSENT;
}
