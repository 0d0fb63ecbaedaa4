// Fills a folder with inputs for the fuzzer: valid chunks of every form, and their values.
#include <filesystem>
#include <fstream>
#include <set>

#include "fuzz_input.h"
#include "pipeline/tasks.h"
#include "samples.h"

int main(int, char** arguments) {
  using namespace hptio;
  const std::filesystem::path folder = arguments[1];
  std::filesystem::create_directories(folder);
  std::set<std::pair<int, bool>> seen;  // First bytes of chunks, and whether they have a base.
  for (int number = 0; number < 360; ++number) {
    const bool is_sparse = number >= 300;
    const size_t most = number % 2 ? 300 : 6000;
    const Sample sample = is_sparse ? random_step(generator() % most) : random_sample(most);
    const EncodeOptions options = sample.options();
    const auto write = [&](const char* name, FuzzHeader header, Buffer body) {
      std::ofstream(folder / (name + std::to_string(number)), std::ios::binary)
          .write(reinterpret_cast<const char*>(&header), sizeof header)
          .write(reinterpret_cast<const char*>(body.data()), body.size());
    };
    const auto size = static_cast<uint32_t>(sample.values.size());
    const auto with_base = [&](const char* name, bool encodes, Buffer body) {
      if (!encodes && !is_sparse) seen.emplace(body[0], !sample.base.empty());
      std::ranges::copy(sample.base, std::back_inserter(body));
      const FuzzHeader header{size,
                              static_cast<uint16_t>(options.grid.columns),
                              static_cast<uint16_t>(options.grid.first),
                              encodes,
                              !sample.base.empty(),
                              encodes && options.thorough,
                              static_cast<uint8_t>(options.width - 1),
                              static_cast<uint16_t>(options.mantissa_bits),
                              is_sparse};
      write(name, header, body);
    };
    with_base("chunk-", false,
              is_sparse ? check_sparse_round_trip(sample.values, sample.base, options.mantissa_bits)
                        : encoded(sample.values, options));
    if (!is_sparse && options.mantissa_bits != 0 && size > 0)
      with_base("modelled-", false, encoded_with_model(sample.values, options));
    if (number % 3 == 0) with_base("values-", true, sample.values);
    if (number < 60) {
      const uint16_t kind = number % block_types().size();
      const BlockType& type = block_types()[kind];
      const BlockSample blocks = random_blocks(type, 1024 / type.values, number / 20 * 250);
      const bool encodes = number / 10 % 2;
      Buffer body = encodes ? blocks.raw : check_quantised_round_trip(blocks.raw, blocks.chunk());
      std::ranges::copy(blocks.values, std::back_inserter(body));
      write("blocks-",
            {static_cast<uint32_t>(blocks.raw.size()), kind, static_cast<uint16_t>(blocks.lead),
             encodes, false, false, static_cast<uint8_t>(blocks.values_type), 0, false, true},
            body);
    }
    if (options.width == 1 && size > 0) {
      write("entropy-",
            {size, 0, 0, false, false, true, static_cast<uint8_t>(Decoding::kEntropy), 0, false},
            check_entropy_round_trip(sample.values));
    }
  }
  for (const int width : {2, 4, 8}) {
    for (const Form form : {kBlocks, kMovedSign, kRansTokens})
      expect(seen.contains({width | form, false}), "the seeds have every form without a base");
    for (const Form form : {kBlocks, kRansTokens, kPlaneTokens})
      expect(seen.contains({width | form, true}), "the seeds have every form over a base");
  }
}
