// The sampler's matrix products. With few rows they wait for memory, unless the weights are fetched ahead.
#pragma once
#include "vectors.h"

KERNEL Index panel_width() { return PANEL; }

// y[m, n] = x[m, k] @ w.T, for weights that are packed as [n / PANEL, k, PANEL], and so are read in order.
// While one panel is multiplied, the next is fetched.
template <bool PAIRS>
static void by_panels(float *y, const float *x, Index x_row, const float *panels, Index m, Index n, Index k) {
  constexpr Index CACHED = 65536; // floats of x that stay in the cache while every panel passes
  Index across = n / PANEL, limit = most(CACHED / k, Index(64)), blocks = (m + limit - 1) / limit;
  Index block = (m + blocks - 1) / blocks;
  in_parallel(blocks * across, block * k, [&](Index first, Index stop) {
    for (Index job = first; job < stop; job++) {
      Index row = job / across * block, panel = job % across, rows = least(block, m - row);
      Index tiles = most((rows + ROWS - 1) / ROWS, Index(1));
      const float *own = panels + panel * k * PANEL;
      Ahead next = {own + k * PANEL, (PANEL + tiles - 1) / tiles};
      Scalars given = {x + row * x_row, x_row, 1};
      multiply<false, true, PAIRS>(y + row * n + panel * PANEL, n, given, own, PANEL, rows, k, next);
    }
  });
}

// In bfloat16, two neighbours along k take the place of one float. The rows of x start `x_row` floats apart.
KERNEL void product(float *y, const float *x, const float *panels, Index m, Index n, Index k, Index x_row,
                    Index bfloat16) {
  bfloat16 ? by_panels<true>(y, x, x_row, panels, m, n, k / 2) : by_panels<false>(y, x, x_row, panels, m, n, k);
}

constexpr int THIN_ROWS = 3, THIN_COLUMNS = 4;

template <int R> INLINE void dots(float *y, const float *x, const float *w, Index n, Index k, Ahead &ahead) {
  Floats sums[R][THIN_COLUMNS] = {};
  ROLLED for (Index j = 0; j < k; j += LANES) {
    UNROLL for (int line = 0; line < THIN_COLUMNS * LANES; line += 16) __builtin_prefetch(ahead.at + line, 0, 2);
    ahead.at += ahead.step;
    Floats given[R];
    UNROLL for (int r = 0; r < R; r++) given[r] = load(x + r * k + j);
    UNROLL for (int column = 0; column < THIN_COLUMNS; column++) {
      Floats weights = load(w + column * k + j);
      UNROLL for (int r = 0; r < R; r++) sums[r][column] += given[r] * weights;
    }
  }
  UNROLL for (int r = 0; r < R; r++) *(Four *)(y + r * n) = sums_of(sums[r]);
}

// The same for weights as torch holds them, [n, k], and so for those that the sampler cannot pack. It is meant for
// few rows. `n` is a multiple of THIN_COLUMNS, and `k` of LANES.
KERNEL void thin_product(float *y, const float *x, const float *w, Index m, Index n, Index k) {
  Index tiles = (m + THIN_ROWS - 1) / THIN_ROWS;
  in_parallel(n / THIN_COLUMNS, m * k, [&](Index first, Index stop) {
    for (Index column = first * THIN_COLUMNS; column < stop * THIN_COLUMNS; column += THIN_COLUMNS) {
      const float *own = w + column * k;
      Ahead next = {own + 2 * THIN_COLUMNS * k, (THIN_COLUMNS * LANES + tiles - 1) / tiles};
      for (Index row = 0; row < m; row += THIN_ROWS) switch (m - row) {
          case 1: dots<1>(y + row * n + column, x + row * k, own, n, k, next); break;
          case 2: dots<2>(y + row * n + column, x + row * k, own, n, k, next); break;
          default: dots<3>(y + row * n + column, x + row * k, own, n, k, next);
        }
    }
  });
}
