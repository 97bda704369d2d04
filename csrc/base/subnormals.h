#pragma once

#include <cstdint>

namespace surefoot {

// While one lives, its thread's arithmetic takes subnormals as zero. Many CPUs are a hundred times
// slower on them. The compiler may move inlined arithmetic across the change of mode, so what
// depends on it belongs in a function that is not inlined.
class FlushSubnormals {
 public:
  FlushSubnormals() : before_(mode()) { set_mode(before_ | kFlush); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { set_mode(before_); }

 private:
#if defined(__x86_64__)
  using Mode = uint32_t;
  static constexpr Mode kFlush = 0x8040;  // MXCSR's FTZ and DAZ.
  static Mode mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(Mode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
  using Mode = uint64_t;
  static constexpr Mode kFlush = 1 << 24;  // FPCR's FZ.
  static Mode mode() {
    Mode mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  using Mode = int;
  static constexpr Mode kFlush = 0;
  static Mode mode() { return 0; }
  static void set_mode(Mode) {}
#endif

  const Mode before_;
};

}  // namespace surefoot
