// A matmul for each group of rows, or of terms, as the experts of a mixture need. The groups' ends are data.
#include "contractions/products.h"

namespace dvm {
namespace {

class GroupedMatmul final : public Contraction {
 public:
  explicit GroupedMatmul(const Request& request) : request_(request) {
    request.expect(0, 3, 1, [](size_t at, DType) { return at == 2; });
    if (request.prologue || request.epilogue) refuse_request("a grouped matmul has no prologue or epilogue");
    const Tensor &a = request.operands[0], &b = request.operands[1], &ends = request.operands[2];
    const Tensor& out = request.results[0];
    if (!b.is_given || b.dtype != a.dtype || !ends.is_given ||
        (ends.dtype != DType::kInt32 && ends.dtype != DType::kInt64))
      refuse_request("a grouped matmul takes two matrices of one dtype, and integers");
    const int64_t groups = ends.size(1), rows = a.size(2), depth = a.size(1), columns = b.size(1);
    const bool cuts_rows = b.layout.rank == 3;
    a.expect({rows, depth}, false, "a grouped matmul"), ends.expect({groups}, false, "a grouped matmul");
    b.expect({cuts_rows ? groups : 1, depth, columns}, false, "a grouped matmul");
    out.expect({cuts_rows ? 1 : groups, rows, columns}, false, "a grouped matmul");
    int64_t start = 0;
    for (int64_t group = 0, end; group < groups; ++group, start = end) {
      const int64_t at = group * ends.stride(1), length = cuts_rows ? rows : depth;
      end = ends.dtype == DType::kInt32 ? static_cast<int32_t*>(ends.data)[at] : static_cast<int64_t*>(ends.data)[at];
      if (end < start || end > length)
        refuse_request("group " + std::to_string(group) + " ends at " + std::to_string(end) + ", which is not from " +
                       std::to_string(start) + " to " + std::to_string(length));
      if (cuts_rows) {
        add(a.matrix().from(start, 0), b.matrix().moved(group * b.stride(3)), out.matrix().from(start, 0), end - start,
            depth);
      } else {
        add(a.matrix().from(0, start), b.matrix().from(start, 0), out.matrix().moved(group * out.stride(3)), rows,
            end - start);
      }
    }
    // Without a term, the rows of no group become zeros.
    if (cuts_rows) add(a.matrix(), b.matrix(), out.matrix().from(start, 0), rows - start, 0);
  }

  void run() override {
    for (const std::unique_ptr<Contraction>& matmul : matmuls_) matmul->run();
  }

 private:
  void add(Matrix a, Matrix b, Matrix out, int64_t rows, int64_t depth) {
    if (!rows) return;
    const Product product{{Factor::kMatrix, b.transposed()}, {}, out, request_.results[0].size(1), {}, {}, {}, {}};
    matmuls_.push_back(prepare_products(request_, {1, 1, rows, depth, {Factor::kMatrix, a}, {}, {product}}));
  }

  const Request& request_;
  std::vector<std::unique_ptr<Contraction>> matmuls_;
};

}  // namespace

std::unique_ptr<Contraction> prepare_grouped_matmul(const Request& request) {
  return std::make_unique<GroupedMatmul>(request);
}

}  // namespace dvm
