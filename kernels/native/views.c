// The way in from Python. The caller's arrays are views (a pointer, strides and a type), which a list's first launch
// reads and its last one writes. It follows pool.c.

// Python's Py_buffer.
typedef struct {
    char *start;
    void *owner;
    Number bytes, item_size;
    int is_read_only, axes;
    const char *format;
    const Number *shape, *strides;
    void *unused[2];
} Buffer;
enum { WRITABLE = 0x1, WITH_FORMAT_AND_STRIDES = 0x1c };

typedef struct {
    void *(*list_item)(void *list, Number place);
    int (*get_buffer)(void *object, Buffer *buffer, int flags);
    void (*release_buffer)(Buffer *buffer);
    void *(*release_gil)(void);
    void (*take_gil)(void *thread);
} Interpreter;

enum { FLOAT32, FLOAT64, INT32, INT64 };

// tnn/_runtimes/native/pool.py lays these two out. A move is a `Place`, and then the view that a call sets.
typedef struct {
    float *const *space;
    Number origin, shape[3], strides[2], is_whole;
    Number type, byte_strides[3];
    Buffer buffer;
} Move;

typedef struct {
    Job job;
    Move *moves;
    Number reads, writes;
} Recording;

static Interpreter python;

EXPORTED void begin_views(const Interpreter *interpreter) { python = *interpreter; }

typedef float Float32 __attribute__((aligned(1)));
typedef double Float64 __attribute__((aligned(1)));
typedef int Int32 __attribute__((aligned(1)));
typedef Number Int64 __attribute__((aligned(1)));
typedef float Line __attribute__((vector_size(64), aligned(1), may_alias));

static void copy_floats(const char *from, char *to, Number count) {
    for (Number i = 0; i + 16 < count; i += 16) *(Line *)(to + 4 * i) = *(const Line *)(from + 4 * i);
    *(Line *)(to + 4 * (count - 16)) = *(const Line *)(from + 4 * (count - 16));
}

// Work-groups share the rows of the first two axes or, where those are too few, the last axis.
static void move(const Move *own, int writes, int work_group, int work_groups) {
    const Number inner = own->shape[1], rows = own->shape[0] * inner, width = own->shape[2], pace = own->byte_strides[2];
    const int by_rows = rows >= work_groups;
    const Number first_row = by_rows ? rows * work_group / work_groups : 0;
    const Number last_row = by_rows ? rows * (work_group + 1) / work_groups : rows;
    const Number first = by_rows ? 0 : width * work_group / work_groups;
    const Number count = by_rows ? width : width * (work_group + 1) / work_groups - first;
    const int is_plain = own->type == FLOAT32 && !own->is_whole && pace == 4 && count >= 16;
    for (Number row = first_row, i = row / inner, j = row % inner; row < last_row; row++, j++) {
        if (j == inner) i++, j = 0;
        float *const ours = *own->space + own->origin + i * own->strides[0] + j * own->strides[1] + first;
        char *const theirs = own->buffer.start + i * own->byte_strides[0] + j * own->byte_strides[1] + first * pace;
#define CONVERT(Ours, Theirs) \
    if (writes) for (Number k = 0; k < count; k++) *(Theirs *)(theirs + k * pace) = ((Ours *)ours)[k]; \
    else for (Number k = 0; k < count; k++) ((Ours *)ours)[k] = *(Theirs *)(theirs + k * pace)
#define FOR_TYPE(Theirs) \
    if (own->is_whole) { CONVERT(int, Theirs); } else { CONVERT(float, Theirs); }
        if (is_plain) copy_floats(writes ? (char *)ours : theirs, writes ? theirs : (char *)ours, count);
        else if (own->type == FLOAT32) { FOR_TYPE(Float32) }
        else if (own->type == FLOAT64) { FOR_TYPE(Float64) }
        else if (own->type == INT32) { FOR_TYPE(Int32) }
        else { FOR_TYPE(Int64) }
    }
}

// An `Entry`. Its steps are the moves that it makes, and its slots are the recording.
EXPORTED void enter_moves(int first, int count, int column_work_groups, int work_group, int work_groups,
                          const Number *slots) {
    const Recording *const recording = (const Recording *)slots;
    for (int i = first; i < first + count; i++)
        move(recording->moves + i, i >= recording->reads, work_group, work_groups);
}

// Whether the buffer is what the place takes. One with no axes stands for all elements.
static int set_view(Move *own) {
    const Buffer *const buffer = &own->buffer;
    const char *const format = buffer->format + (buffer->format[0] == '=' || buffer->format[0] == '<');
    const int is_float = *format == 'f' || *format == 'd', is_int = *format == 'i' || *format == 'l' || *format == 'q';
    own->type = (is_float ? FLOAT32 : INT32) + (buffer->item_size == 8);
    for (int axis = 0; axis < 3; axis++) {
        own->byte_strides[axis] = axis < buffer->axes ? buffer->strides[axis] : 0;
        if (buffer->axes && own->shape[axis] != (axis < buffer->axes ? buffer->shape[axis] : 1)) return 0;
    }
    return (is_float || is_int) && buffer->axes <= 3;
}

// It is called with the GIL and a list of arrays, one for each move. It returns how many of them were fit to use, and
// has run nothing unless that is all.
EXPORTED Number replay(Recording *recording, void *arrays) {
    const Number count = recording->reads + recording->writes;
    Number held = 0, fit = 0;
    while (fit == held && held < count) {
        Move *const own = recording->moves + held;
        void *const array = python.list_item(arrays, held);
        const int flags = WITH_FORMAT_AND_STRIDES | (held < recording->reads ? 0 : WRITABLE);
        if (!array || python.get_buffer(array, &own->buffer, flags)) break;
        held++, fit += set_view(own);
    }
    if (fit == count) {
        Crew crew;
        hire(&crew, &recording->job);
        void *const thread = python.release_gil();
        run_job(&crew);
        python.take_gil(thread);
    }
    while (held) python.release_buffer(&recording->moves[--held].buffer);
    return fit;
}
