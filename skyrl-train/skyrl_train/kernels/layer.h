// The two halves of the sampler's Llama layer, before and after attention, each as one call.
// Between products, Python would run on caches that the weights have just swept, and take a fifth of a step.
#include "product.h"
#include "rows.h"

// layer.py has the same two structures.
struct Linear {
  const float *panels, *bias; // the bias may be null
  Index outputs, inputs, bfloat16;
  float *kept[3]; // where the outputs of the layers that it joins are kept for the learner, or null
  Index widths[3], kept_strides[3];
};

struct Layer {
  Linear qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm, *query_norm, *key_norm; // the last two may be null
  Index heads, kv_heads;
  float eps;
};

// Of a step's products, the first `count` rows are kept, from row `first` on.
struct Kept {
  Index first, count;
};

INLINE void add(float *to, const float *from, Index size) {
  for (Index at = 0; at < size; at += LANES) store(to + at, load(to + at) + load(from + at));
}

// Rounds each row to bfloat16, into its own first half.
static void halve(float *x, Index rows, Index width) {
  in_parallel(rows, width, [&](Index first, Index stop) {
    for (float *row = x + first * width; row < x + stop * width; row += width)
      for (Index at = 0; at < width; at += LANES) store((Bfloat *)row + at, load(row + at));
  });
}

// y = linear(x), which is also added to `residual` if there is one. It may overwrite x.
static void apply(const Linear &linear, float *y, float *x, float *residual, Index rows, Kept kept) {
  Index width = linear.outputs;
  if (linear.bfloat16) halve(x, rows, linear.inputs);
  product(y, x, linear.panels, rows, width, linear.inputs, linear.inputs, linear.bfloat16);
  in_parallel(rows, width, [&](Index first, Index stop) {
    for (Index row = first; row < stop; row++) {
      float *own = y + row * width;
      if (linear.bias) add(own, linear.bias, width);
      if (residual) add(residual + row * width, own, width);
      for (int part = 0; part < 3 && linear.kept[part] && row < kept.count; own += linear.widths[part++]) {
        float *place = linear.kept[part] + (kept.first + row) * linear.kept_strides[part];
        __builtin_memcpy(place, own, sizeof(float) * linear.widths[part]);
      }
    }
  });
}

// Writes each row's rotated queries and keys, and its values. `scratch` is the size of `hidden`.
KERNEL void project(const Layer &layer, float *qkv, float *scratch, const float *hidden, const float *cos,
                    const float *sin, Index rows, Index first_kept, Index kept) {
  Index width = layer.qkv.outputs, dim = width / (layer.heads + 2 * layer.kv_heads);
  rms_norm(scratch, hidden, layer.attention_norm, rows, layer.qkv.inputs, layer.eps);
  apply(layer.qkv, qkv, scratch, nullptr, rows, {first_kept, kept});
  in_parallel(rows, width, [&](Index first, Index stop) {
    for (Index row = first; row < stop; row++)
      for (Index head = 0; head < layer.heads + layer.kv_heads; head++) {
        float *own = qkv + row * width + head * dim;
        if (const float *weight = head < layer.heads ? layer.query_norm : layer.key_norm)
          normalize(own, own, weight, dim, layer.eps);
        const float *c = cos + row * dim, *s = sin + row * dim; // the first half of `sin` is negated
        for (Index at = 0, half = dim / 2; at < half; at += LANES) {
          Floats low = load(own + at), high = load(own + half + at);
          store(own + at, low * load(c + at) + high * load(s + at));
          store(own + half + at, high * load(c + half + at) + low * load(s + half + at));
        }
      }
  });
}

// Adds attention's projection and the MLP to `hidden`. `scratch` has room for a row of `hidden` and three of the MLP's.
// It may overwrite `attended`.
KERNEL void finish(const Layer &layer, float *hidden, float *scratch, float *attended, Index rows, Index first_kept,
                   Index kept) {
  Index width = layer.out.outputs, inner = layer.down.inputs;
  float *narrow = scratch, *gated = narrow + rows * width, *gate_up = gated + rows * inner;
  apply(layer.out, narrow, attended, hidden, rows, {first_kept, kept});
  rms_norm(narrow, hidden, layer.mlp_norm, rows, width, layer.eps);
  apply(layer.gate_up, gate_up, narrow, nullptr, rows, {first_kept, kept});
  swiglu(gated, gate_up, gate_up + inner, rows, inner, 2 * inner, false);
  apply(layer.down, narrow, gated, hidden, rows, {first_kept, kept});
}
