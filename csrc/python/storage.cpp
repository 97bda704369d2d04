// What the ops read: matrices, the KV and the batch.
#include "matmul/linear.h"
#include "ops/attention.h"
#include "ops/kv_cache.h"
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
                 std::optional<Array<const int32_t, 1>> order) {
  size_t outputs = values.shape(0);
  Unpacked source{format, extent(outputs), raw_columns(values, format), values.data()};
  source.activation = activation;
  source.gated = gated;
  if (bias) {
    require(bias->size() == outputs, "the bias needs one value per output");
    require_aligned(*bias);
    source.bias = bias->data();
  }
  if (scales) {
    require(!is_scaled(scale_format), "scales must be floats");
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

void make_cache(KVCache* self, Format format, int pages, int heads, int head_dim) {
  require_heads(heads, head_dim);
  require(pages <= INT32_MAX / kPageSize, "the KV has too many pages");
  new (self) KVCache(format, pages, heads, head_dim);
}

size_t page_bytes(Format format, int heads, int head_dim) {
  require_heads(heads, head_dim);
  return KVCache::page_bytes(format, heads, head_dim);
}

void load_batch(Rows& rows, nb::handle batch) {
  rows.clear();
  try {
    for (nb::handle span : batch) {
      int start = field<int>(span, "start");
      require(start < kSizeLimit, "a position is past the limit");
      rows.add_span(int_field(span, "pages"), start, int_field(span, "tokens"));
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
      .def("__init__", make_matrix, "machine"_a, "format"_a, "values"_a.noconvert(),
           "bias"_a.none(), "activation"_a, "gated"_a, "scale_format"_a = Format::f32,
           "scales"_a.noconvert() = nb::none(), "group_size"_a = 0,
           "zeros"_a.noconvert() = nb::none(), "order"_a.noconvert() = nb::none())
      .def_ro("columns", &Matrix::columns)
      .def_ro("width", &Matrix::width);
  nb::class_<KVCache>(module, "KVCache")
      .def("__init__", make_cache)
      .def_static("page_bytes", page_bytes);
  nb::class_<Rows>(module, "Rows")
      .def(nb::init<>())
      .def("load", load_batch)
      .def_prop_ro("count", &Rows::count);
  module.def("quantize", quantize_into, "machine"_a, "weights"_a, "bits"_a, "values"_a.noconvert(),
             "scales"_a.noconvert());
  module.def("copy_slots", copy_slots);
}

}  // namespace surefoot
