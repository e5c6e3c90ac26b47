#include "runtime/bands.h"

#include "ops/images.h"

namespace dvm {
namespace {

constexpr int64_t kMargin = 512;    // bytes around a slab, since kernels load whole vectors that begin or end in it
constexpr int64_t kFewestRows = 4;  // that a thread computes for each one that its neighbour computes too

// Whether the pixels of all its images are evenly spaced, with their channels side by side. A slab has no gaps.
bool lies_in_rows(const Tensor& tensor, bool is_slab) {
  const std::optional<Dense> dense = tensor.rank == 4 ? Images(tensor, 4).dense() : std::nullopt;
  return dense && !dense->is_transposed && (!is_slab || dense->pitch == dense->columns);
}

}  // namespace

// Neighbouring bands need some of the same rows. A thread keeps those, unless it jumps to another's share.
class PreparedBands::Thread {
 public:
  Thread(const PreparedBands& all, Copies& copies)
      : all_(all), copies_(copies), memory_(scratch_.reserve(all.slab_bytes_)), held_(copies.size()) {
    if (!memory_) throw std::bad_alloc();
  }
  ~Thread() { scratch_.trim(); }

  // Computes those of the layer's rows that its slabs lack, and first what the earlier layers have to give for them.
  void produce(size_t layer, int64_t image, int64_t top, int64_t bottom) {
    const auto& [y, unit] = all_.bandings_[layer];
    top = std::max<int64_t>(top, 0) / unit * unit, bottom = std::min(bottom, y.outputs);
    if (top >= bottom) return;
    const int64_t end = round_up(bottom, unit), first = keep_rows(layer, image, top);
    if (first >= bottom) return;
    if (layer) produce(layer - 1, image, y.first(first), y.first(first) + y.reach(end - first));
    held_[layer].bottom = std::min(end, y.outputs);

    const Bands::Layer& slabs = all_.step_.layers[layer];
    PreparedContraction& own = *copies_[layer];
    if (slabs.images >= 0) own.request.operands[0].data = origin_of(slabs.images);
    if (slabs.result >= 0) own.request.results[0].data = origin_of(slabs.result);
    for (size_t t = 0; t < slabs.epilogue.size(); ++t)
      if (slabs.epilogue[t] >= 0) own.request.epilogue->move_tensor(t, origin_of(slabs.epilogue[t]));
    own.contraction->run_band({image, first, held_[layer].bottom - first});
  }

 private:
  struct Held {
    int64_t image = -1, top = 0, bottom = 0;
  };

  // Makes the layer's slabs begin at this row. Returns the first row that is not in them.
  int64_t keep_rows(size_t layer, int64_t image, int64_t top) {
    const Held old = std::exchange(held_[layer], {image, top, top});
    if (layer + 1 == held_.size() || old.image != image || top < old.top || top >= old.bottom) return top;
    const Slab& slab = all_.slabs_[all_.step_.layers[layer + 1].images];
    char* const first = memory_ + slab.offset;
    std::memmove(first, first + (top - old.top) * slab.row_bytes, (old.bottom - top) * slab.row_bytes);
    return held_[layer].bottom = old.bottom;
  }

  // Where the whole tensor would begin, if the slab were a part of it. The layers then need know nothing of slabs.
  void* origin_of(int number) const {
    const Slab& slab = all_.slabs_[number];
    const Held& held = held_[slab.layer];
    const int64_t rows_before = held.image * all_.bandings_[slab.layer].y.outputs + held.top;
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory_) + slab.offset - rows_before * slab.row_bytes);
  }

  static inline thread_local Scratch scratch_;
  const PreparedBands& all_;
  Copies& copies_;
  char* const memory_;
  std::vector<Held> held_;
};

PreparedBands::PreparedBands(const Bands& step, std::vector<PreparedContraction*> layers)
    : step_(step), layers_(std::move(layers)), copies_(layers_[0]->request.threads), slabs_(step.slabs) {
  for (const PreparedContraction* layer : layers_) versions_.push_back(layer->version);
  if (describe_layers()) cut();
}

bool PreparedBands::is_current() const {
  return std::equal(versions_.begin(), versions_.end(), layers_.begin(),
                    [](int64_t version, const PreparedContraction* layer) { return layer->version == version; });
}

// Points one thread's copies at this call's memory. The first time, it prepares them.
void PreparedBands::bind(Copies& copies) const {
  for (size_t at = 0; at < layers_.size(); ++at) {
    const Request& whole = layers_[at]->request;
    if (at == copies.size()) {
      std::unique_ptr<PreparedContraction> made(new PreparedContraction{whole, layers_[at]->prepare});
      Request& request = made->request;
      request.threads = 1, request.execution = {}, request.execution.is_interruptible = false;
      if (whole.epilogue)
        request.epilogue = &made->parts[Contract::kEpilogue].emplace(whole.epilogue->ready(), whole.epilogue->links());
      made->contraction = made->prepare(request);
      copies.push_back(std::move(made));
    }
    Request& own = copies[at]->request;
    own.operands = whole.operands, own.results = whole.results;
    if (own.epilogue) own.epilogue->begin(whole.epilogue->ready());
  }
}

// Returns false unless each layer can run on bands, with its epilogue, and on the images that the one before it makes.
bool PreparedBands::describe_layers() {
  bind(copies_[0]);
  for (size_t at = 0; at < layers_.size(); ++at) {
    const Bands::Layer& slabs = step_.layers[at];
    const Request& request = copies_[0][at]->request;
    const Tensor &images = request.operands[0], &result = request.results[0];
    const std::optional<Banding> banding = copies_[0][at]->contraction->banding();
    if (!banding || !lies_in_rows(result, slabs.result >= 0) || !result.elements()) return false;
    if (request.epilogue ? !request.epilogue->is_split() : !slabs.epilogue.empty()) return false;
    const auto row_bytes = [](const Tensor& like, DType dtype) {
      return like.size(3) * like.size(1) * dtype_bytes(dtype);
    };
    if (at) {
      const Slab& given = slabs_[slabs.images];
      if (!lies_in_rows(images, true) || given.layer + 1 != at || given.row_bytes != row_bytes(images, images.dtype) ||
          images.size(4) != images_ || images.size(2) != bandings_.back().y.outputs)
        return false;
    }
    if (slabs.result >= 0) slabs_[slabs.result] = {at, row_bytes(result, result.dtype)};
    for (size_t t = 0; t < slabs.epilogue.size(); ++t) {
      if (slabs.epilogue[t] < 0) continue;
      if (!request.epilogue->walks_in_order(t)) return false;
      slabs_[slabs.epilogue[t]] = {at, row_bytes(result, request.epilogue->dtype_of(t))};
    }
    images_ = result.size(4), bandings_.push_back(*banding);
  }
  return true;
}

// Makes room for bands of so many rows of the last layer. Returns how many rows of the first layer such a band needs.
int64_t PreparedBands::lay_out_slabs(int64_t height) {
  slab_bytes_ = kMargin;
  for (size_t layer = layers_.size() - 1;; --layer) {
    const auto& [y, unit] = bandings_[layer];
    // An earlier layer's rows may begin and end in the middle of a unit.
    if (layer + 1 < layers_.size()) height = round_up(height + unit - 1, unit);
    for (Slab& slab : slabs_) {
      if (slab.layer != layer) continue;
      slab.offset = slab_bytes_,
      slab_bytes_ += round_up(std::min(height, y.outputs) * slab.row_bytes, kMargin) + kMargin;
    }
    if (!layer) return height;
    height = y.reach(height);
  }
}

void PreparedBands::cut() {
  const auto& [y, unit] = bandings_.back();
  const int64_t threads = copies_.size(), room = processor().l2_bytes, units = ceil_div(y.outputs, unit);
  int64_t largest = 0;
  for (const Slab& slab : slabs_)
    largest = std::max(largest, images_ * bandings_[slab.layer].y.outputs * slab.row_bytes);
  // Many threads hold whole values in their caches together, and would compute many rows twice.
  const int64_t shared_rows = 2 * lay_out_slabs(unit) - lay_out_slabs(2 * unit);
  if (2 * largest <= threads * room || images_ * units < 2 * threads ||
      kFewestRows * shared_rows * threads > images_ * bandings_[0].y.outputs)
    return;
  int64_t height = 1;
  while (height < units && (lay_out_slabs((height + 1) * unit), slab_bytes_ <= room)) ++height;
  bands_ = ceil_div(units, height);
  if (images_ % threads) bands_ = std::min(round_up(bands_, threads), units);
  lay_out_slabs(ceil_div(units, bands_) * unit);
}

void PreparedBands::run() {
  const auto& [y, unit] = bandings_.back();
  const auto start = [&, units = ceil_div(y.outputs, unit), unit = unit](int64_t band) {
    return units * band / bands_ * unit;
  };
  share_out(layers_[0]->request.execution, copies_.size(), images_ * bands_, [&](Shares::Queue& queue) {
    int64_t number;
    if (!queue.take(number)) return;
    Copies& copies = copies_[queue.owner()];
    bind(copies);
    Thread thread(*this, copies);
    do thread.produce(layers_.size() - 1, number / bands_, start(number % bands_), start(number % bands_ + 1));
    while (queue.take(number));
    for (size_t at = 0; at < layers_.size(); ++at)
      if (const Fused* own = copies[at]->request.epilogue) layers_[at]->request.epilogue->fail_with(*own);
  });
}

}  // namespace dvm
