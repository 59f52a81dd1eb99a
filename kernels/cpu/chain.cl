// The kernels after this are functions, which one team calls in turn.

#undef KERNEL
#undef TEAM
#undef TEAMS
#define KERNEL OUT_OF_LINE void
#define TEAM 0
#define TEAMS 1
