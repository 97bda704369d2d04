// What the ops read: matrices, the KV, recurrent states and the batch.
#include "matmul/linear.h"
#include "ops/attention.h"
#include "ops/kv_cache.h"
#include "ops/recurrent.h"
#include "python/bindings.h"

namespace surefoot {
namespace {

// Arrays of any element type come as their bytes, since numpy has no bfloat16.
using Raw = Array<const uint8_t, 2>;

int raw_columns(const Raw& array, Format format) {
  size_t element = std::max(1, bits_of(format) / 8);
  require(array.shape(1) % element == 0, "an array does not hold whole elements");
  require_aligned(array, element);
  return extent(array.shape(1) / element);
}

void make_matrix(Matrix* self, Machine& machine, Format format, Raw values,
                 std::optional<Vector> bias, Activation activation, bool gated, Format scale_format,
                 std::optional<Raw> scales, int group_size, std::optional<Raw> zeros,
                 std::optional<Array<const int32_t, 1>> order, std::optional<Vector> output_scales,
                 int super_size, std::optional<Raw> super_scales, std::optional<Raw> super_mins,
                 const std::vector<int>& leaves) {
  size_t outputs = values.shape(0);
  Unpacked source{format, extent(outputs), raw_columns(values, format), values.data()};
  source.activation = activation;
  source.gated = gated;
  source.leaves = leaves;
  if (bias) {
    require(bias->size() == outputs, "the bias needs one value per output");
    require_aligned(*bias);
    source.bias = bias->data();
  }
  if (scales) {
    require(scales->shape(0) == outputs, "the scales need one row per output");
    require(group_size < kSizeLimit, "the groups are too large");
    source.scale_format = scale_format;
    source.scales = scales->data();
    source.groups = raw_columns(*scales, scale_format);
    source.group_size = group_size;
  }
  if (zeros) {
    require(scales && zeros->shape(0) == outputs && extent(zeros->shape(1)) == source.groups,
            "the zeros must be shaped like the scales");
    source.zeros = zeros->data();
  }
  if (order) {
    require(extent(order->size()) == source.columns, "the order needs one input per column");
    require_aligned(*order);
    source.order = {order->data(), order->size()};
  }
  if (output_scales) {
    require(output_scales->size() == outputs, "the output scales need one value per output");
    require_aligned(*output_scales);
    source.output_scales = output_scales->data();
  }
  auto supers = [&](const Raw& halves) {
    require(super_size > 0 && super_size < kSizeLimit && halves.shape(0) == outputs &&
                raw_columns(halves, Format::f16) == ceil_div(source.columns, super_size),
            "the super-scales do not match the super-groups");
    return reinterpret_cast<const uint16_t*>(halves.data());
  };
  source.super_size = super_size;
  if (super_scales) source.super_scales = supers(*super_scales);
  if (super_mins) source.super_mins = supers(*super_mins);
  nb::gil_scoped_release unlocked;
  new (self) Matrix(machine, source);
}

void quantize_into(Machine& machine, Activations weights, int bits, Array<uint8_t, 2> values,
                   Array<uint8_t, 2> scales) {
  size_t outputs = height(weights), columns = view(weights).width;
  require(bits == 4 || bits == 8, "weights are quantized to 4 or 8 bits");
  require(values.shape(0) == outputs && values.shape(1) == columns, "the values' shape is wrong");
  require(scales.shape(0) == outputs && extent(scales.shape(1)) == 2 * ceil_div(columns, kBlock),
          "the scales' shape is wrong");
  require_aligned(scales, sizeof(uint16_t));
  require_apart(weights, values), require_apart(weights, scales), require_apart(values, scales);
  nb::gil_scoped_release unlocked;
  quantize(machine, view(weights), outputs, bits, values.data(),
           reinterpret_cast<uint16_t*>(scales.data()));
}

void require_heads(int heads, int head_dim) {
  require(heads > 0 && heads <= kMaxHeads, "the number of heads is out of range");
  require(head_dim > 0 && head_dim <= kMaxHeadDim, "the size of a head is out of range");
}

void make_cache(KVCache* self, Format format, int pages, int heads, int key_dim, int value_dim) {
  require_heads(heads, key_dim), require_heads(heads, value_dim);
  require(pages <= INT32_MAX / kPageSize, "the KV has too many pages");
  new (self) KVCache(format, pages, heads, key_dim, value_dim);
}

size_t page_bytes(Format format, int heads, int key_dim, int value_dim) {
  require_heads(heads, key_dim), require_heads(heads, value_dim);
  return KVCache::page_bytes(format, heads, key_dim, value_dim);
}

std::vector<float> copy_of(const Vector& weights, size_t length) {
  require(weights.size() == length, "a vector of weights has the wrong length");
  require_aligned(weights);
  return {weights.data(), weights.data() + length};
}

void require_slots(int states, int scratch) {
  require(states < kSizeLimit && scratch < kSizeLimit, "a recurrent cache has too many slots");
}

void make_convolution(Convolution* self, Array<const float, 2> weight, std::optional<Vector> bias,
                      Activation activation, int states, int scratch) {
  int taps = extent(weight.shape(0)), channels = extent(weight.shape(1));
  require(taps > 0 && taps <= kMaxTaps, "a convolution must have 1 to 32 taps");
  require(channels > 0, "a convolution needs a channel");
  require_aligned(weight);
  require_slots(states, scratch);
  std::vector<float> biases = bias ? copy_of(*bias, channels) : std::vector<float>(channels);
  new (self) Convolution({weight.data(), channels}, taps, biases, activation, states, scratch);
}

void make_linear_attention(LinearAttention* self, int heads, int key_heads, int key_dim,
                           int value_dim, Vector a, Vector dt_bias, std::optional<Vector> d,
                           float least_dt, float most_dt, int states, int scratch) {
  require_heads(key_heads, key_dim), require_heads(heads, value_dim);
  require(heads % key_heads == 0, "the key heads must divide the heads");
  require(least_dt <= most_dt, "the limits of dt are out of order");
  require_slots(states, scratch);
  LinearAttention::Layer layer{heads,
                               key_heads,
                               key_dim,
                               value_dim,
                               copy_of(a, heads),
                               copy_of(dt_bias, heads),
                               d ? copy_of(*d, heads) : std::vector<float>{},
                               least_dt,
                               most_dt};
  new (self) LinearAttention(layer, states, scratch);
}

std::vector<Save> saves_of(nb::handle span) {
  std::vector<Save> saves;
  for (nb::handle save : attribute(span, "saves")) {
    std::vector<int> pair = ints(save, "saves");
    require(pair.size() == 2, "a save is a count and a slot");
    saves.push_back({pair[0], pair[1]});
  }
  return saves;
}

void load_batch(Rows& rows, nb::handle batch) {
  rows.clear();
  try {
    for (nb::handle span : batch) {
      int start = field<int>(span, "start");
      require(start < kSizeLimit, "a position is past the limit");
      rows.add_span(int_field(span, "pages"), start, int_field(span, "tokens"),
                    field<int>(span, "rope_shift"));
      if (nb::object pages = attribute(span, "window_pages"); !pages.is_none()) {
        rows.set_window_pages(ints(pages, "window_pages"));
      }
      for (nb::handle range : attribute(span, "bidirectional")) {
        std::vector<int> pair = ints(range, "bidirectional");
        require(pair.size() == 2, "a bidirectional range is a first position and an end");
        rows.add_bidirectional(pair[0], pair[1]);
      }
      rows.set_state(field<int>(span, "state"), saves_of(span));
      for (nb::handle branch : attribute(span, "branches")) {
        rows.add_branch(field<int>(branch, "token"), int_field(branch, "slots"));
      }
    }
  } catch (...) {
    rows.clear();
    throw;
  }
}

void copy_slots(Machine& machine, const std::vector<KVCache*>& caches, nb::handle source_slots,
                nb::handle target_slots) {
  std::vector<int> sources = ints(source_slots, "sources"), targets = ints(target_slots, "targets");
  require(sources.size() == targets.size(), "each source needs one target");
  for (const KVCache* cache : caches) {
    require(cache, "a cache is missing");
    require(std::ranges::count(caches, cache) == 1, "a cache is named twice");
    require_below(sources, size_t(cache->pages) * kPageSize, "a slot lies outside the KV");
    require_below(targets, size_t(cache->pages) * kPageSize, "a slot lies outside the KV");
  }
  nb::gil_scoped_release unlocked;
  machine.pool.for_each(int(caches.size()), [&](int layer) {
    for (size_t i = 0; i < sources.size(); ++i) caches[layer]->copy_slot(sources[i], targets[i]);
  });
}

void replay(Machine& machine, const std::vector<Recurrent*>& caches, nb::handle sequence) {
  std::vector<Replay> replays;
  std::vector<int> states;
  for (nb::handle each : sequence) {
    replays.push_back({field<int>(each, "state"), int_field(each, "slots")});
    states.push_back(replays.back().state);
  }
  std::ranges::sort(states);
  require(std::ranges::adjacent_find(states) == states.end(), "a state is named twice");
  for (const Recurrent* cache : caches) {
    require(cache, "a cache is missing");
    require(std::ranges::count(caches, cache) == 1, "a cache is named twice");
    require_below(states, cache->states, "a state's slot lies outside the cache");
    for (const Replay& each : replays) {
      require_below(each.slots, cache->scratch, "a scratch slot lies outside the cache");
    }
  }
  nb::gil_scoped_release unlocked;
  for (Recurrent* cache : caches) cache->replay(machine, replays);
}

}  // namespace

void bind_storage(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::f32)
      .value("float16", Format::f16)
      .value("bfloat16", Format::bf16)
      .value("fp8", Format::fp8)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("mxfp4", Format::mxfp4)
      .value("nvfp4", Format::nvfp4)
      .value("iq4", Format::iq4)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("gelu", Activation::gelu)
      .value("sigmoid", Activation::sigmoid)
      .value("relu2", Activation::relu2)
      .value("clamped_swiglu", Activation::clamped_swiglu);

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix, "machine"_a, "format"_a, "values"_a.noconvert(),
           "bias"_a.none(), "activation"_a, "gated"_a, "scale_format"_a = Format::f32,
           "scales"_a.noconvert() = nb::none(), "group_size"_a = 0,
           "zeros"_a.noconvert() = nb::none(), "order"_a.noconvert() = nb::none(),
           "output_scales"_a = nb::none(), "super_size"_a = 0,
           "super_scales"_a.noconvert() = nb::none(), "super_mins"_a.noconvert() = nb::none(),
           "leaves"_a = std::vector<int>{})
      .def("to_int4", &Matrix::to_int4, nb::call_guard<nb::gil_scoped_release>())
      .def_ro("columns", &Matrix::columns)
      .def_ro("width", &Matrix::width);
  nb::class_<KVCache>(module, "KVCache")
      .def("__init__", make_cache)
      .def_static("page_bytes", page_bytes);
  nb::class_<Recurrent>(module, "Recurrent");
  nb::class_<Convolution, Recurrent>(module, "Convolution")
      .def("__init__", make_convolution, "weight"_a, "bias"_a.none(), "activation"_a, "states"_a,
           "scratch"_a);
  nb::class_<LinearAttention, Recurrent>(module, "LinearAttention")
      .def("__init__", make_linear_attention, "heads"_a, "key_heads"_a, "key_dim"_a, "value_dim"_a,
           "a"_a, "dt_bias"_a, "d"_a.none(), "least_dt"_a, "most_dt"_a, "states"_a, "scratch"_a)
      .def_prop_ro("width", [](const LinearAttention& self) { return self.layer.values(); });
  nb::class_<Rows>(module, "Rows")
      .def(nb::init<>())
      .def("load", load_batch)
      .def_prop_ro("count", &Rows::count);
  module.def("quantize", quantize_into, "machine"_a, "weights"_a, "bits"_a, "values"_a.noconvert(),
             "scales"_a.noconvert());
  module.def("copy_slots", copy_slots);
  module.def("replay", replay);
}

}  // namespace surefoot
