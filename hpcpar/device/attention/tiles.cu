// Attention's kernels for CUDA; tiles.py has the equations, and warp.cu comes before this file.
//
// A block keeps ROWS rows of one side in shared memory, 16 to a warp, and the other side streams past in tiles of
// COLUMNS rows. For dk and dv the keys stay and the queries stream, so no sum needs an atomic, and every run gives
// the same bits.

typedef long long Int;
constexpr Int FAR = 1LL << 61;

// Strides are in bytes. gpu.py fills these three structs word by word.
struct View {
    char* data;
    Int batch, head, token, element;
};

// Row r is head r % group of token r / group. `a` is q or k, and `b` is dout or v.
struct Side {
    const Int* labels;
    Int label_row, label_token, group, rows;
    View a, b;
};

struct Bounds {
    Int first, last, least, most, padded;
};

struct Problem {
    Side stays, streams;
    View lse, delta, results[3];
    Bounds* bounds;
    Int batch, heads, parts, dim, value_dim, nearest, farthest;
};

struct Label {
    Int position, document;
};

struct Shared {
    Row<DIM> a[ROWS], passing_a[COLUMNS];
    Row<VALUE_DIM> passing_b[COLUMNS];
    Label labels[ROWS], passing_labels[COLUMNS];
};

struct SharedInBackward : Shared {
    Row<VALUE_DIM> b[ROWS];
    Real lse[ROWS + COLUMNS], delta[ROWS + COLUMNS];
};

static_assert(sizeof(Shared) == FORWARD_BYTES && sizeof(SharedInBackward) == BACKWARD_BYTES, "see gpu.py");
extern __shared__ __align__(16) char memory[];

template <class T> INLINE T smaller(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T larger(T a, T b) { return a > b ? a : b; }
INLINE float exponential(float x) { return expf(x); }
INLINE double exponential(double x) { return exp(x); }
INLINE Real minus_infinity() { return __int_as_float(0xff800000); }

INLINE Label label_of(const Side& side, Int b, Int row) {
    if (row >= side.rows) return {0, -1};
    const Int* token = side.labels + row / side.group * side.label_token;
    return {token[0], token[(b + 1) * side.label_row]};
}

INLINE Bounds bounds_of(const Side& side, Int b, Int first, int count) {
    Bounds found = {FAR, -FAR, 0x7fffffffffffffffLL, -1, 0};
    for (int i = 0; i < count; i++) {
        const Label x = label_of(side, b, first + i);
        if (x.document < 0)
            found.padded = 1;
        else
            found = {smaller(found.first, x.position), larger(found.last, x.position), smaller(found.least, x.document),
                     larger(found.most, x.document), found.padded};
    }
    return found;
}

// Distances run from the side that streams to the side that stays.
enum Sight { HIDDEN, MIXED, SEEN };

INLINE Sight sight(const Problem& p, const Bounds& a, const Bounds& b) {
    const Int nearest = a.first - b.last, farthest = a.last - b.first;
    if (farthest < p.nearest || nearest > p.farthest || a.most < b.least || b.most < a.least) return HIDDEN;
    const bool alike = smaller(a.least, b.least) == larger(a.most, b.most) && !a.padded && !b.padded;
    return alike && p.nearest <= nearest && farthest <= p.farthest ? SEEN : MIXED;
}

// One block's work: its rows, from `first`, of one key head of one row of the batch; and its part of the tiles.
struct Task {
    const Problem& p;
    Int b, head, part, first, tiles;
    int row;  // this thread's upper row within the block
    bool idle;

    __device__ Task(const Problem& p) : p(p) {
        const Int blocks = (p.stays.rows + ROWS - 1) / ROWS, rest = blockIdx.x / blocks;
        first = (blocks - 1 - blockIdx.x % blocks) * ROWS;
        head = rest % p.heads, b = rest / p.heads % p.batch, part = rest / p.heads / p.batch;
        tiles = (p.streams.rows + COLUMNS - 1) / COLUMNS;
        row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        idle = first + row / 16 * 16 >= p.stays.rows;
    }

    // Results of several parts follow one another along the batch axis.
    __device__ char* at(const Side& side, const View& view, Int r, bool result = false) const {
        const Int n = result ? part * p.batch + b : b;
        return view.data + n * view.batch + (head * side.group + r % side.group) * view.head + r / side.group * view.token;
    }

    __device__ Real* result(int which, int half) const { return (Real*)at(p.stays, p.results[which], first + row + 8 * half, true); }
    __device__ bool has(int half) const { return first + row + 8 * half < p.stays.rows; }

    __device__ void load(Label* labels, const Side& side, Int start, int count) const {
        for (int i = threadIdx.x; i < count; i += blockDim.x) labels[i] = label_of(side, b, start + i);
    }

    // Padding becomes 0, as it may hold anything, and 0 times NaN is NaN.
    template <int N>
    __device__ void load(Row<N>* rows, const Side& side, const View& view, Int dim, Int start, int count) const {
        struct alignas(16) Chunk {
            Element at[CHUNK];
        };
        for (int n = threadIdx.x; n < count * (N / CHUNK); n += blockDim.x) {
            const int i = n / (N / CHUNK), d = n % (N / CHUNK) * CHUNK;
            Chunk chunk = {};
            if (label_of(side, b, start + i).document >= 0) {
                const char* source = at(side, view, start + i) + d * view.element;
                if (view.element == sizeof(Element) && d + CHUNK <= dim && (Int)source % 16 == 0)
                    chunk = *(const Chunk*)source;
                else
                    UNROLL for (int j = 0; j < CHUNK; j++)
                        if (d + j < dim) chunk.at[j] = *(const Element*)(source + j * view.element);
            }
            *(Chunk*)&rows[i].at[d] = chunk;
        }
    }

    __device__ void load_tile(Shared& s, Int tile) const {
        load(s.passing_labels, p.streams, tile * COLUMNS, COLUMNS);
        load(s.passing_a, p.streams, p.streams.a, p.dim, tile * COLUMNS, COLUMNS);
        load(s.passing_b, p.streams, p.streams.b, p.value_dim, tile * COLUMNS, COLUMNS);
    }

    __device__ void load_statistics(SharedInBackward& s, const Side& queries, Int start, int count) const {
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            const Real lse = start + i < queries.rows ? *(Real*)at(queries, p.lse, start + i) : minus_infinity();
            s.lse[i] = lse == minus_infinity() ? 0 : lse;
            s.delta[i] = lse == minus_infinity() ? 0 : *(Real*)at(queries, p.delta, start + i);
        }
    }

    // The scores of this warp's rows; -inf where the mask hides them.
    __device__ __forceinline__ void score(Real (&scores)[FRAGMENTS][4], const Shared& s, Real scale, Sight view) const {
        dots(scores, s.a + row / 16 * 16, s.passing_a);
        UNROLL for (int n = 0; n < FRAGMENTS; n++)
            UNROLL for (int i = 0; i < 4; i++) {
                scores[n][i] *= scale;
                if (view == SEEN) continue;
                const Label x = s.labels[row + 8 * (i / 2)], y = s.passing_labels[column(n, i)];
                const Int distance = x.position - y.position;
                if (x.document != y.document || x.document < 0 || distance < p.nearest || distance > p.farthest)
                    scores[n][i] = minus_infinity();
            }
    }

    // result = result * keep + sums * factor
    template <int M>
    __device__ __forceinline__ void add(int which, const Real (&sums)[M][4], Int dim, const Real (&keep)[2], Real factor) const {
        UNROLL for (int half = 0; half < 2; half++) {
            if (!has(half)) continue;
            Real* target = result(which, half);
            UNROLL for (int m = 0; m < M; m++)
                UNROLL for (int j = 0; j < 2; j++)
                    if (const int d = column(m, j); d < dim) target[d] = target[d] * keep[half] + sums[m][2 * half + j] * factor;
        }
    }

    INLINE int column(int fragment, int i) { return 8 * fragment + 2 * (threadIdx.x % 4) + i % 2; }
};

// The bounds of each tile of the side that streams, a thread for each.
extern "C" __global__ void bound_tiles(const Problem p, const Real) {
    const Int tiles = (p.streams.rows + COLUMNS - 1) / COLUMNS, n = (Int)blockIdx.x * blockDim.x + threadIdx.x;
    if (n < p.batch * tiles) p.bounds[n] = bounds_of(p.streams, n / tiles, n % tiles * COLUMNS, COLUMNS);
}

// The results are the three arrays of a `Sums`.
extern "C" __global__ void __launch_bounds__(2 * ROWS) forward(const Problem p, const Real scale) {
    Shared& s = *(Shared*)memory;
    const Task task(p);
    const Bounds mine = bounds_of(p.stays, task.b, task.first, ROWS);
    task.load(s.labels, p.stays, task.first, ROWS);
    task.load(s.a, p.stays, p.stays.a, p.dim, task.first, ROWS);
    Real values[VALUE_DIM / 8][4] = {}, before[2], largest[2], total[2] = {};
    UNROLL for (int half = 0; half < 2; half++) largest[half] = before[half] = task.has(half) ? *task.result(1, half) : 0;

    for (Int tile = task.part; tile < task.tiles; tile += p.parts) {
        const Sight view = sight(p, mine, p.bounds[task.b * task.tiles + tile]);
        if (view == HIDDEN) continue;
        __syncthreads();
        task.load_tile(s, tile);
        __syncthreads();
        if (task.idle) continue;
        Real weights[FRAGMENTS][4] = {};
        task.score(weights, s, scale, view);
        UNROLL for (int half = 0; half < 2; half++) {
            Real top = largest[half];
            UNROLL for (int n = 0; n < FRAGMENTS; n++) top = larger(larger(weights[n][2 * half], weights[n][2 * half + 1]), top);
            UNROLL for (int other = 1; other < 4; other *= 2) top = larger(__shfl_xor_sync(WARP, top, other), top);
            const Real keep = exponential(largest[half] - top);
            largest[half] = top, total[half] *= keep;
            UNROLL for (int i = 2 * half; i < 2 * half + 2; i++) {
                UNROLL for (int m = 0; m < VALUE_DIM / 8; m++) values[m][i] *= keep;
                UNROLL for (int n = 0; n < FRAGMENTS; n++) total[half] += weights[n][i] = exponential(weights[n][i] - top);
            }
        }
        weigh(values, weights, s.passing_b);
    }

    __syncthreads();  // a row's four threads have all read its old largest score
    Real keep[2];
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int other = 1; other < 4; other *= 2) total[half] += __shfl_xor_sync(WARP, total[half], other);
        keep[half] = exponential(before[half] - largest[half]);
        if (task.has(half) && threadIdx.x % 4 == 0) {
            *task.result(1, half) = largest[half];
            *task.result(2, half) = *task.result(2, half) * keep[half] + total[half];
        }
    }
    task.add(0, values, p.value_dim, keep, 1);
}

template <bool KEYS_STAY> INLINE void backward(const Problem& p, const Real scale) {
    SharedInBackward& s = *(SharedInBackward*)memory;
    const Task task(p);
    const Bounds mine = bounds_of(p.stays, task.b, task.first, ROWS);
    task.load(s.labels, p.stays, task.first, ROWS);
    task.load(s.a, p.stays, p.stays.a, p.dim, task.first, ROWS);
    task.load(s.b, p.stays, p.stays.b, p.value_dim, task.first, ROWS);
    if (!KEYS_STAY) task.load_statistics(s, p.stays, task.first, ROWS);
    Real da[DIM / 8][4] = {}, dv[VALUE_DIM / 8][4] = {};

    for (Int tile = 0; tile < task.tiles; tile++) {
        const Sight view = sight(p, mine, p.bounds[task.b * task.tiles + tile]);
        if (view == HIDDEN) continue;
        __syncthreads();
        task.load_tile(s, tile);
        if (KEYS_STAY) task.load_statistics(s, p.streams, tile * COLUMNS, COLUMNS);
        __syncthreads();
        if (task.idle) continue;
        Real weights[FRAGMENTS][4] = {}, slopes[FRAGMENTS][4] = {};
        task.score(weights, s, scale, view);
        dots(slopes, s.b + task.row / 16 * 16, s.passing_b);
        UNROLL for (int n = 0; n < FRAGMENTS; n++)
            UNROLL for (int i = 0; i < 4; i++) {
                const int query = KEYS_STAY ? Task::column(n, i) : task.row + 8 * (i / 2);
                weights[n][i] = exponential(weights[n][i] - s.lse[query]);
                slopes[n][i] = weights[n][i] * (slopes[n][i] - s.delta[query]);
            }
        weigh(da, slopes, s.passing_a);
        if (KEYS_STAY) weigh(dv, weights, s.passing_b);
    }

    const Real all[2] = {1, 1};
    task.add(0, da, p.dim, all, scale);
    if (KEYS_STAY) task.add(1, dv, p.value_dim, all, 1);
}

// The result is dq.
extern "C" __global__ void __launch_bounds__(2 * ROWS) backward_queries(const Problem p, const Real scale) {
    backward<false>(p, scale);
}

// The results are dk and dv.
extern "C" __global__ void __launch_bounds__(2 * ROWS) backward_keys(const Problem p, const Real scale) {
    backward<true>(p, scale);
}
