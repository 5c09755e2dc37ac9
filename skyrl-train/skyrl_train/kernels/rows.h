// What lies between a layer's products, each in one pass over memory. Widths are multiples of LANES.
#pragma once
#include "vectors.h"

INLINE float inverse_rms(const float *x, Index width, float eps) {
  Floats squares = 0.0f;
  for (Index at = 0; at < width; at += LANES) squares += load(x + at) * load(x + at);
  return 1 / __builtin_sqrtf(sum(squares) / width + eps);
}

INLINE void normalize(float *y, const float *x, const float *weight, Index width, float eps) {
  float scale = inverse_rms(x, width, eps);
  for (Index at = 0; at < width; at += LANES) store(y + at, load(x + at) * scale * load(weight + at));
}

KERNEL void rms_norm(float *y, const float *x, const float *weight, Index rows, Index width, float eps) {
  in_parallel(rows, width, [&](Index first, Index stop) {
    for (Index row = first; row < stop; row++) normalize(y + row * width, x + row * width, weight, width, eps);
  });
}

// The weight's gradient is added to `parts` rows of zeros, which the caller sums, so no two threads share one.
KERNEL void rms_norm_backward(float *grad_x, float *grad_weights, const float *grad, const float *x,
                              const float *weight, Index rows, Index width, Index parts, float eps) {
  in_turns(parts, rows * width / parts, [&](Index part) {
    float *grad_weight = grad_weights + part * width;
    for (Index row = rows * part / parts * width; row < rows * (part + 1) / parts * width; row += width) {
      float scale = inverse_rms(x + row, width, eps);
      Floats along = 0.0f;
      for (Index at = 0; at < width; at += LANES) {
        Floats product = load(grad + row + at) * load(x + row + at) * scale;
        store(grad_weight + at, load(grad_weight + at) + product);
        along += product * load(weight + at);
      }
      float along_x = sum(along) * scale / width;
      for (Index at = 0; at < width; at += LANES)
        store(grad_x + row + at, (load(grad + row + at) * load(weight + at) - load(x + row + at) * along_x) * scale);
    }
  });
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

// y = silu(gate) * up, whose rows are `stride` apart.
template <class Number>
static void gated(Number *y, const Number *gate, const Number *up, Index rows, Index width, Index stride) {
  in_parallel(rows, 4 * width, [&](Index first, Index stop) {
    for (Index row = first; row < stop; row++)
      for (Index at = 0; at < width; at += LANES) {
        Floats g = load(gate + row * stride + at);
        store(y + row * width + at, g * sigmoid(g) * load(up + row * stride + at));
      }
  });
}

KERNEL void swiglu(void *y, const void *gate, const void *up, Index rows, Index width, Index stride, Index bfloat16) {
  auto as = [&]<class Number>(Number) {
    gated((Number *)y, (const Number *)gate, (const Number *)up, rows, width, stride);
  };
  bfloat16 ? as(Bfloat()) : as(float());
}

// Takes y's gradient in `grad`, and leaves y itself there, for the gradient of the next layer's weight.
template <class Number>
static void gated_backward(Number *grad_gate, Number *grad_up, Number *grad, Number *gate, Number *up, Index size) {
  in_parallel(size / LANES, 4 * LANES, [&](Index first, Index stop) {
    for (Index at = first * LANES; at < stop * LANES; at += LANES) {
      Floats g = load(gate + at), u = load(up + at), given = load(grad + at), s = sigmoid(g);
      store(grad_gate + at, given * u * s * (1.0f + g * (1.0f - s)));
      store(grad_up + at, given * g * s);
      store(grad + at, g * s * u);
    }
  });
}

KERNEL void swiglu_backward(void *grad_gate, void *grad_up, void *grad, void *gate, void *up, Index size,
                            Index bfloat16) {
  auto as = [&]<class Number>(Number) {
    gated_backward((Number *)grad_gate, (Number *)grad_up, (Number *)grad, (Number *)gate, (Number *)up, size);
  };
  bfloat16 ? as(Bfloat()) : as(float());
}

// Turns each row of logits into probabilities in place, and gives its entropy. Its log-sum-exp comes as the largest
// logit and the rest, since their sum would round away the last digits of a logprob.
KERNEL void softmax(float *logits, float *largest_logit, float *log_total, float *entropy, Index rows, Index width) {
  constexpr Index BLOCK = 1024; // a sum of blocks' sums, since a running one would lose the small terms
  in_parallel(rows, width, [&](Index first, Index stop) {
    for (Index row = first; row < stop; row++) {
      float *own = logits + row * width;
      Floats tops = -INFINITE;
      for (Index at = 0; at < width; at += LANES) tops = most(tops, load(own + at));
      float top = largest(tops);
      double total = 0, weighted = 0;
      for (Index start = 0; start < width; start += BLOCK) {
        Floats totals = 0.0f, products = 0.0f;
        for (Index at = start; at < least(start + BLOCK, width); at += LANES) {
          Floats below = load(own + at) - top, share = exponential(below);
          store(own + at, share);
          totals += share;
          products += share * below;
        }
        total += sum(totals);
        weighted += sum(products);
      }
      for (Index at = 0; at < width; at += LANES) store(own + at, load(own + at) * (float)(1 / total));
      largest_logit[row] = top;
      log_total[row] = __builtin_log(total);
      entropy[row] = __builtin_log(total) - weighted / total;
    }
  });
}
