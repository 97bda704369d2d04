// LoRA adapters, and the choice of them for a batch's rows.
#include "ops/adapters.h"

#include "python/bindings.h"

namespace surefoot {
namespace {

// The arrays come as their bytes, since numpy has no bfloat16.
void add_term(Adapter& adapter, std::shared_ptr<Matrix> matrix, Format format,
              Array<const uint8_t, 2> a, Array<const uint8_t, 2> b) {
  require(!is_scaled(format), "an adapter's weights are floats");
  size_t element = bits_of(format) / 8;
  int rank = extent(a.shape(0)), inputs = extent(a.shape(1) / element);
  require_aligned(a, element), require_aligned(b, element);
  require(rank > 0 && b.shape(1) == rank * element, "an adapter's ranks differ");
  require(a.shape(1) % element == 0 && matrix->accepts(inputs) &&
              extent(b.shape(0)) == matrix->width * (matrix->gated ? 2 : 1),
          "an adapter does not fit its matrix");
  nb::gil_scoped_release unlocked;
  adapter.add(matrix, format, inputs, rank, a.data(), b.data());
}

void select_runs(AdapterRows& self, nb::handle runs) {
  self.rows.clear();
  for (nb::handle run : runs) {
    int count = read<int>(run[1], "a run's length");
    require(count >= 0, "a run's length is negative");
    extent(self.rows.size() + count);
    auto adapter = read<std::shared_ptr<Adapter>>(run[0], "an adapter");
    self.rows.insert(self.rows.end(), count, adapter);
  }
}

}  // namespace

void bind_adapters(nb::module_& module) {
  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<>())
      .def("add", add_term, "matrix"_a, "format"_a, "a"_a.noconvert(), "b"_a.noconvert());
  nb::class_<AdapterRows>(module, "AdapterRows").def(nb::init<>()).def("select", select_runs);
}

}  // namespace surefoot
