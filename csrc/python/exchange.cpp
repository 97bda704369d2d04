// The shared memory of a group of ranks, for calls from outside a program.
#include "ops/exchange.h"

#include <numeric>

#include "python/bindings.h"

namespace surefoot {
namespace {

void open_exchange(Exchange* self, const char* path, int rank, int size) {
  require(size <= 4096, "a group cannot have more than 4096 ranks");
  new (self) Exchange(path, rank, size);
}

void sum(Exchange& exchange, Activations part, Activations out) {
  require(height(out) == height(part) && view(out).width == view(part).width,
          "the sum must be shaped like its parts");
  require_apart(part, out);
  nb::gil_scoped_release unlocked;
  Pool alone(1);
  exchange.sum(alone, part.data(), part.size(), out.data());
}

void gather(Exchange& exchange, Activations part, std::vector<int> widths,
            std::optional<Activations> out, bool to_all) {
  int width = joined_width(exchange, widths);
  require(view(part).width == widths[exchange.rank], "the part has the wrong width");
  if (out) {
    require_apart(part, *out);
    require(height(*out) == height(part) && view(out).width == width,
            "the result does not fit the parts");
  }
  nb::gil_scoped_release unlocked;
  Pool alone(1);
  exchange.gather(alone, part.data(), height(part), widths, view(out), to_all);
}

}  // namespace

int joined_width(const Exchange& exchange, const std::vector<int>& widths) {
  require(int(widths.size()) == exchange.size, "each rank needs a width");
  require_below(widths, INT32_MAX / widths.size(), "a width is out of range");
  return std::accumulate(widths.begin(), widths.end(), 0);
}

void bind_exchange(nb::module_& module) {
  nb::class_<Exchange>(module, "Exchange")
      .def("__init__", open_exchange)
      .def("sum", sum, "part"_a, "out"_a.noconvert())
      .def("gather", gather, "part"_a, "widths"_a, "out"_a.noconvert().none(), "to_all"_a = true)
      .def("leave", &Exchange::leave);
}

}  // namespace surefoot
