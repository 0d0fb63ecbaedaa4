#include <algorithm>

#include "bindings/buffer.h"
#include "codec/weights.h"
#include "kernels/crc32c.h"
#include "kernels/isa.h"

namespace hptio {

void bind_codec(nb::module_& module) {
  module.def("crc32c", [](nb::handle data) {
    const Buffer input(data, PyBUF_SIMPLE);
    const Unlocked unlocked(input->len);
    return crc32c(input.bytes());
  });

  module.def("weights_bound", weights_bound);

  module.def("encode_weights", [](nb::handle values, size_t width, int mantissa_bits, bool thorough,
                                  size_t columns, size_t first, nb::handle base, nb::handle out) {
    const Buffer input(values, PyBUF_SIMPLE), before(base, PyBUF_SIMPLE),
        output(out, PyBUF_WRITABLE);
    const Unlocked unlocked(input->len);
    const EncodeOptions options{width, mantissa_bits, thorough, {columns, first}, before.bytes()};
    return encode_weights(input.bytes(), options, output.bytes());
  });

  module.def("same_bytes", [](nb::handle a, nb::handle b) {
    const Buffer first(a, PyBUF_SIMPLE), second(b, PyBUF_SIMPLE);
    const Unlocked unlocked(first->len);
    return std::ranges::equal(first.bytes(), second.bytes());
  });

  module.def("use_gathers", use_gathers);

  module.def("looks_repetitive",
             [](nb::handle data) { return looks_repetitive(Buffer(data, PyBUF_SIMPLE).bytes()); });
}

}  // namespace hptio
