// Decodes the forms of the weights codec that have a model. A part is a span.
#include "tokens.cuh"

constexpr unsigned kSpanValues = 4 * kBlockValues, kPlaneTables = 7;
// Room for a block's row and column terms, as in decoder.py. A chunk has 17 of the longest rows.
constexpr unsigned kWorkspaceBytes = kBlockValues + 64;

struct Model {
  bool over_base;
  unsigned width, mantissa_bits, origin, columns, first, tables;
  const uint8_t *row_terms, *column_terms;
  uint8_t* values;

  int scale(unsigned i) const {
    const unsigned row = (first + i) / columns, column = (first + i) % columns;
    return static_cast<int16_t>(origin + row_terms[row] + column_terms[column]);
  }
  uint16_t& top(unsigned i) const {
    return reinterpret_cast<uint16_t*>(values)[(i + 1) * width / 2 - 1];
  }
  unsigned table(unsigned i) const {
    const int s = scale(i);
    const int table = over_base ? (top(i) % 32768 >> mantissa_bits) - (s >> 2) : s & 3;
    return std::min<int>(std::max(table, 0), tables - 1);
  }
  // The lower bytes stay as they are in the base, or else become zeros.
  void add(unsigned i, uint16_t residual) const {
    const uint16_t predicted = over_base ? top(i) : (scale(i) >> 2) * (1 << mantissa_bits);
    if (!over_base && width > 2) as_integers(values, width, [&](auto* all) { all[i] = 0; });
    top(i) = predicted + residual;
  }
};

inline const uint8_t* read_terms(Reader& input, unsigned n, uint8_t* terms) {
  decode_plane(input, n);
  for (unsigned i = threadIdx.x; input.ok && i < n; i += kThreads) terms[i] = symbol_at(i);
  __syncthreads();
  return terms;
}

// The tops come first, since a carry out of the lower planes would change the tables. So those
// planes are passed over here, and read again afterwards.
inline void add_plane_tokens(Reader& span, const Model& model, ExtraBits& extra, unsigned first,
                             unsigned n) {
  for (unsigned k = 2; k < model.width; ++k) {
    if (!skip_if_stored(span, n)) decode_plane(span, n);
  }
  decode_plane(span, n);
  // A thread takes a few values in a row, so that one prefix sum serves many.
  constexpr unsigned kRun = 8;
  for (unsigned strip = 0; span.ok && strip < n; strip += kRun * kThreads) {
    const unsigned begin = strip + kRun * threadIdx.x, end = std::min(begin + kRun, n);
    unsigned bits = 0;
    for (unsigned i = begin; i < end; ++i)
      bits += extra.count_of(symbol_at(i) += 16 * model.table(first + i));
    Sums sums = sum_in_block(bits);
    for (unsigned i = begin; i < end; sums.before += extra.count_of(symbol_at(i++)))
      model.add(first + i, extra.residual(symbol_at(i), sums.before));
    extra.used += sums.total;
  }
  __syncthreads();
}

inline uint32_t decode_span(const Task& task, unsigned number, uint8_t* workspace) {
  Reader input{task.stored, task.stored_bytes};
  const Layout layout(input, task);
  Model model{.over_base = task.over_base, .width = layout.width, .values = task.values};
  model.mantissa_bits = input.read(1), model.origin = input.read(2);
  model.columns = input.read(2), model.first = input.read(2);
  if (!input.expect(layout.form >= Layout::kRansTokens && model.mantissa_bits >= 1 &&
                    model.mantissa_bits <= kMostMantissaBits && model.columns >= 32 &&
                    model.first < model.columns))
    return kMalformed;
  const unsigned count = task.bytes / layout.width;
  const unsigned rows = ceil_div(model.first + count, model.columns);
  if (rows + model.columns > kWorkspaceBytes) return kMalformed;
  model.row_terms = read_terms(input, rows, workspace);
  model.column_terms = read_terms(input, model.columns, workspace + rows);
  const bool is_rans = layout.form == Layout::kRansTokens;
  const Tables tables = is_rans ? read_tables(input) : Tables{kPlaneTables};
  model.tables = tables.count;

  Reader span = input.take_part(number, ceil_div(count, kSpanValues));
  const unsigned begin = number * kSpanValues, end = std::min(begin + kSpanValues, count);
  ExtraBits extra{is_rans ? Reader{} : span.take_sized(), false};
  if (is_rans) {
    with_rans(span, tables, [&](Rans& rans) {
      for (unsigned i = begin + threadIdx.x; i - threadIdx.x < end; i += kWarp) {
        const uint16_t residual = rans.next(i < end, i < end ? model.table(i) : 0);
        if (i < end) model.add(i, residual);
      }
      return true;
    });
  }
  for (unsigned first = begin; span.ok && first < end; first += kBlockValues) {
    const unsigned n = std::min(kBlockValues, end - first);
    Reader lower = span;
    if (!is_rans) add_plane_tokens(span, model, extra, first, n);
    add_planes(is_rans ? span : lower, layout, layout.width - 2, task.over_base, false,
               task.values + first * layout.width, n);
  }
  span.expect(extra.is_used_up());
  return span.faults_at_end();
}

KERNEL(modelled, parts_of_weights(task, true, kSpanValues),
       decode_span(task, number, workspace + blockIdx.x * kWorkspaceBytes))
