#include <deque>
#include <system_error>
#include <vector>

#include "bindings/buffer.h"
#include "codec/fetch.h"
#include "codec/weights.h"
#include "kernels/crc32c.h"
#include "kernels/isa.h"

namespace hptio {
namespace {

nb::object fetch(nb::handle source, nb::list requests) {
  std::deque<Buffer> buffers;
  std::variant<int, Fetched> from;
  if (nb::isinstance<nb::tuple>(source)) {
    from = Fetched{nb::cast<uint64_t>(source[0]),
                   buffers.emplace_back(source[1], PyBUF_SIMPLE).bytes()};
  } else {
    from = nb::cast<int>(source);
  }
  std::vector<ChunkRequest> parsed;
  for (nb::handle request : requests) {
    const nb::object crc = request[2];
    parsed.push_back({nb::cast<uint64_t>(request[0]), nb::cast<size_t>(request[1]),
                      crc.is_none() ? std::nullopt : std::optional(nb::cast<uint32_t>(crc)),
                      static_cast<Decoding>(nb::cast<int>(request[3])),
                      buffers.emplace_back(request[4], PyBUF_WRITABLE).bytes()});
  }
  std::optional<Damage> damage;
  try {
    const nb::gil_scoped_release released;
    damage = fetch_chunks(from, parsed);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  if (!damage) return nb::none();
  return nb::make_tuple(damage->request, damage->what.c_str());
}

}  // namespace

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

  module.def("fetch_chunks", fetch);

  module.def("looks_repetitive",
             [](nb::handle data) { return looks_repetitive(Buffer(data, PyBUF_SIMPLE).bytes()); });
}

}  // namespace hptio
