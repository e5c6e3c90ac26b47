#include "contractions/products.h"

namespace dvm {
namespace {

std::optional<Dense> dense_of(const Tensor& out) {
  const int64_t batch = out.size(3), rows = out.size(2), columns = out.size(1);
  const auto has = [&](int from_end, int64_t stride) {
    return out.size(from_end) == 1 || out.stride(from_end) == stride;
  };
  if (!has(1, 1) || !has(2, columns) || !has(3, rows * columns)) return std::nullopt;
  return Dense{out.data, dtype_bytes(out.dtype), batch * rows, columns, false};
}

}  // namespace

bool is_short_matmul(const Request& request, int64_t shortest) {
  const Tensor& out = request.results[0];
  return std::min(request.operands[0].size(1), std::max(out.size(1), out.size(2))) < shortest;
}

std::unique_ptr<Contraction> prepare_matmul(const Request& request) {
  const size_t count = std::max<size_t>(request.results.size(), 1);
  request.expect(3, 1 + 2 * count, count, [](size_t at, DType dtype) { return at % 2 && dtype == DType::kInt8; });
  const Tensor& a = request.operands[0];
  const int64_t batch = request.results[0].size(3), rows = a.size(2), depth = a.size(1);
  const bool is_packed = request.whole(2, 0);
  a.expect({batch, rows, depth}, false, "a matmul");
  Products products{batch,
                    1,
                    rows,
                    depth,
                    {Factor::kMatrix, a.matrix()},
                    {a.stride(3), 0},
                    {},
                    float(request.settings[0]),
                    float(request.settings[1]),
                    is_packed ? Products::kStrips : Products::kEither};
  for (size_t p = 0; p < count; ++p) {
    const Tensor &b = request.operands[1 + 2 * p], &bias = request.operands[2 + 2 * p], &out = request.results[p];
    const int64_t columns = out.size(1);
    if (!b.is_given || !out.is_given || (b.dtype != a.dtype && b.dtype != DType::kInt8))
      refuse_request("the operands of a matmul differ in dtype");
    out.expect({batch, rows, columns}, false, "a matmul");
    bias.expect({batch, rows, columns}, true, "a matmul");
    if (!is_packed) b.expect({batch, depth, columns}, false, "a matmul");
    const Factor right =
        is_packed ? packed_factor(request, b, columns, depth) : Factor{Factor::kMatrix, b.matrix().transposed()};
    products.each.push_back({right,
                             bias.matrix(),
                             out.matrix(),
                             columns,
                             {b.stride(3), 0},
                             {bias.stride(3), 0},
                             {out.stride(3), 0},
                             dense_of(out)});
  }
  return prepare_products(request, std::move(products));
}

}  // namespace dvm
