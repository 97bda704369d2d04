// Tells which builds of the kernels this CPU can run. This file alone assumes nothing of the CPU.
#include <nanobind/nanobind.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace nb = nanobind;

namespace {

#if defined(__x86_64__)
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni") &&
         __builtin_cpu_supports("avx512bf16");
}

bool has_amx() {
#if defined(__linux__)
  constexpr unsigned kBf16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux lets a process use AMX only after it has asked.
  unsigned a, b, c, d;
  return has_avx512() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

nb::list supported() {
  nb::list sets;
#if defined(__x86_64__)
  if (has_amx()) sets.append("amx");
  if (has_avx512()) sets.append("avx512");
  if (has_avx2()) sets.append("avx2");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.append("neon");
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.append("neon");
#endif
  sets.append("portable");
  return sets;
}

}  // namespace

NB_MODULE(_detect, module) { module.def("supported", supported, "The fastest comes first."); }
