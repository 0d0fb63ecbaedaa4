// What must hold for chunks on their way into a file and out of it.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <thread>

#include "codec_checks.h"
#include "kernels/crc32c.h"
#include "pipeline/encode.h"
#include "pipeline/upload.h"
#include "pipeline/write_behind.h"

namespace hptio {

// A chunk as a save stores it, and how a load asks for it.
struct Stored {
  Buffer bytes;
  uint32_t crc;
  Decoding decoding;

  bool operator==(const Stored&) const = default;
};

inline Stored stored_by_pipeline(Bytes values, const EncodeOptions& options) {
  Buffer out(2 * weights_bound(values.size()));
  const EncodedChunk chunk = encode_chunk({values, options, Coding::kSmallest}, out);
  const Bytes bytes = chunk.codec == Codec::kNone ? values : Bytes(out).first(chunk.size);
  const auto as = [&](Decoding decoding, uint32_t crc) {
    return Stored{{bytes.begin(), bytes.end()}, crc, decoding};
  };
  switch (chunk.codec) {
    case Codec::kNone:
      return as(Decoding::kNone, chunk.crc);
    case Codec::kWeights:
    case Codec::kCutWeights:
      return as(Decoding::kWeights, chunk.crc);
    case Codec::kDelta:
      return as(Decoding::kDelta, chunk.crc);
    case Codec::kUnchanged:
      return as(Decoding::kCheck, chunk.base_crc);
    case Codec::kSparse:
      return as(Decoding::kSparse, chunk.crc);
    case Codec::kEntropy:
      return as(Decoding::kEntropy, chunk.crc);
  }
  std::abort();
}

inline Stored check_pipeline_round_trip(const Buffer& values, const EncodeOptions& options) {
  const Stored stored = stored_by_pipeline(values, options);
  Buffer out = before_load(options.base, values.size());
  const ChunkRequest request{-1,         Direct::kNever,  7,  stored.bytes.size(),
                             stored.crc, stored.decoding, out};
  expect(!fetch_chunks({&request, 1}, FileRange{7, stored.bytes}) && out == values,
         "a round trip through the pipeline");
  return stored;
}

// Checks that any bytes, in any decoding, are decoded or refused.
inline void check_pipeline_survives(Bytes stored, Decoding decoding, size_t size) {
  const Buffer input(stored.begin(), stored.end());
  same_on_every_isa("every variant fetches alike", [&] {
    Buffer out(decoding == Decoding::kNone ? input.size() : size);
    const ChunkRequest request{-1, Direct::kNever, 0, input.size(), std::nullopt, decoding, out};
    const std::optional<DamagedChunk> damage = fetch_chunks({&request, 1}, FileRange{0, input});
    return damage ? Decoded{{}, damage->what} : Decoded{out, ""};
  });
}

struct Saved {
  Buffer values, base;
  Stored stored;
};

// Writes the chunks to a file in the working folder, and reads them in every way.
inline void check_pipeline_on_a_file(const std::vector<Saved>& chunks) {
  char name[] = ".hptio-test-XXXXXX";
  const int file = mkstemp(name);
  expect(file >= 0 && unlink(name) == 0, "a temporary file");
  constexpr uint64_t kStart = 1234;
  uint64_t end = kStart;
  std::vector<Bytes> parts;
  for (const Saved& chunk : chunks) end += parts.emplace_back(chunk.stored.bytes).size();
  Buffer ring(2 * WriteBehind::kBlockBytes + (64 << 10));
  WriteBehind behind(file, kStart, ring);
  const size_t half = parts.size() / 2;
  uint64_t middle = kStart;
  for (const Bytes part : std::span(parts).first(half)) middle += part.size();
  std::thread later([&] { behind.write(middle, std::span(parts).subspan(half)); });
  behind.write(kStart, std::span(parts).first(half));
  later.join();
  behind.finish(end);

  const auto fetch = [&](Direct direct, size_t ring_bytes, size_t threads) {
    std::vector<Buffer> outs;
    std::vector<ChunkRequest> requests;
    for (uint64_t at = kStart; const auto& [values, base, stored] : chunks) {
      outs.push_back(before_load(base, values.size()));
      requests.push_back(
          {file, direct, at, stored.bytes.size(), stored.crc, stored.decoding, outs.back()});
      at += stored.bytes.size();
    }
    Buffer ring_memory(ring_bytes);
    FetchJob job(requests, 64 << 10, threads, ring_memory);
    std::vector<std::thread> helpers;
    while (helpers.size() < threads) {
      helpers.emplace_back([&] {
        while (job.has_work()) job.work({});
      });
    }
    for (std::thread& helper : helpers) helper.join();
    job.stop();
    for (size_t i = 0; i < job.done(); ++i)
      expect(outs[i] == chunks[i].values, "a file gives its values");
    if (job.done() == requests.size()) return true;
    const std::optional<DamagedChunk> damage =
        fetch_chunks(std::span(requests).subspan(job.done()));
    expect(damage && damage->what == "the file was cut short while being read", "a cut file");
    return false;
  };
  // A device's memory is the host's here, and each copy is over when it returns.
  const auto upload = [&](size_t slot, size_t threads) {
    const CudaDriver driver{[](void*, void**) { return 0; },
                            [](void*) { return 0; },
                            [](void** event, unsigned) { return *event = event, 0; },
                            [](void*, void*) { return 0; },
                            [](void*) { return 0; },
                            [](void*) { return 0; },
                            [](uint64_t device, const void* host, size_t size, void*) {
                              return std::memcpy(reinterpret_cast<void*>(device), host, size), 0;
                            }};
    std::deque<Buffer> outs;
    std::vector<ChunkRequest> requests;
    for (uint64_t at = kStart; const Saved& chunk : chunks) {
      const size_t size = chunk.stored.bytes.size();
      if (size)
        requests.push_back({file, Direct::kAlways, at, size, chunk.stored.crc, Decoding::kNone,
                            outs.emplace_back(size)});
      at += size;
    }
    Buffer pinned(2 * threads * slot), ring_memory(12 << 20);
    FetchJob job(requests, slot, 1, ring_memory), dropped({}, slot, 1, {});
    Uploader uploader(driver, nullptr, pinned, slot);
    uploader.add(job);
    uploader.add(dropped);
    uploader.remove(dropped);
    while (!uploader.wait(job, std::chrono::milliseconds(1))) {
    }
    for (size_t i = 0; i < job.done(); ++i)
      expect(crc32c(outs[i]) == requests[i].crc, "an upload gives the stored bytes");
    return job.done() == requests.size();
  };
  expect(upload(kMaxStoredBytes, 1) && upload(kMaxStoredBytes, 3), "a whole file is uploaded");
  expect(!upload(1, 2), "a chunk that is larger than a slot ends the job");
  const auto fetch_in_every_way = [&](bool is_whole) {
    for (const Direct direct : {Direct::kIfUncached, Direct::kAlways}) {
      for (const size_t ring_memory : {0, 100'000, 300'000, 12 << 20}) {
        for (const size_t threads : {1, 3})
          expect(fetch(direct, ring_memory, threads) == is_whole, "a file is read if it is whole");
      }
    }
  };
  fetch_in_every_way(true);
  expect(ftruncate(file, static_cast<off_t>(end / 2)) == 0, "cutting the file");
  fetch_in_every_way(false);
  close(file);
}

}  // namespace hptio
