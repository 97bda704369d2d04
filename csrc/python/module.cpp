#include "python/bindings.h"

#define MODULE(name, variable) NB_MODULE(name, variable)  // Expands the name first.

MODULE(SUREFOOT_MODULE, module) {
  using namespace surefoot;
  nb::set_leak_warnings(false);  // An engine may live until the interpreter ends.
  nb::class_<Machine>(module, "Machine")
      .def("__init__",
           [](Machine* self, int threads) {
             require(threads > 0 && threads <= 4096, "there must be 1 to 4096 threads");
             new (self) Machine(threads);
           })
      .def_prop_ro("progress", [](const Machine& self) { return self.pool.progress(); });
  bind_storage(module);
  bind_adapters(module);
  bind_exchange(module);
  bind_ops(module);
  bind_sampler(module);
}
