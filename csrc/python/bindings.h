// Python's view of the kernels. The bindings check every shape and index, so the kernels need not.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/machine.h"

namespace surefoot {

namespace nb = nanobind;
using namespace nb::literals;

template <class T, int kDimensions>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Activations = Array<float, 2>;
using Vector = Array<const float, 1>;

inline int height(const Activations& array) { return int(array.shape(0)); }
inline Out view(const Activations& array) { return {array.data(), int(array.shape(1))}; }
inline Out view(const std::optional<Activations>& array) { return array ? view(*array) : Out{}; }

// Any sequence of integers. An array('i') is copied whole.
inline std::vector<int> ints(nb::handle sequence) {
  Py_buffer buffer;
  if (PyObject_CheckBuffer(sequence.ptr())) {
    if (PyObject_GetBuffer(sequence.ptr(), &buffer, PyBUF_FORMAT | PyBUF_ND)) {
      throw nb::python_error();
    }
    std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
    if (std::strcmp(buffer.format, "i") == 0) {
      const int* first = static_cast<const int*>(buffer.buf);
      return {first, first + buffer.len / sizeof(int)};
    }
  }
  return nb::cast<std::vector<int>>(sequence);
}

inline void require_below(const std::vector<int>& indices, size_t limit, const char* what) {
  for (int index : indices) require(index >= 0 && size_t(index) < limit, what);
}

void bind_storage(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_sampler(nb::module_& module);

}  // namespace surefoot
