// What all the kernels are made of: vectors of floats, one tile of a matrix product, and torch's threads.
// The compiler maps the vectors onto AVX2, AVX-512 or NEON. Only `add_product` names an instruction.
#pragma once

#define KERNEL extern "C" __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)") // for a loop that fills the registers, and unrolled would spill them

typedef long long Index;

// LANES comes from the build. A tile's ROWS x PANEL sums just fit in the registers.
constexpr int PANEL = 2 * LANES, ROWS = 6;
constexpr float INFINITE = __builtin_inff();

typedef float Floats __attribute__((ext_vector_type(LANES), aligned(4)));
typedef float Four __attribute__((ext_vector_type(4), aligned(4)));
typedef int Ints __attribute__((ext_vector_type(LANES), aligned(4)));
typedef unsigned Words __attribute__((ext_vector_type(LANES), aligned(4)));
typedef unsigned short Bfloat; // the upper half of a float
typedef Bfloat Bfloats __attribute__((ext_vector_type(LANES), aligned(2)));

INLINE Floats load(const float *from) { return *(const Floats *)from; }

INLINE Floats load(const Bfloat *from) {
  return __builtin_bit_cast(Floats, __builtin_convertvector(*(const Bfloats *)from, Ints) << 16);
}

INLINE void store(float *to, Floats values) { *(Floats *)to = values; }

INLINE void store(Bfloat *to, Floats values) { // rounds to the nearest, and a tie to even
  Words bits = __builtin_bit_cast(Words, values), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  *(Bfloats *)to = __builtin_convertvector(values != values ? Words(0x7fc0) : rounded, Bfloats);
}

// sums + a * b. With PAIRS, a lane of `a` and of `b` holds two bfloat16 numbers, and both products are added.
template <bool PAIRS> INLINE Floats add_product(Floats sums, Floats a, Floats b) {
  if (!PAIRS) return sums + a * b;
#ifdef __AVX512BF16__
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  auto first = [](Floats pairs) { return __builtin_bit_cast(Floats, __builtin_bit_cast(Words, pairs) << 16); };
  auto second = [](Floats pairs) { return __builtin_bit_cast(Floats, __builtin_bit_cast(Words, pairs) & 0xffff0000); };
  return sums + first(a) * first(b) + second(a) * second(b);
#endif
}

template <class Number> INLINE Number least(Number a, Number b) { return a < b ? a : b; }
template <class Number> INLINE Number most(Number a, Number b) { return a > b ? a : b; }

INLINE Four fold(Floats values) {
#if LANES == 16
  auto eight = values.lo + values.hi;
#else
  auto eight = values;
#endif
  return eight.lo + eight.hi;
}

INLINE float sum(Floats values) {
  auto two = fold(values).lo + fold(values).hi;
  return two.x + two.y;
}

INLINE Four pair_sums(Four a, Four b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
}

// The sums of four vectors, for little more than the price of one.
INLINE Four sums_of(const Floats (&each)[4]) {
  return pair_sums(pair_sums(fold(each[0]), fold(each[1])), pair_sums(fold(each[2]), fold(each[3])));
}

INLINE float largest(Floats values) {
  float found = values[0];
  UNROLL for (int lane = 1; lane < LANES; lane++) found = most(found, values[lane]);
  return found;
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, where Taylor's series to r^7 is exact in float32. NaN stays NaN.
INLINE Floats exponential(Floats x) {
  constexpr float ROUNDS = 12582912.0f; // 1.5 * 2^23: adding it leaves the nearest integer in the lowest bits
  Floats bounded = least(Floats(88.0f), x);
  Floats shifted = bounded * 1.44269504f + ROUNDS, n = shifted - ROUNDS;
  Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f; // ln 2 in two parts, the first of few bits
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r * r + r + 1.0f;
  Floats power = __builtin_bit_cast(Floats, (__builtin_bit_cast(Ints, shifted) + 127) << 23);
  return x < -80.0f ? Floats(0.0f) : series * power; // anything smaller would soon be subnormal, which is slow
}

// A matrix whose numbers are read one at a time, so it may be transposed.
struct Scalars {
  const float *at;
  Index row, column; // strides
};

// Memory that is needed next. A tile asks for `step` more floats of it at each of its own steps.
struct Ahead {
  const float *at;
  Index step;
};

template <int R, bool ADDS, bool FETCHES, bool PAIRS>
INLINE void tile(float *c, Index c_row, Scalars a, const float *b, Index b_row, Index depth, Ahead &ahead) {
  Floats sums[R][2];
  UNROLL for (int r = 0; r < R; r++) sums[r][0] = sums[r][1] = 0.0f;
  ROLLED for (Index j = 0; j < depth; j++) {
    if (FETCHES) {
      UNROLL for (int line = 0; line < PANEL; line += 16) __builtin_prefetch(ahead.at + line, 0, 2);
      ahead.at += ahead.step;
    }
    Floats left = load(b + j * b_row), right = load(b + j * b_row + LANES);
    UNROLL for (int r = 0; r < R; r++) {
      Floats factor = a.at[r * a.row + j * a.column];
      sums[r][0] = add_product<PAIRS>(sums[r][0], left, factor);
      sums[r][1] = add_product<PAIRS>(sums[r][1], right, factor);
    }
  }
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int half = 0; half < 2; half++) {
    float *to = c + r * c_row + half * LANES;
    store(to, ADDS ? load(to) + sums[r][half] : sums[r][half]);
  }
}

// c[rows, PANEL] = a[rows, depth] @ b[depth, PANEL], or += if it ADDS. The rows go in tiles of even sizes.
template <bool ADDS, bool FETCHES = false, bool PAIRS = false>
INLINE void multiply(float *c, Index c_row, Scalars a, const float *b, Index b_row, Index rows, Index depth,
                     Ahead ahead = {}) {
  for (int tiles = (rows + ROWS - 1) / ROWS; tiles; tiles--) {
    int size = rows > (ROWS - 1) * tiles ? ROWS : ((int)rows + tiles - 1) / tiles;
    switch (size) {
      case 6: tile<6, ADDS, FETCHES, PAIRS>(c, c_row, a, b, b_row, depth, ahead); break;
      case 5: tile<5, ADDS, FETCHES, PAIRS>(c, c_row, a, b, b_row, depth, ahead); break;
      case 4: tile<4, ADDS, FETCHES, PAIRS>(c, c_row, a, b, b_row, depth, ahead); break;
      case 3: tile<3, ADDS, FETCHES, PAIRS>(c, c_row, a, b, b_row, depth, ahead); break;
      case 2: tile<2, ADDS, FETCHES, PAIRS>(c, c_row, a, b, b_row, depth, ahead); break;
      default: tile<1, ADDS, FETCHES, PAIRS>(c, c_row, a, b, b_row, depth, ahead);
    }
    rows -= size;
    c += size * c_row;
    a.at += size * a.row;
  }
}

// `torch_parallel_for`, from torch's stable C interface. Threads of our own would compete with its spinning ones.
static int (*parallel_for)(Index begin, Index end, Index grain, void (*run)(Index, Index, void *), void *context);

KERNEL void use_threads(decltype(parallel_for) of_torch) { parallel_for = of_torch; }

// Calls `run(first, stop)` on each thread, for its share of the jobs. A job takes about `work` operations.
template <class Run> static void in_parallel(Index jobs, Index work, Run run) {
  constexpr Index WORTH_A_THREAD = 8192;
  auto call = [](Index first, Index stop, void *context) { (*(Run *)context)(first, stop); };
  parallel_for(0, jobs, 1 + WORTH_A_THREAD / most(work, Index(1)), call, &run);
}

// Calls `run(job)` for jobs of uneven sizes. Each thread takes the next one when it is free.
template <class Run> static void in_turns(Index jobs, Index work, Run run) {
  Index next = 0;
  in_parallel(jobs, work, [&](Index, Index) {
    for (Index job; (job = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < jobs;) run(job);
  });
}
