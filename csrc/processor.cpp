// Which instruction sets this processor, and its operating system, can run.
#include "dispatch.h"

#ifdef BITLEAN_X86
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

// __builtin_cpu_supports needs a runtime library that not every compiler links, and lags behind.
static bool supports(int32_t isa) {
  auto has_all = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
  unsigned a, b, c, d;
  constexpr unsigned kFma = 1 << 12, kSavesRegisters = 1 << 27, kF16c = 1 << 29;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, kFma | kSavesRegisters | kF16c)) return false;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has_all(saved, 0x6) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, 1 << 5))
    return false;
  if (isa == BITLEAN_AVX2) return true;
#ifdef BITLEAN_EMULATE_AVX512
  return isa <= BITLEAN_AMX;
#else
  constexpr unsigned kF = 1 << 16, kDq = 1 << 17, kBw = 1 << 30, kVl = 1u << 31, kVnni = 1 << 11;
  const bool avx512 = has_all(saved, 0xE0) && has_all(b, kF | kDq | kBw | kVl);
  if (isa == BITLEAN_AVX512BW) return avx512;
  const bool vnni = avx512 && has_all(c, kVnni);
  if (isa == BITLEAN_AVX512) return vnni;
  constexpr unsigned kTiles = 1 << 24, kTilesInt8 = 1 << 25, kSavesTiles = 3 << 17;
  if (isa == BITLEAN_AMX)
    return vnni && has_all(d, kTiles | kTilesInt8) && has_all(saved, kSavesTiles);
  if (a < 1 || !__get_cpuid_count(7, 1, &a, &b, &c, &d)) return false;
  if (isa == BITLEAN_AVXVNNI) return has_all(a, 1 << 4);
  // It would run on Intel's too, but has been timed against two multiply-adds only on AMD's.
  return isa == BITLEAN_AVX512BF16 && vnni && has_all(a, 1 << 5) &&
         __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
#endif
}

#elif defined(BITLEAN_ARM)
#ifdef __APPLE__
#include <sys/sysctl.h>

static bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}
static bool has_dot() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__linux__)
#include <sys/auxv.h>

static bool has_dot() { return getauxval(AT_HWCAP) >> 20 & 1; }
static bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }
#else
static bool has_dot() { return false; }
static bool has_i8mm() { return false; }
#endif

static bool supports(int32_t isa) {
  if (isa == BITLEAN_NEON) return has_dot() && has_i8mm();
  return isa == BITLEAN_NEON_BASE || (isa == BITLEAN_NEON_DOT && has_dot());
}

#else
static bool supports(int32_t) { return false; }
#endif

int32_t bitlean_supports_isa(int32_t isa) {
  return bitlean::is_built(isa) && (isa == BITLEAN_SCALAR || supports(isa));
}

int32_t bitlean_request_isa([[maybe_unused]] int32_t isa) {
#if defined(BITLEAN_X86) && defined(__linux__) && !defined(BITLEAN_EMULATE_AVX512)
  // Linux saves the tiles only for processes that ask. It holds for all threads, and across a fork.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (isa == BITLEAN_AMX) return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return true;
}
