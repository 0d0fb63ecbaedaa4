#include "kernels/isa.h"

#include <atomic>
#include <stdexcept>
#include <string>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace hptio {
namespace {

std::atomic<Isa>& selected() {
  static std::atomic<Isa> isa{supported_isas().back()};
  return isa;
}

std::atomic<bool> gathers_chosen{false};

}  // namespace

std::string_view name_of(Isa isa) {
  constexpr std::string_view names[] = {"scalar", "neon", "avx2", "avx512"};
  return names[static_cast<int>(isa)];
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{Isa::kScalar};
#if defined(__x86_64__)
  // The builtin also asks whether the operating system saves the wide registers.
  // Every processor with AVX2 has F16C and POPCNT.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
      __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("pclmul")) {
    isas.push_back(Isa::kAvx2);
    // From Ice Lake and Zen 4 on. Earlier AVX-512 cannot compress or permute single bytes.
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") &&
        __builtin_cpu_supports("avx512vpopcntdq") && __builtin_cpu_supports("vpclmulqdq")) {
      isas.push_back(Isa::kAvx512);
    }
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) isas.push_back(Isa::kNeon);
#elif defined(__aarch64__) && defined(__APPLE__)
  isas.push_back(Isa::kNeon);
#endif
  return isas;
}

Isa active_isa() { return selected().load(std::memory_order_relaxed); }

void select_isa(std::string_view name) {
  std::string choices;
  for (Isa isa : supported_isas()) {
    if (name_of(isa) == name) return selected().store(isa);
    choices += (choices.empty() ? "" : ", ") + std::string(name_of(isa));
  }
  throw std::invalid_argument("this machine runs the instruction sets " + choices + ", not '" +
                              std::string(name) + "'");
}

bool uses_gathers() { return gathers_chosen.load(std::memory_order_relaxed); }

void use_gathers(bool gathers) { gathers_chosen.store(gathers); }

}  // namespace hptio
