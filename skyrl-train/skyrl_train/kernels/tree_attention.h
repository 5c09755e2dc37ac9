// Flash attention (Dao et al. 2022) over a prefix tree, forward and backward.
//
// Each lane of a vector holds one query: a node, and one of the heads that share a key head. So a softmax needs no sum
// across lanes, and keys and values are read as they lie.
//
// Queries and outputs are [nodes, heads, dim]. Keys and values are [kv_heads, nodes, dim]. `dim` is a multiple of PANEL.
#include "vectors.h"

constexpr Index QUERIES = 2 * PANEL, KEYS = 48; // in a block of scores

struct Run {
  Index start, stop, end; // nodes start:stop are seen by themselves, and by stop:end
};

struct Tree {
  const Run *runs;
  Index run_count, nodes, heads, kv_heads, dim;
  float scale;

  Index group() const { return heads / kv_heads; }
  Index tiles() const { return (nodes * group() + QUERIES - 1) / QUERIES; }
};

// Consecutive queries of one key head. Lanes past the tree's end repeat its last query.
struct Queries {
  const Tree &tree;
  Index count, rows[QUERIES]; // each one's place among [nodes, heads]
  int nodes[QUERIES];

  Queries(const Tree &tree, Index kv_head, Index tile) : tree(tree) {
    count = least(QUERIES, tree.nodes * tree.group() - tile * QUERIES);
    for (Index lane = 0; lane < QUERIES; lane++) {
      int query = tile * QUERIES + least(lane, count - 1), group = tree.group();
      nodes[lane] = query / group;
      rows[lane] = nodes[lane] * tree.heads + kv_head * group + query % group;
    }
  }

  // Copies their rows into [dim, QUERIES].
  void transpose(float *to, const float *from, float factor) const {
    for (Index lane = 0; lane < QUERIES; lane++)
      for (Index at = 0; at < tree.dim; at++) to[at * QUERIES + lane] = from[rows[lane] * tree.dim + at] * factor;
  }

  // Calls `visit(start, size, end)` for each block of keys that any of them sees. `end` is that of the keys' run.
  template <class Visit> void each_block(Visit visit) const {
    Index first = nodes[0], last = nodes[QUERIES - 1];
    for (const Run *run = tree.runs; run < tree.runs + tree.run_count && run->start <= last; run++)
      for (Index start = run->start, stop = least(run->stop, last + 1); run->end > first && start < stop; start += KEYS)
        visit(start, least(KEYS, stop - start), run->end);
  }

  // Sets the scores of the keys that a query does not see to minus infinity.
  void mask(float *scores, Index start, Index size, Index end) const {
    if (start + size - 1 <= nodes[0] && nodes[QUERIES - 1] < end) return;
    for (Index key = 0; key < size; key++)
      for (Index lane = 0; lane < QUERIES; lane += LANES) {
        Ints own = *(const Ints *)(nodes + lane);
        float *at = scores + key * QUERIES + lane;
        store(at, ((own >= int(start + key)) & (own < int(end))) ? load(at) : Floats(-INFINITE));
      }
  }
};

// c[rows, width] = a[rows, depth] @ b[depth, width], or += if it ADDS.
template <bool ADDS> INLINE void block_product(float *c, Scalars a, const float *b, Index rows, Index depth, Index width) {
  for (Index at = 0; at < width; at += PANEL) multiply<ADDS>(c + at, width, a, b + at, width, rows, depth);
}

KERNEL void tree_attention(float *out, float *lse, const float *query, const float *key, const float *value,
                           const Run *runs, Index run_count, Index nodes, Index heads, Index kv_heads, Index dim,
                           float scale) {
  Tree tree = {runs, run_count, nodes, heads, kv_heads, dim, scale};
  in_turns(kv_heads * tree.tiles(), QUERIES * KEYS * dim, [&](Index job) {
    Index kv_head = job / tree.tiles();
    Queries own(tree, kv_head, job % tree.tiles());
    alignas(64) float queries[dim * QUERIES], sums[dim * QUERIES], shares[KEYS * QUERIES], tops[QUERIES], totals[QUERIES];
    own.transpose(queries, query, scale);
    for (Index at = 0; at < dim * QUERIES; at += LANES) store(sums + at, 0.0f);
    for (Index lane = 0; lane < QUERIES; lane++) tops[lane] = -__FLT_MAX__, totals[lane] = 0;
    own.each_block([&](Index start, Index size, Index end) {
      Index first = (kv_head * nodes + start) * dim;
      block_product<false>(shares, {key + first, dim, 1}, queries, size, dim, QUERIES);
      own.mask(shares, start, size, end);
      for (Index lane = 0; lane < QUERIES; lane += LANES) {
        Floats top = load(tops + lane), total = 0.0f;
        for (Index at = lane; at < size * QUERIES; at += QUERIES) top = most(top, load(shares + at));
        for (Index at = lane; at < size * QUERIES; at += QUERIES) {
          store(shares + at, exponential(load(shares + at) - top));
          total += load(shares + at);
        }
        Floats shrinks = exponential(load(tops + lane) - top);
        store(tops + lane, top);
        store(totals + lane, load(totals + lane) * shrinks + total);
        for (Index at = lane; at < dim * QUERIES; at += QUERIES) store(sums + at, load(sums + at) * shrinks);
      }
      block_product<true>(sums, {value + first, 1, dim}, shares, dim, size, QUERIES);
    });
    for (Index lane = 0; lane < own.count; lane++) {
      lse[own.rows[lane]] = tops[lane] + __builtin_log(totals[lane]);
      float inverse = 1 / totals[lane];
      for (Index at = 0; at < dim; at++) out[own.rows[lane] * dim + at] = sums[at * QUERIES + lane] * inverse;
    }
  });
}

// The keys' and values' gradients are added to `parts` tensors of zeros, which the caller sums. So no two threads
// write to one place, and the result does not depend on which of them comes first.
KERNEL void tree_attention_backward(float *grad_query, float *grad_keys, float *grad_values, const float *grad,
                                    const float *out, const float *lse, const float *query, const float *key,
                                    const float *value, const Run *runs, Index run_count, Index nodes, Index heads,
                                    Index kv_heads, Index dim, Index parts, float scale) {
  Tree tree = {runs, run_count, nodes, heads, kv_heads, dim, scale};
  in_turns(parts * kv_heads, QUERIES * KEYS * dim, [&](Index job) {
    Index kv_head = job % kv_heads;
    alignas(64) float queries[dim * QUERIES], grads[dim * QUERIES], sums[dim * QUERIES];
    alignas(64) float query_rows[QUERIES * dim], grad_rows[QUERIES * dim];
    alignas(64) float shares[KEYS * QUERIES], slopes[KEYS * QUERIES], lses[QUERIES], means[QUERIES];
    for (Index tile = job / kv_heads; tile < tree.tiles(); tile += parts) {
      Queries own(tree, kv_head, tile);
      own.transpose(queries, query, scale);
      own.transpose(grads, grad, 1);
      for (Index lane = 0; lane < QUERIES; lane++) {
        Floats products = 0.0f;
        for (Index at = 0, row = own.rows[lane] * dim; at < dim; at += LANES) {
          store(query_rows + lane * dim + at, load(query + row + at) * scale);
          store(grad_rows + lane * dim + at, load(grad + row + at));
          store(sums + lane * dim + at, 0.0f);
          products += load(grad + row + at) * load(out + row + at);
        }
        lses[lane] = lse[own.rows[lane]];
        means[lane] = sum(products);
      }
      own.each_block([&](Index start, Index size, Index end) {
        Index first = (kv_head * nodes + start) * dim, written = (job * nodes + start) * dim;
        block_product<false>(shares, {key + first, dim, 1}, queries, size, dim, QUERIES);
        block_product<false>(slopes, {value + first, dim, 1}, grads, size, dim, QUERIES);
        own.mask(shares, start, size, end);
        for (Index at = 0; at < size * QUERIES; at += LANES) {
          Floats share = exponential(load(shares + at) - load(lses + at % QUERIES));
          store(shares + at, share);
          store(slopes + at, share * (load(slopes + at) - load(means + at % QUERIES)));
        }
        block_product<true>(grad_values + written, {shares, QUERIES, 1}, grad_rows, size, own.count, dim);
        block_product<true>(grad_keys + written, {slopes, QUERIES, 1}, query_rows, size, own.count, dim);
        block_product<true>(sums, {slopes, 1, QUERIES}, key + first, own.count, size, dim);
      });
      for (Index lane = 0; lane < own.count; lane++)
        for (Index at = 0; at < dim; at += LANES)
          store(grad_query + own.rows[lane] * dim + at, load(sums + lane * dim + at) * scale);
    }
  });
}
