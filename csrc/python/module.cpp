#include "python/bindings.h"

#define MODULE(name, variable) NB_MODULE(name, variable)  // Expands the name first.

MODULE(SUREFOOT_MODULE, module) {
  using namespace surefoot;
  nb::set_leak_warnings(false);  // An engine may live until the interpreter ends.
  nb::class_<Machine>(module, "Machine")
      .def(
          "__init__",
          [](Machine* self, int threads, const std::vector<std::vector<int>>& cpus) {
            require(threads > 0 && threads <= 4096, "there must be 1 to 4096 threads");
            require(cpus.empty() || std::ssize(cpus) == threads, "each thread needs its CPUs");
            new (self) Machine(threads, cpus);
          },
          "threads"_a, "cpus"_a = nb::list())
      .def_prop_ro("progress", [](const Machine& self) { return self.pool.progress(); })
      // Calls `work`, and gives the number of tasks in each of the parallel loops that it ran.
      .def("loop_sizes", [](Machine& self, nb::callable work) {
        std::vector<int> sizes;
        self.pool.loop_sizes = &sizes;
        std::unique_ptr<Pool, void (*)(Pool*)> end(&self.pool,
                                                   [](Pool* pool) { pool->loop_sizes = nullptr; });
        work();
        return sizes;
      });
  bind_storage(module);
  bind_adapters(module);
  bind_exchange(module);
  bind_ops(module);
  bind_sampler(module);
}
