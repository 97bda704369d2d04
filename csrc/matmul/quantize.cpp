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

// One input's weights in a float block, for the outputs from `output` on.
template <Format F>
INLINE Floats float_weights(const std::byte* block, int input, int output) {
  auto at = [&](int k) { return block + place_in_block(F, k, output) * sizeof(Element<F>); };
  if constexpr (F == Format::f32) return load<Floats>(at(input));
  if constexpr (F == Format::f16) return from_f16(load<Halves>(at(input)));
  Words pairs = load<Words>(at(input & ~1));
  return (Floats)(input % 2 ? pairs & 0xffff0000 : pairs << 16);
}

// A block already has one group in each lane. Its largest weight simply gets the lowest level: a
// search for the best scales would delay the start, and was not found to make a better draft.
template <Format F>
void round_block(const std::byte* from, std::byte* to, uint16_t* scales) {
  for (int output = 0; output < kBlock; output += kLanes) {
    Groups groups;
    groups.lowest = -8, groups.highest = 7;
    Floats above{}, below{};
    UNROLL for (int k = 0; k < kBlock; ++k) {
      Floats w = groups.weights[k] = float_weights<F>(from, k, output);
      above = larger(above, w), below = larger(below, -w);
    }
    Floats scale = (above > below ? -above : below) / 8;
    Floats inverse = scale == 0.0f ? Floats{} : 1 / scale;
    for (int lane = 0; lane < kLanes; ++lane) scales[output + lane] = to_f16(scale[lane]);

    auto nibbles = [&](int k) { return (Words)nearest(groups.level(k, inverse) + 8.0f); };
    UNROLL for (int first = 0; first < kBlock / 2; first += 4) {
      Words word{};
      UNROLL for (int k = first; k < first + 4; ++k) {
        word |= (nibbles(k) | nibbles(k + kBlock / 2) << 4) << k % 4 * 8;
      }
      store(to + place_in_block(Format::int4, first, output), word);
    }
  }
}

}  // namespace

Matrix Matrix::to_int4(Machine& machine) const {
  require(!is_scaled(format), "only a float matrix can be rounded");
  Unpacked blank{Format::int4, gated ? 2 * width : width, columns, nullptr};
  blank.activation = activation, blank.gated = gated;
  blank.scale_format = Format::f16, blank.groups = steps, blank.group_size = kBlock;
  Matrix rounded(machine, blank);
  rounded.bias = bias, rounded.leaf_ends = leaf_ends;
  with_float_format(format, [&]<Format F>() {
    machine.pool.for_each(panels, [&](int index) {
      std::byte* start = rounded.memory_.get() + index * rounded.panel_bytes();
      for (int step = 0; step < steps; ++step) {
        std::byte* block = start + rounded.blocks_offset_ + step * block_bytes(Format::int4);
        round_block<F>(panel(index)(step), block,
                       reinterpret_cast<uint16_t*>(start) + step * kBlock);
      }
    });
  });
  return rounded;
}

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
