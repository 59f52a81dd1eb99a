// The rows of the tables that tell one launch to do several things. Positions count floats from a buffer's start.

// One weight's part of a packed right operand (depth, columns). `stride` is the distance between panels on a CPU,
// and between rows on a GPU.
typedef struct { long source, pitch, by_column, depth, columns, target, first_depth, first_column, stride; } PackJob;

// One weight's rows of an outer product: they come from the left operand's columns from `first` on.
typedef struct { long first, rows, target, overwrites; } GradientJob;

// A store with a left margin of `steps`, and where in a half of the carried state that margin lies.
// It has room for `ring` steps with the margin, and any later ones go round.
typedef struct { long origin, pitch, width, steps, state, ring; } CarryJob;

// A parameter-shaped array. `seen` is the position of its flags of rows with a gradient, or -1.
typedef struct { long origin, size, width, seen; float lr_scale; int decays; } ParameterJob;
