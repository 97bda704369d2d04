#include "matmul/linear.h"

namespace surefoot {
namespace {

// One group in each lane, so that nothing is summed across lanes and every set gives these bits.
struct Groups {
  Floats weights[kBlock];
  float lowest, highest;

  Floats level(int k, Floats inverse_scale) const {
    return clamp(weights[k] * inverse_scale + kRounder - kRounder, lowest, highest);
  }

  // Tries several levels for the largest weight, fits a scale to each rounding by least squares,
  // and keeps the scale with the least error. `emphasis` makes errors in large weights count for
  // more: with few levels the plain best fit clips them, which a model tolerates badly.
  Floats best_scales(float emphasis, std::initializer_list<float> overshoots) const {
    Floats extreme{}, energy{}, importance[kBlock], best_scale{}, best_fit{};
    for (Floats w : weights) {
      extreme = w * w > extreme * extreme ? w : extreme;
      energy += w * w;
    }
    Floats unit = emphasis / larger(energy, splat(1e-30f));
    for (int k = 0; k < kBlock; ++k) importance[k] = weights[k] * weights[k] * unit + 1.0f / kBlock;
    for (float overshoot : overshoots) {
      Floats inverse = extreme == 0.0f ? Floats{} : (lowest - overshoot) / extreme;
      Floats cross{}, square{};
      for (int k = 0; k < kBlock; ++k) {
        Floats q = level(k, inverse), weighted = q * importance[k];
        cross += weighted * weights[k];
        square += weighted * q;
      }
      Floats scale = cross / larger(square, splat(1e-30f)), fit = scale * cross;
      best_scale = fit > best_fit ? scale : best_scale;
      best_fit = larger(fit, best_fit);
    }
    return best_scale + 0.0f * energy;  // A weight that is not finite must not become a zero.
  }
};

// Calls visit(i, place) with each weight's index in its row, and its place among the lanes.
template <class Visit>
INLINE void for_each_place(int count, const Visit& visit) {
  int i = 0;
  for (int lane = 0; i + kBlock <= count; ++lane, i += kBlock) {
    UNROLL for (int k = 0; k < kBlock; ++k) visit(i + k, k * kLanes + lane);
  }
  for (; i < count; ++i) visit(i, i % kBlock * kLanes + i / kBlock);
}

}  // namespace

void quantize(Machine& machine, In weights, int outputs, int bits, uint8_t* values,
              uint16_t* scales) {
  const int columns = weights.width, steps = ceil_div(columns, kBlock), middle = 1 << (bits - 1);
  machine.for_each_row(outputs, columns, [&](int output) {
    for (int first = 0; first < steps; first += kLanes) {
      int start = first * kBlock, count = std::min(kLanes * kBlock, columns - start);
      Groups groups{{}, float(-middle), float(middle - 1)};
      auto* across = reinterpret_cast<float*>(groups.weights);
      const float* from = weights[output] + start;
      for_each_place(count, [=](int i, int place) { across[place] = from[i]; });

      Floats best = bits == 4 ? groups.best_scales(1, {0, -1, -.75, -.5, -.25, .25, .5, .75, 1})
                              : groups.best_scales(0, {0, -1, -2, -3, -4, -5});
      Floats inverse{};
      for (int lane = 0; lane < std::min(kLanes, steps - first); ++lane) {
        uint16_t scale = scales[size_t(output) * steps + first + lane] = to_f16(best[lane]);
        if (float rounded = from_f16(scale)) inverse[lane] = 1 / rounded;
      }
      int32_t levels[kBlock * kLanes];
      for (int k = 0; k < kBlock; ++k) {
        store(levels + k * kLanes, nearest(groups.level(k, inverse) + float(middle)));
      }
      uint8_t* to = values + size_t(output) * columns + start;
      for_each_place(count, [&](int i, int place) { to[i] = levels[place]; });
    }
  });
}

}  // namespace surefoot
