// What the kernels need when an OpenCL driver compiles them.

// A launch covers STEP_COUNT steps from FIRST_STEP, and COLUMN_WORK_GROUPS work-groups share a product's columns.
#define KERNEL(name) \
    __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void name( \
        const int FIRST_STEP, const int STEP_COUNT, const int COLUMN_WORK_GROUPS, ARGUMENTS_##name)
#define WORK_GROUP ((int)get_group_id(0))
#define WORK_GROUPS ((int)get_num_groups(0))

// OpenCL's own prefetch does nothing on PoCL, and clang's is not portable.
#ifdef CAN_PREFETCH
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)
#else
#define PREFETCH(address)
#endif

// PoCL's sines take a path for huge angles if any lane needs it, and that ruins the small ones.
#if V == 1
#define BY_SIZE(function, x) function(x)
#else
#define IS_SMALL(x) (fabs(x) < 8388608.0f)
#define BY_SIZE(function, x) \
    (all(IS_SMALL(x)) ? function(x) : IS_SMALL(x) ? function(IS_SMALL(x) ? x : (vec)0.0f) : function(x))
#endif
#define SIN(x) BY_SIZE(sin, x)
#define COS(x) BY_SIZE(cos, x)
