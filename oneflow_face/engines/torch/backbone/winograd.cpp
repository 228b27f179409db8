// 3x3 convolutions with padding 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).
//
// For a 6x6 tile d of the input and a 3x3 filter g, the 4x4 tile y of the output is
//
//     y = A' [ sum over input channels of (G g G') * (B' d B) ] A
//
// where ' transposes and * multiplies element by element. Over many tiles and output channels, the
// sum is one matrix product for each of the 36 elements. The filter's gradient is the transpose:
//
//     dg = G' [ sum over tiles of (A dy A') * (B' d B) ] G
//
// Stride 2 has the same form with other matrices, and 81 products where the plain way takes 144.
//
// Images are float32 (count, height, width, channels), and channels are a multiple of 32. One
// thread takes each sum, in a fixed order, so the number of threads never changes a result.
// winograd.py compiles this file, and sets LANES to the floats in one of the CPU's vectors.

#include <vector>

#define INLINE inline __attribute__((always_inline))
#define EXPORT extern "C" __attribute__((visibility("default")))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Vector& vector_at(const float* first) { return *(Vector*)first; }

// ---- The transforms, by the Toom-Cook construction ----

// F(m, r) interpolates at the first m + r - 1 points, so F(2, 3) can use F(4, 3)'s transformed
// filters. These points round less than the usual 1 and 2. The second one stands for infinity.
constexpr int INFINITE = 1;
constexpr double POINTS[] = {0, /* infinity */ 0, 0.625, -0.625, 1.5, -1.5};

// The indices first, first + step, and so on.
struct Indices {
    int first, step;
    constexpr int operator[](int i) const { return first + i * step; }
};

template <int Rows, int Columns>
struct Matrix {
    static constexpr int rows = Rows, columns = Columns;
    double at[Rows][Columns] = {};

    constexpr Matrix<Columns, Rows> transposed() const {
        Matrix<Columns, Rows> result;
        for (int i = 0; i < Rows; i++)
            for (int j = 0; j < Columns; j++) result.at[j][i] = at[i][j];
        return result;
    }

    // Return a copy that has `part` in those rows and columns.
    template <class Part>
    constexpr Matrix with(Part part, Indices to_rows, Indices to_columns) const {
        Matrix result = *this;
        for (int i = 0; i < Part::rows; i++)
            for (int j = 0; j < Part::columns; j++)
                result.at[to_rows[i]][to_columns[j]] = part.at[i][j];
        return result;
    }
};

template <int Side>
constexpr auto identity() {
    Matrix<Side, Side> result;
    for (int i = 0; i < Side; i++) result.at[i][i] = 1;
    return result;
}

// Row i evaluates a polynomial at point i.
template <int Points, int Coefficients>
constexpr auto evaluation() {
    Matrix<Points, Coefficients> result;
    for (int i = 0; i < Points; i++) {
        result.at[i][i == INFINITE ? Coefficients - 1 : 0] = 1;
        for (int j = 1; j < Coefficients && i != INFINITE; j++)
            result.at[i][j] = result.at[i][j - 1] * POINTS[i];
    }
    return result;
}

// Row i has the coefficients of point i's Lagrange polynomial.
template <int Points>
constexpr auto interpolation() {
    Matrix<Points, Points> result;
    for (int i = 0; i < Points; i++) {
        double* row = result.at[i];
        row[0] = 1;
        for (int root = 0; root < Points; root++) {
            if (root == i || root == INFINITE) continue;
            double scale = i == INFINITE ? 1 : POINTS[i] - POINTS[root];
            for (int j = Points - 1; j >= 0; j--)
                row[j] = ((j ? row[j - 1] : 0) - POINTS[root] * row[j]) / scale;
        }
    }
    return result;
}

// An algorithm for one side of a tile. The next tile starts `input_step` and `output_step` pixels
// further on. Element e of a transformed tile is multiplied by element `filter_of(e)` of G g.
constexpr int FILTER_SIDE = 6;

// F(M, 3), at stride 1.
template <int M>
struct Same {
    static constexpr int elements = M + 2, input_step = M, output_step = M, padding = 1;
    static constexpr auto G = evaluation<FILTER_SIDE, 3>();
    static constexpr auto Bt = interpolation<elements>();
    static constexpr auto At = evaluation<elements, M>().transposed();
    static constexpr int filter_of(int element) { return element; }
};

// At stride 2, the filter's outer taps g0 and g2 meet every other pixel, which is F(4, 2) in the
// first five elements. The middle tap g1 meets the pixels in between, in four more elements.
constexpr Indices ALL{0, 1}, EVEN{0, 2}, ODD{1, 2}, OUTER{0, 1}, MIDDLE{5, 1};

struct Strided {
    static constexpr int elements = 9;
    static constexpr auto outer_Bt = interpolation<5>();
    static constexpr auto outer_At = evaluation<5, 4>().transposed();
    static constexpr auto copy = identity<4>();
    static constexpr auto G = Matrix<FILTER_SIDE, 3>()
                                  .with(evaluation<5, 2>(), OUTER, EVEN)
                                  .with(identity<1>(), MIDDLE, ODD);
    static constexpr int filter_of(int element) { return element < 5 ? element : 5; }
};

// The convolution: y[i] = g0 d[2i] + g2 d[2i + 2] + g1 d[2i + 1]. Nine pixels give four.
struct Halving : Strided {
    static constexpr int input_step = 8, output_step = 4, padding = 1;
    static constexpr auto Bt = Matrix<9, 9>().with(outer_Bt, OUTER, EVEN).with(copy, MIDDLE, ODD);
    static constexpr auto At = Matrix<4, 9>().with(outer_At, ALL, OUTER).with(copy, ALL, MIDDLE);
};

// Its input's gradient, with the filter turned round: y[2i + 1] = g0 d[i] + g2 d[i + 1], and
// y[2i] = g1 d[i]. Five pixels give eight.
struct Doubling : Strided {
    static constexpr int input_step = 4, output_step = 8, padding = 0;
    static constexpr auto Bt = Matrix<9, 5>().with(outer_Bt, OUTER, ALL).with(copy, MIDDLE, ALL);
    static constexpr auto At = Matrix<8, 9>().with(outer_At, ODD, OUTER).with(copy, EVEN, MIDDLE);
};

template <const auto& matrix>
constexpr auto transposed = matrix.transposed();

// Row i of a constant matrix times some vectors. The compiler drops the zeros.
template <const auto& matrix>
INLINE Vector dot(int i, const Vector* values) {
    Vector sum = -Vector{};  // Adding to -0 changes nothing, so the compiler drops that too.
    UNROLL for (int j = 0; j < matrix.columns; j++)
        if (matrix.at[i][j] != 0) sum += float(matrix.at[i][j]) * values[j];
    return sum;
}

// Y = left X right', for a vector of channels at once. `load` gives X, and `store` takes Y.
template <const auto& left, const auto& right, class Load, class Store>
INLINE void transform(Load load, Store store) {
    Vector half[right.rows][left.columns];
    UNROLL for (int i = 0; i < left.columns; i++) {
        Vector row[right.columns];
        UNROLL for (int j = 0; j < right.columns; j++) row[j] = load(i, j);
        UNROLL for (int j = 0; j < right.rows; j++) half[j][i] = dot<right>(j, row);
    }
    UNROLL for (int j = 0; j < right.rows; j++)
        UNROLL for (int i = 0; i < left.rows; i++) store(i, j, dot<left>(i, half[j]));
}

// ---- The matrix products ----

constexpr int PANEL = 2 * LANES, MOST_ROWS = 6;  // The sums then fill 12 of the CPU's registers.

// One (rows, channels) matrix for each element of a transformed tile. The channels are cut into
// panels, and a panel's rows lie one after another, which is how the products read them.
struct Matrices {
    float* data;
    long side, rows, channels;

    // Odd steps keep the panels and the elements from competing for the same sets of the cache.
    long panel_step() const { return (rows | 1) * PANEL; }
    long element_step() const { return (channels / PANEL * (rows | 1) | 1) * PANEL; }
    float* end() const { return data + side * side * element_step(); }

    INLINE float* at(int i, int j, long row, long channel) const {
        float* panel = data + (i * side + j) * element_step() + channel / PANEL * panel_step();
        return panel + row * PANEL + channel % PANEL;
    }
};

// The left factor of a product. Its sum runs over `runs` stretches of `length` values each.
struct Left {
    const float* data;
    long runs, run_step, length;
};

// out (rows, PANEL) = left (rows, depth) times right (depth, PANEL), plus `out` itself if `add`.
struct Product {
    Left left;
    const float* right;
    float* out;
    bool add;
};

// RowStep and DepthStep are the left factor's. The sums of up to six rows stay in registers.
template <int RowStep, int DepthStep, int Rows = MOST_ROWS>
INLINE void multiply_in_registers(int rows, Product product) {
    if constexpr (Rows > 1)
        if (rows < Rows) return multiply_in_registers<RowStep, DepthStep, Rows - 1>(rows, product);
    auto [left, right, out, add] = product;
    Vector sums[Rows][2] = {};
    UNROLL for (int row = 0; row < Rows; row++) __builtin_prefetch(out + row * PANEL);
    for (long run = 0; run < left.runs; run++) {
        const float* values = left.data + run * left.run_step;
#pragma GCC unroll 4
        for (long k = 0; k < left.length; k++) {
            Vector low = vector_at(right), high = vector_at(right + LANES);
            UNROLL for (int row = 0; row < Rows; row++) {
                sums[row][0] += values[row * RowStep] * low;
                sums[row][1] += values[row * RowStep] * high;
            }
            values += DepthStep, right += PANEL;
        }
    }
    UNROLL for (int row = 0; row < Rows; row++)
        UNROLL for (int half = 0; half < 2; half++) {
            Vector& place = vector_at(out + row * PANEL + half * LANES);
            place = add ? place + sums[row][half] : sums[row][half];
        }
}

// Any number of rows, in groups of nearly equal size.
template <int RowStep, int DepthStep>
__attribute__((noinline)) void multiply(int rows, Product product) {
    for (int groups = (rows + MOST_ROWS - 1) / MOST_ROWS; groups; groups--) {
        int count = rows / groups;
        multiply_in_registers<RowStep, DepthStep>(count, product);
        rows -= count, product.left.data += count * RowStep, product.out += count * PANEL;
    }
}

// ---- Tiles of images ----

struct Images {
    float* data;
    long count, height, width, channels;
};

// Some consecutive tiles of one kind, few enough for their matrices to stay in the cache.
template <class DownAlgorithm, class AcrossAlgorithm>
struct Chunk {
    using Down = DownAlgorithm;
    using Across = AcrossAlgorithm;
    long top, left;      // The first pixel of the region that has this kind of tile.
    long rows, columns;  // The region's tiles in one image.
    long first, tiles;   // This chunk's, counted through the regions of all the images.
};

// Cut a region into chunks of nearly equal size.
template <class Tiles, class Visit>
void visit_region(Tiles chunk, long images, long most_tiles, Visit visit) {
    long total = images * chunk.rows * chunk.columns;
    for (long chunks = (total + most_tiles - 1) / most_tiles; chunks; chunks--) {
        chunk.tiles = (total - chunk.first) / chunks;
        visit(chunk);
        chunk.first += chunk.tiles;
    }
}

// Cover the output with tiles. At stride 1, an edge of one or two pixels gets cheaper, narrow ones.
template <class Algorithm, class Visit>
void for_each_chunk(Images y, long most_tiles, Visit visit) {
    auto region = [&](auto chunk) { visit_region(chunk, y.count, most_tiles, visit); };
    constexpr int step = Algorithm::output_step, narrow = Algorithm::input_step == step ? 2 : 0;
    long rows = (y.height + step - 1 - narrow) / step, top = rows * step;
    long columns = (y.width + step - 1 - narrow) / step, left = columns * step;
    region(Chunk<Algorithm, Algorithm>{0, 0, rows, columns});
    if constexpr (narrow > 0) {
        using Narrow = Same<narrow>;
        region(Chunk<Algorithm, Narrow>{0, left, rows, left < y.width});
        region(Chunk<Narrow, Algorithm>{top, 0, top < y.height, columns});
        region(Chunk<Narrow, Narrow>{top, left, top < y.height, left < y.width});
    }
}

// Where the pixels of a tile's input or output lie. Those beyond the image all lie at `outside`.
template <class Tiles, bool Input>
struct Pixels {
    using Down = typename Tiles::Down;
    using Across = typename Tiles::Across;
    static constexpr int height = Input ? Down::Bt.columns : Down::At.rows;
    static constexpr int width = Input ? Across::Bt.columns : Across::At.rows;
    static constexpr int down_step = Input ? Down::input_step : Down::output_step;
    static constexpr int across_step = Input ? Across::input_step : Across::output_step;
    static constexpr int padding = Input ? Down::padding : 0;

    float* pixels[height][width];
    long next_tile;

    Pixels(Images images, Tiles chunk, long tile, float* outside) {
        long row = (chunk.first + tile) / chunk.columns, image = row / chunk.rows;
        long top = chunk.top + row % chunk.rows * down_step - padding;
        long left = chunk.left + (chunk.first + tile) % chunk.columns * across_step - padding;
        for (long y = top; y < top + height; y++)
            for (long x = left; x < left + width; x++) {
                bool inside = 0 <= y && y < images.height && 0 <= x && x < images.width;
                long offset = ((image * images.height + y) * images.width + x) * images.channels;
                pixels[y - top][x - left] = inside ? images.data + offset : outside;
            }
        next_tile = across_step * images.channels;
    }

    // This also starts to fetch the same place of the next tile.
    INLINE Vector& at(int i, int j, long channel) const {
        __builtin_prefetch(pixels[i][j] + channel + next_tile, 0, 2);
        return vector_at(pixels[i][j] + channel);
    }
};

template <const auto& left, const auto& right, bool Input, class Tiles>
void read_tiles(Images images, Tiles chunk, Matrices out) {
    std::vector<float> zeros(images.channels);
#pragma omp for
    for (long tile = 0; tile < chunk.tiles; tile++) {
        Pixels<Tiles, Input> pixels(images, chunk, tile, zeros.data());
        for (long c = 0; c < images.channels; c += LANES)
            transform<left, right>(
                [&](int i, int j) { return pixels.at(i, j, c); },
                [&](int i, int j, Vector value) { vector_at(out.at(i, j, tile, c)) = value; });
    }
}

template <class Tiles>
void write_tiles(Matrices in, Tiles chunk, Images images) {
    std::vector<float> discarded(images.channels);
#pragma omp for
    for (long tile = 0; tile < chunk.tiles; tile++) {
        Pixels<Tiles, false> pixels(images, chunk, tile, discarded.data());
        for (long c = 0; c < images.channels; c += LANES)
            transform<Tiles::Down::At, Tiles::Across::At>(
                [&](int i, int j) { return vector_at(in.at(i, j, tile, c)); },
                [&](int i, int j, Vector value) { pixels.at(i, j, c) = value; });
    }
}

// ---- Filters ----

// (outputs, inputs, 3, 3), with any steps between neighbours.
struct Filters {
    float* data;
    long output_step, input_step, row_step, column_step;

    INLINE float* at(long output, long input, int i, int j) const {
        return data + output * output_step + input * input_step + i * row_step + j * column_step;
    }
};

INLINE Vector gather(const float* first, long step) {
    if (step == 1) return vector_at(first);
    Vector values;
    UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = first[lane * step];
    return values;
}

// U (inputs, outputs) = G g G'.
template <const auto& G>
void read_filters(Filters g, Matrices U) {
#pragma omp for collapse(2)
    for (long panel = 0; panel < U.channels; panel += PANEL)
        for (long c = 0; c < U.rows; c++)
            for (long k = panel; k < panel + PANEL; k += LANES)
                transform<G, G>(
                    [&](int i, int j) { return gather(g.at(k, c, i, j), g.output_step); },
                    [&](int i, int j, Vector value) { vector_at(U.at(i, j, c, k)) = value; });
}

// dg = G' dU G, for dU (outputs, inputs). The input step of dg must be 1.
template <const auto& G>
void write_filters(Matrices dU, Filters dg) {
#pragma omp for collapse(2)
    for (long panel = 0; panel < dU.channels; panel += PANEL)
        for (long k = 0; k < dU.rows; k++)
            for (long c = panel; c < panel + PANEL; c += LANES)
                transform<transposed<G>, transposed<G>>(
                    [&](int i, int j) { return vector_at(dU.at(i, j, k, c)); },
                    [&](int i, int j, Vector value) { vector_at(dg.at(k, c, i, j)) = value; });
}

// ---- The convolution and its gradients. c counts input channels, and k output channels. ----

struct Workspace {
    float* scratch;
    long most_tiles, threads;
};

template <class Algorithm>
void convolve(Images x, Filters g, Images y, Workspace work) {
    Matrices U{work.scratch, FILTER_SIDE, x.channels, y.channels};           // G g G'
    Matrices V{U.end(), Algorithm::elements, work.most_tiles, x.channels};  // B' d B
    Matrices M{V.end(), Algorithm::elements, work.most_tiles, y.channels};  // V U
#pragma omp parallel num_threads(work.threads)
    {
        read_filters<Algorithm::G>(g, U);
        for_each_chunk<Algorithm>(y, work.most_tiles, [=](auto chunk) {
            using Down = typename decltype(chunk)::Down;
            using Across = typename decltype(chunk)::Across;
            read_tiles<Down::Bt, Across::Bt, true>(x, chunk, V);
#pragma omp for collapse(3)
            for (int i = 0; i < Down::elements; i++)
                for (int j = 0; j < Across::elements; j++)
                    for (long k = 0; k < y.channels; k += PANEL) {
                        Left left{V.at(i, j, 0, 0), x.channels / PANEL, V.panel_step(), PANEL};
                        float* right = U.at(Down::filter_of(i), Across::filter_of(j), 0, k);
                        multiply<PANEL, 1>(chunk.tiles, {left, right, M.at(i, j, 0, k), false});
                    }
            write_tiles(M, chunk, y);
        });
    }
}

// Add to one panel of dU's element (u, v) the products of all the elements that use it.
template <class Tiles>
void add_products(Tiles chunk, Matrices dM, Matrices V, Matrices dU, int u, int v, long c) {
    bool add = chunk.first || chunk.top || chunk.left;  // The very first product fills dU.
    for (int i = 0; i < Tiles::Down::elements; i++)
        for (int j = 0; j < Tiles::Across::elements; j++) {
            if (Tiles::Down::filter_of(i) != u || Tiles::Across::filter_of(j) != v) continue;
            for (long k = 0; k < dM.channels; k += PANEL) {
                Left left{dM.at(i, j, 0, k), 1, 0, chunk.tiles};
                multiply<1, PANEL>(PANEL, {left, V.at(i, j, 0, c), dU.at(u, v, k, c), add});
            }
            add = true;
        }
}

// At stride 1 both sides must be 3 or longer, so that the first chunk has every element.
template <class Algorithm>
void sum_filter_gradient(Images x, Filters dg, Images dy, Workspace work) {
    Matrices dU{work.scratch, FILTER_SIDE, dy.channels, x.channels};           // dM' V
    Matrices V{dU.end(), Algorithm::elements, work.most_tiles, x.channels};   // B' d B
    Matrices dM{V.end(), Algorithm::elements, work.most_tiles, dy.channels};  // A dy A'
#pragma omp parallel num_threads(work.threads)
    {
        for_each_chunk<Algorithm>(dy, work.most_tiles, [=](auto chunk) {
            using Down = typename decltype(chunk)::Down;
            using Across = typename decltype(chunk)::Across;
            read_tiles<Down::Bt, Across::Bt, true>(x, chunk, V);
            read_tiles<transposed<Down::At>, transposed<Across::At>, false>(dy, chunk, dM);
#pragma omp for collapse(3) schedule(dynamic)
            for (int u = FILTER_SIDE - 1; u >= 0; u--)  // The last ones can have the most work.
                for (int v = FILTER_SIDE - 1; v >= 0; v--)
                    for (long c = 0; c < x.channels; c += PANEL)
                        add_products(chunk, dM, V, dU, u, v, c);
        });
        write_filters<Algorithm::G>(dU, dg);
    }
}

EXPORT void forward(Images x, Filters g, Images y, int stride, Workspace work) {
    (stride == 1 ? convolve<Same<4>> : convolve<Halving>)(x, g, y, work);
}

// This is a convolution too, by filters that are turned round and have their channels swapped.
EXPORT void input_gradient(Images dx, Filters g, Images dy, int stride, Workspace work) {
    Filters turned{g.at(0, 0, 2, 2), g.input_step, g.output_step, -g.row_step, -g.column_step};
    (stride == 1 ? convolve<Same<4>> : convolve<Doubling>)(dy, turned, dx, work);
}

EXPORT void filter_gradient(Images x, Filters dg, Images dy, int stride, Workspace work) {
    (stride == 1 ? sum_filter_gradient<Same<4>> : sum_filter_gradient<Halving>)(x, dg, dy, work);
}
