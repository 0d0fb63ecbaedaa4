// bcryptprimitives.dll, from which wheels written in Rust take random numbers. Wine 8 lacks it.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE out, SIZE_T size) {
  return RtlGenRandom(out, (ULONG)size);
}
