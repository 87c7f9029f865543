// A vocoder's activation, x + gain * sin(frequency * x)^2, written behind the inputs that came before it.
#include "maths.h"
#include "pool.h"

extern "C" void snake(const float* x, const float* bias, const float* frequency, const float* gain,
                      const float* tail, float* out, long tail_stride, long batch, long before, long length,
                      long channels, long threads) {
  for (long b = 0; tail && b < batch; b++)
    std::copy_n(tail + b * tail_stride, before * channels, out + b * (before + length) * channels);
  pool.run(batch * length, 10 * batch * length * channels, threads, [=](long first, long last) {
    for (long row = first; row < last; row++) {
      const float* in = x + row * channels;
      float* written = out + (row + (row / length + 1) * before) * channels;
#pragma omp simd
      for (long c = 0; c < channels; c++) {
        float value = in[c] + bias[c];
        written[c] = value + gain[c] * sine_squared(frequency[c] * value);
      }
    }
  });
}
