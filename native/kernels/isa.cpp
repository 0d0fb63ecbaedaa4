#include "kernels/isa.h"

#include <atomic>
#include <stdexcept>
#include <string>

#include "platform/platform.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace hptio {
namespace {

std::atomic<Isa>& selected_isa() {
  static std::atomic<Isa> isa{supported_isas().back()};
  return isa;
}

std::atomic<bool> gathers_chosen{false};

#if defined(__x86_64__)
// The processor's feature bits. __builtin_cpu_supports would need a library that clang-cl does not
// link.
struct CpuFeatures {
  // From CPUID's leaves 1 and 7.
  unsigned basic_ecx = 0, ebx = 0, ecx = 0;
  // The register sets that the operating system saves when it switches threads.
  unsigned saved_registers = 0;
};
constexpr unsigned kYmmState = 0x06, kZmmState = 0xE6;

CpuFeatures cpu_features() {
  CpuFeatures cpu;
  unsigned eax, ebx, edx;
  __get_cpuid(1, &eax, &ebx, &cpu.basic_ecx, &edx);
  __get_cpuid_count(7, 0, &eax, &cpu.ebx, &cpu.ecx, &edx);
  if (cpu.basic_ecx & bit_OSXSAVE)
    __asm__ volatile("xgetbv" : "=a"(cpu.saved_registers), "=d"(edx) : "c"(0));
  return cpu;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }
#endif

}  // namespace

#if defined(__x86_64__)
const bool kHasWideClmul = has_all(cpu_features().ecx, bit_VPCLMULQDQ);
#endif

std::string_view name_of(Isa isa) {
  constexpr std::string_view names[] = {"scalar", "neon", "avx2", "avx512"};
  return names[static_cast<int>(isa)];
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{Isa::kScalar};
#if defined(__x86_64__)
  const CpuFeatures cpu = cpu_features();
  // Every processor with AVX2 has F16C and POPCNT.
  if (has_all(cpu.saved_registers, kYmmState) && has_all(cpu.basic_ecx, bit_PCLMUL) &&
      has_all(cpu.ebx, bit_AVX2 | bit_BMI | bit_BMI2)) {
    isas.push_back(Isa::kAvx2);
    // From Ice Lake and Zen 4 on. Earlier AVX-512 cannot compress or permute single bytes.
    if (has_all(cpu.saved_registers, kZmmState) && has_all(cpu.ebx, bit_AVX512BW | bit_AVX512VL) &&
        has_all(cpu.ecx, bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VPOPCNTDQ)) {
      isas.push_back(Isa::kAvx512);
    }
  }
#elif defined(__aarch64__)
  if (has_arm_crc32()) isas.push_back(Isa::kNeon);
#endif
  return isas;
}

Isa active_isa() { return selected_isa().load(std::memory_order_relaxed); }

void select_isa(std::string_view name) {
  std::string choices;
  for (Isa isa : supported_isas()) {
    if (name_of(isa) == name) return selected_isa().store(isa);
    choices += (choices.empty() ? "" : ", ") + std::string(name_of(isa));
  }
  throw std::invalid_argument("this machine runs the instruction sets " + choices + ", not '" +
                              std::string(name) + "'");
}

bool uses_gathers() { return gathers_chosen.load(std::memory_order_relaxed); }

void use_gathers(bool gathers) { gathers_chosen.store(gathers); }

}  // namespace hptio
