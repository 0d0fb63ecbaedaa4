// Bindings for checksums, and for the codecs on single chunks.
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "codec/codecs.h"
#include "kernels/crc32c.h"

namespace hptio {
namespace {

// Calls encode_quantised or decode_quantised.
template <auto code>
auto call_quantised(std::string_view kind, nb::handle from, size_t lead, nb::handle values,
                    unsigned values_type, nb::handle to) {
  const auto type = std::ranges::find(block_types(), kind, &BlockType::name);
  if (type == block_types().end() || values_type > static_cast<unsigned>(FloatType::kFloat32))
    throw std::invalid_argument(
        "the quantised codec does not support this block type or source dtype");
  const Buffer input(from, PyBUF_SIMPLE), source(values, PyBUF_SIMPLE), output(to, PyBUF_WRITABLE);
  const ReleaseGil unlocked(source->len);
  return code(input.bytes(), {*type, lead, source.bytes(), static_cast<FloatType>(values_type)},
              output.bytes());
}

}  // namespace

void bind_codec(nb::module_& module) {
  module.def(
      "crc32c",
      [](nb::handle data, uint32_t before) {
        const Buffer input(data, PyBUF_SIMPLE);
        const ReleaseGil unlocked(input->len);
        return crc32c(input.bytes(), before);
      },
      nb::arg(), nb::arg() = 0);

  module.def("weights_bound", weights_bound);

  module.def("encode_weights", [](nb::handle values, size_t width, int mantissa_bits, bool thorough,
                                  size_t columns, size_t first, nb::handle base, nb::handle out) {
    const Buffer input(values, PyBUF_SIMPLE), before(base, PyBUF_SIMPLE),
        output(out, PyBUF_WRITABLE);
    const ReleaseGil unlocked(input->len);
    const EncodeOptions options{width, mantissa_bits, thorough, {columns, first}, before.bytes()};
    return encode_weights(input.bytes(), options, output.bytes()).size;
  });

  module.def("block_types", [] {
    nb::list types;
    for (const BlockType& type : block_types())
      types.append(nb::make_tuple(type.name, type.values, type.bytes));
    return types;
  });
  module.def("quantised_bound", quantised_bound);
  module.def("encode_quantised", call_quantised<encode_quantised>);
  module.def("decode_quantised", call_quantised<decode_quantised>);

  module.def("same_bytes", [](nb::handle a, nb::handle b) {
    const Buffer first(a, PyBUF_SIMPLE), second(b, PyBUF_SIMPLE);
    const ReleaseGil unlocked(first->len);
    return std::ranges::equal(first.bytes(), second.bytes());
  });
}

}  // namespace hptio
