// Several layers over one band of rows. A thread takes each band through all the layers, so what they hand on is still
// in its cache. Such a value is never whole: each thread has a *slab*, which holds the rows that it needs now.
#pragma once

#include "runtime/plan.h"

namespace dvm {

// A contraction, and all that it was prepared for.
struct PreparedContraction {
  Request request;
  Prepare prepare;
  std::optional<Fused> parts[Contract::kParts]{};
  std::unique_ptr<Contraction> contraction{};
  int64_t version = 0;  // counts how often it was prepared
};

class PreparedBands {
 public:
  // `layers` are the contractions that follow the step. They must outlive this object.
  PreparedBands(const Bands& step, std::vector<PreparedContraction*> layers);

  // Whether none of the layers has been prepared again since.
  bool is_current() const;
  // False where the layers have to run one after the other, or are faster so.
  bool is_worthwhile() const { return bands_; }
  // Each layer's epilogue is told of its failures.
  void run();

 private:
  using Copies = std::vector<std::unique_ptr<PreparedContraction>>;
  class Thread;

  struct Slab {
    size_t layer;  // which writes it
    int64_t row_bytes = 0, offset = 0;
  };

  void bind(Copies& copies) const;
  bool describe_layers();
  int64_t lay_out_slabs(int64_t height);
  void cut();

  const Bands& step_;
  const std::vector<PreparedContraction*> layers_;
  std::vector<int64_t> versions_;
  std::vector<Copies> copies_;  // of the layers, for each thread, since its slabs give it pointers of its own
  std::vector<Banding> bandings_;
  std::vector<Slab> slabs_;
  int64_t images_ = 0, bands_ = 0, slab_bytes_ = 0;  // the second counts in one image
};

}  // namespace dvm
