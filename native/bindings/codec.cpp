#include "bindings/buffer.h"
#include "codec/weights.h"
#include "kernels/crc32c.h"

namespace hptio {

void bind_codec(nb::module_& module) {
  nb::exception<DecodeError>(module, "DecodeError", PyExc_ValueError);

  module.def("crc32c", [](nb::handle data) {
    const Buffer input(data, PyBUF_SIMPLE);
    const Unlocked unlocked(input->len);
    return crc32c(input.bytes());
  });

  module.def("weights_bound", weights_bound);

  module.def("encode_weights",
             [](nb::handle values, size_t width, bool rotate, bool thorough, nb::handle out) {
               const Buffer input(values, PyBUF_SIMPLE), output(out, PyBUF_WRITABLE);
               const Unlocked unlocked(input->len);
               return encode_weights(input.bytes(), {width, rotate}, thorough, output.bytes());
             });

  module.def("decode_weights", [](nb::handle stored, nb::handle out) {
    const Buffer input(stored, PyBUF_SIMPLE), output(out, PyBUF_WRITABLE);
    const Unlocked unlocked(output->len);
    decode_weights(input.bytes(), output.bytes());
  });

  module.def("looks_repetitive",
             [](nb::handle data) { return looks_repetitive(Buffer(data, PyBUF_SIMPLE).bytes()); });
}

}  // namespace hptio
