// What writes a row's whole result, from arguments that lie in memory. A work-group's threads share the lines, or the
// matrices. The numbers after the pointers are the primitive's fields, in tnn/_primitives/indexing.py and factors.py.

#define FROM __global const float *
#define TO __global float *
#define FOR_EACH(i, count) for (int i = THREAD; i < (count); i += THREADS)

// Where a line begins, in (lines, length, inner).
INLINE int line_at(int line, int length, int inner) { return line / inner * length * inner + line % inner; }

// `used` columns from j on. This one is no routine: a fusion computes it.
INLINE vec pick(FROM x, vec indices, uint j, int used, int length, uint count, uint inner) {
    lanes places = {indices}, found = {(vec)0.0f};
    for (int i = 0; i < used; i++, j++) {
        const int first = j / (count * inner) * length * inner + j % inner;
        found.lane[i] = is_index(places.lane[i], length) ? x[first + (int)places.lane[i] * inner] : NAN;
    }
    return found.all;
}

INLINE void put_sum(TO y, FROM terms, FROM indices, int lines, int length, int count, int inner) {
    FOR_EACH(line, lines * inner) {
        TO to = y + line_at(line, length, inner);
        for (int i = 0; i < length; i++) to[i * inner] = 0.0f;
        for (int i = 0, at = line_at(line, count, inner); i < count; i++, at += inner)
            if (is_index(indices[at], length)) to[(int)indices[at] * inner] += terms[at];
    }
}

INLINE void last_put(TO y, FROM indices, int lines, int length, int count, int inner) {
    FOR_EACH(line, lines * inner) {
        TO to = y + line_at(line, length, inner);
        for (int i = 0; i < length; i++) to[i * inner] = -1.0f;
        for (int i = 0, at = line_at(line, count, inner); i < count; i++, at += inner)
            if (is_index(indices[at], length)) to[(int)indices[at] * inner] = i;
    }
}

INLINE bool comes_before(FROM x, int inner, int first, int second, bool descending) {
    const float a = x[(descending ? second : first) * inner], b = x[(descending ? first : second) * inner];
    return a < b || (b != b && a == a) || ((a == b || (a != a && b != b)) && first < second);
}

// Lets a place sink from `at` into a heap that has the one that comes last on top.
INLINE void sink(TO heap, int size, int at, int place, FROM x, int inner, bool descending) {
    for (int child; (child = 2 * at + 1) < size; at = child) {
        if (child + 1 < size) child += comes_before(x, inner, heap[child * inner], heap[(child + 1) * inner], descending);
        if (!comes_before(x, inner, place, heap[child * inner], descending)) break;
        heap[at * inner] = heap[child * inner];
    }
    heap[at * inner] = place;
}

INLINE void arg_sort(TO y, FROM all, int lines, int length, int count, int inner, bool descending) {
    FOR_EACH(line, lines * inner) {
        TO heap = y + line_at(line, count, inner);
        FROM x = all + line_at(line, length, inner);
        for (int i = count - 1; i >= 0; i--) sink(heap, count, i, i, x, inner, descending);
        for (int i = count; i < length; i++)
            if (comes_before(x, inner, i, *heap, descending)) sink(heap, count, 0, i, x, inner, descending);
        for (int size = count - 1; size > 0; size--) {
            const int place = heap[size * inner];
            heap[size * inner] = *heap;
            sink(heap, size, 0, place, x, inner, descending);
        }
    }
}

INLINE void cholesky(TO y, FROM x, int matrices, int n) {
    FOR_EACH(m, matrices) {
        TO l = y + m * n * n;
        for (int i = 0; i < n; i++)
            for (int j = 0; j < n; j++) {
                float sum = x[(m * n + i) * n + j];
                for (int k = 0; k < j && j <= i; k++) sum -= l[i * n + k] * l[j * n + k];
                l[i * n + j] = j > i ? 0.0f : j < i ? sum / l[j * n + j] : sum > 0.0f ? sqrt(sum) : NAN;
            }
    }
}

INLINE void swap_rows(TO x, int width, int one, int other) {
    for (int j = 0; j < width && one != other; j++) {
        const float kept = x[one * width + j];
        x[one * width + j] = x[other * width + j];
        x[other * width + j] = kept;
    }
}

INLINE void factor_lu(TO y, FROM x, int matrices, int n) {
    FOR_EACH(m, matrices) {
        TO a = y + m * (n + 1) * n;
        for (int i = 0; i < n * n; i++) a[i] = x[m * n * n + i];
        for (int k = 0; k < n; k++) {
            int pivot = k;
            for (int i = k + 1; i < n; i++) pivot = fabs(a[i * n + k]) > fabs(a[pivot * n + k]) ? i : pivot;
            a[n * n + k] = pivot;
            swap_rows(a, n, k, pivot);
            for (int i = k + 1; i < n && a[k * n + k] != 0.0f; i++) {
                const float factor = a[i * n + k] /= a[k * n + k];
                for (int j = k + 1; j < n; j++) a[i * n + j] -= factor * a[k * n + j];
            }
        }
    }
}

// x (n, width) = the inverse of a triangle of `a`, or of its transpose, times x.
INLINE void substitute(TO x, FROM a, int n, int width, bool transposed, bool lower, bool unit) {
    for (int turn = 0; turn < n; turn++) {
        const int i = lower ? turn : n - 1 - turn;
        for (int j = 0; j < width; j += V) {
            vec sum = load_part(x + i * width + j, width - j);
            for (int k = lower ? 0 : i + 1; k < (lower ? i : n); k++)
                sum -= a[transposed ? k * n + i : i * n + k] * load_part(x + k * width + j, width - j);
            store_part(x + i * width + j, unit ? sum : sum / a[i * n + i], width - j);
        }
    }
}

INLINE void solve_triangular(TO y, FROM a, FROM b, int matrices, int n, int width, bool transposed, bool lower) {
    FOR_EACH(m, matrices) {
        for (int i = m * n * width; i < (m + 1) * n * width; i++) y[i] = b[i];
        substitute(y + m * n * width, a + m * n * n, n, width, transposed, lower != transposed, false);
    }
}

INLINE void solve_lu(TO y, FROM factors, FROM b, int matrices, int n, int width, bool transposed) {
    FOR_EACH(m, matrices) {
        TO x = y + m * n * width;
        FROM a = factors + m * (n + 1) * n;
        for (int i = 0; i < n * width; i++) x[i] = b[m * n * width + i];
        for (int k = 0; k < n && !transposed; k++) swap_rows(x, width, k, a[n * n + k]);
        substitute(x, a, n, width, transposed, true, !transposed);
        substitute(x, a, n, width, transposed, false, transposed);
        for (int k = n - 1; k >= 0 && transposed; k--) swap_rows(x, width, k, a[n * n + k]);
    }
}
