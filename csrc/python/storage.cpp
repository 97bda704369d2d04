// What the ops read: matrices, the KV and the batch.
#include "matmul/linear.h"
#include "ops/kv_cache.h"
#include "python/bindings.h"

namespace surefoot {
namespace {

// Arrays of any element type come as their bytes, since numpy has no bfloat16.
using Raw = Array<const uint8_t, 2>;

int raw_columns(const Raw& array, Format format) {
  size_t element = std::max(1, bits_of(format) / 8);
  require(array.shape(1) % element == 0, "an array does not hold whole elements");
  return int(array.shape(1) / element);
}

void make_matrix(Matrix* self, Machine& machine, Format format, Raw values,
                 std::optional<Vector> bias, Activation activation, bool gated, Format scale_format,
                 std::optional<Raw> scales, int group_size, std::optional<Raw> zeros,
                 std::optional<Array<const int32_t, 1>> order) {
  size_t outputs = values.shape(0);
  Unpacked source{format, int(outputs), raw_columns(values, format), values.data()};
  source.activation = activation;
  source.gated = gated;
  if (bias) {
    require(bias->size() == outputs, "the bias needs one value per output");
    source.bias = bias->data();
  }
  if (scales) {
    require(!is_scaled(scale_format), "scales must be floats");
    require(scales->shape(0) == outputs, "the scales need one row per output");
    source.scale_format = scale_format;
    source.scales = scales->data();
    source.groups = raw_columns(*scales, scale_format);
    source.group_size = group_size;
  }
  if (zeros) {
    require(zeros->shape(0) == outputs && int(zeros->shape(1)) == source.groups,
            "the zeros must be shaped like the scales");
    source.zeros = zeros->data();
  }
  if (order) source.order = {order->data(), order->size()};
  nb::gil_scoped_release unlocked;
  new (self) Matrix(machine, source);
}

void quantize_into(Machine& machine, Activations weights, int bits, Array<uint8_t, 2> values,
                   Array<uint8_t, 2> scales) {
  size_t outputs = weights.shape(0), columns = weights.shape(1);
  require(bits == 4 || bits == 8, "weights are quantized to 4 or 8 bits");
  require(values.shape(0) == outputs && values.shape(1) == columns, "the values' shape is wrong");
  require(scales.shape(0) == outputs && int(scales.shape(1)) == 2 * ceil_div(columns, kBlock),
          "the scales' shape is wrong");
  nb::gil_scoped_release unlocked;
  quantize(machine, view(weights), outputs, bits, values.data(),
           reinterpret_cast<uint16_t*>(scales.data()));
}

void load_batch(Rows& rows, nb::handle batch) {
  rows.clear();
  try {
    for (nb::handle span : batch) {
      int start = nb::cast<int>(span.attr("start"));
      rows.add_span(ints(span.attr("pages")), start, ints(span.attr("tokens")));
      for (nb::handle branch : span.attr("branches")) {
        rows.add_branch(nb::cast<int>(branch.attr("token")), ints(branch.attr("slots")));
      }
    }
  } catch (...) {
    rows.clear();
    throw;
  }
}

void copy_slots(Machine& machine, const std::vector<KVCache*>& caches, nb::handle source_slots,
                nb::handle target_slots) {
  std::vector<int> sources = ints(source_slots), targets = ints(target_slots);
  require(sources.size() == targets.size(), "each source needs one target");
  for (const KVCache* cache : caches) {
    require(cache, "a cache is missing");
    require_below(sources, size_t(cache->pages) * kPageSize, "a slot lies outside the KV");
    require_below(targets, size_t(cache->pages) * kPageSize, "a slot lies outside the KV");
  }
  nb::gil_scoped_release unlocked;
  machine.pool.for_each(int(caches.size()), [&](int layer) {
    for (size_t i = 0; i < sources.size(); ++i) caches[layer]->copy_slot(sources[i], targets[i]);
  });
}

}  // namespace

void bind_storage(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::f32)
      .value("float16", Format::f16)
      .value("bfloat16", Format::bf16)
      .value("fp8", Format::fp8)
      .value("int8", Format::int8)
      .value("int4", Format::int4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("gelu", Activation::gelu);

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix, "machine"_a, "format"_a, "values"_a, "bias"_a.none(),
           "activation"_a, "gated"_a, "scale_format"_a = Format::f32, "scales"_a = nb::none(),
           "group_size"_a = 0, "zeros"_a = nb::none(), "order"_a = nb::none())
      .def_ro("columns", &Matrix::columns)
      .def_ro("width", &Matrix::width);
  nb::class_<KVCache>(module, "KVCache")
      .def(nb::init<Format, int, int, int>())
      .def_static("page_bytes", KVCache::page_bytes);
  nb::class_<Rows>(module, "Rows")
      .def(nb::init<>())
      .def("load", load_batch)
      .def_prop_ro("count", &Rows::count);
  module.def("quantize", quantize_into);
  module.def("copy_slots", copy_slots);
}

}  // namespace surefoot
