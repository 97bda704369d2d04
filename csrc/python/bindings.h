// Python's view of the kernels. The bindings check every shape and index, so the kernels need not.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <unordered_map>

#include "base/machine.h"

namespace surefoot {

namespace nb = nanobind;
using namespace nb::literals;

template <class T, int kDimensions>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Activations = Array<float, 2>;
using Vector = Array<const float, 1>;

// The kernels count in `int`. Sizes and positions below this leave room for their small multiples.
constexpr int kSizeLimit = 1 << 26, kMaxHeads = 1 << 16;

inline int extent(size_t size) {
  require(size < kSizeLimit, "an array is too long or too wide");
  return int(size);
}

// An array's memory.
struct Region {
  template <class... Traits>
  Region(const nb::ndarray<Traits...>& array)
      : begin(reinterpret_cast<uintptr_t>(array.data())), end(begin + array.nbytes()) {}

  uintptr_t begin, end;
};

inline void require_aligned(Region array, size_t element = sizeof(float)) {
  require(array.begin % element == 0, "an array is not aligned to its elements");
}

// The kernels write results while they still read, on several threads.
inline void require_apart(Region a, Region b) {
  require(std::max(a.begin, b.begin) >= std::min(a.end, b.end), "a result overlaps another array");
}

inline int height(const Activations& array) { return extent(array.shape(0)); }

inline Out view(const Activations& array) {
  require_aligned(array);
  return {array.data(), extent(array.shape(1))};
}

inline Out view(const std::optional<Activations>& array) { return array ? view(*array) : Out{}; }

template <class T>
T read(nb::handle value, const char* name) {
  T result;
  if (nb::try_cast(value, result)) return result;
  throw nb::type_error((std::string(name) + " has the wrong type, or is out of range").c_str());
}

// `name` must be a literal. Its Python string is made once, since a step reads thousands of fields.
inline nb::object attribute(nb::handle object, const char* name) {
  static std::unordered_map<const char*, PyObject*> strings;  // The GIL guards it.
  PyObject*& string = strings[name];
  if (!string && !(string = PyUnicode_InternFromString(name))) throw nb::python_error();
  return nb::getattr(object, string);
}

template <class T>
T field(nb::handle object, const char* name) {
  return read<T>(attribute(object, name), name);
}

// Any sequence of integers. An array('i') is copied whole.
inline std::vector<int> ints(nb::handle sequence, const char* name) {
  Py_buffer buffer;
  if (PyObject_CheckBuffer(sequence.ptr())) {
    if (PyObject_GetBuffer(sequence.ptr(), &buffer, PyBUF_FORMAT | PyBUF_ND)) {
      throw nb::python_error();
    }
    std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
    if (buffer.ndim == 1 && std::strcmp(buffer.format, "i") == 0) {
      std::vector<int> values(buffer.len / sizeof(int));
      if (buffer.len) std::memcpy(values.data(), buffer.buf, buffer.len);
      return values;
    }
  }
  return read<std::vector<int>>(sequence, name);
}

inline std::vector<int> int_field(nb::handle object, const char* name) {
  return ints(attribute(object, name), name);
}

inline void require_below(const std::vector<int>& indices, size_t limit, const char* what) {
  for (int index : indices) require(index >= 0 && size_t(index) < limit, what);
}

class Exchange;
// Checks the widths of the ranks' parts, and adds them up.
int joined_width(const Exchange& exchange, const std::vector<int>& widths);

void bind_storage(nb::module_& module);
void bind_adapters(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_sampler(nb::module_& module);

}  // namespace surefoot
