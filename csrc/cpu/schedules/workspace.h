// The memory of one batch element: its rows partitioned into panels, and the panels grouped into blocks,
// which are the unit of scheduling.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "../quantized_interface.h"
#include "aligned_buffer.h"
#include "batch_element.h"

namespace cw::cpu {

// Up to this dim a Gram product saves nothing, and most tiles would fail the cancellation check.
constexpr int64_t kMaxDirectDim = 8;
// Up to this many rows, computing a center costs more than Gram products save.
constexpr int64_t kMaxDirectRows = 16;

inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

enum class PackState { missing, in_progress, packed };

// Consecutive panels of x or of y. Aligned to a cache line, because threads poll completed_rounds.
template <class T>
struct alignas(64) Block {
  PackedPanel<T>* first;
  PackedPanel<T>* last;  // excludes the panels that masked rows leave empty
  PackedPanel<T>* capacity_end;
  bool is_y;
  double sum;                      // this block's partial sum of the value
  bool are_gradients_initialized;  // whether the panels' gradients were zeroed since the last flush
  std::atomic<PackState> uncentered_state;
  std::atomic<int64_t> completed_rounds;

  PackedPanel<T>* begin() const { return first; }
  PackedPanel<T>* end() const { return last; }
};

// Holds the uncentered rows, the centered rows and the gradient, and either the first two again for a tangent
// or two int16 copies. It is reused for every batch element.
template <class T>
class Workspace {
 public:
  Workspace(Task task, const Problem& problem, int lane_count, bool has_quantized_kernels, int thread_count)
      : problem_(problem),
        lane_count_(lane_count),
        is_centered_(task != Task::skewness && problem.dim > kMaxDirectDim &&
                     problem.x_row_count + problem.y_row_count > kMaxDirectRows) {
    const int64_t row_count = problem.x_row_count + problem.y_row_count;
    // Narrower panels and smaller blocks are slower per pair, but keep every thread busy.
    while (thread_count > 1 && panel_rows_ > 2 * lane_count && row_count <= panel_rows_ * thread_count)
      panel_rows_ /= 2;
    const int64_t max_block_panels = kMaxBlockBytes / (panel_rows_ * problem.dim * sizeof(T));
    block_panels_ =
        std::clamp<int64_t>(std::min(row_count / (panel_rows_ * 8 * thread_count), max_block_panels), 1, 8);

    x_panel_count_ = divide_up(problem.x_row_count, panel_rows_);
    panels_.resize(x_panel_count_ + divide_up(problem.y_row_count, panel_rows_));
    for (size_t index = 0; index < panels_.size(); ++index) {
      PackedPanel<T>& panel = panels_[index];
      panel.row_offset = (index < x_panel_count_ ? index : index - x_panel_count_) * panel_rows_;
      panel.row_count = std::min(panel_rows_, get_input_row_count(index) - panel.row_offset);
      const int padding = round_up(panel.row_count, lane_count_) - panel.row_count;
      // Padding aligns the vectors, but would multiply the memory of a few very long rows.
      panel.stride = panel.row_count + (padding * problem_.dim <= kMaxPaddingElements ? padding : 0);
    }
    if (task == Task::hessian_product) tangent_panels_ = panels_;
    if (has_quantized_kernels && is_worth_quantizing(row_count, problem.dim, panel_rows_))
      quantized_panels_ = allocate_aligned<QuantizedPanel<T>>(panels_.size());
    memory_ = allocate_aligned<T>(assign_workspace_offsets(nullptr));
    assign_workspace_offsets(memory_.get());
    group_panels();
  }

  // Points the panels at the rows of one batch element.
  void assign_rows(const BatchElement<T>& element) {
    for (auto& block : blocks_) {
      const Input<T>& input = element.get_input(block.is_y);
      for (block.last = block.first;
           block.last != block.capacity_end && block.last->row_offset < input.row_count; ++block.last) {
        PackedPanel<T>& panel = *block.last;
        panel.input = &input;
        panel.row_count = std::min(panel_rows_, input.row_count - panel.row_offset);
        if (panel.tangent) panel.tangent->input = &input;
      }
    }
  }

  // Returns the length of each of the panel's transposed arrays.
  int64_t count_elements(const PackedPanel<T>& panel) const {
    return (problem_.dim - 1) * panel.stride + round_up(panel.row_count, lane_count_);
  }

  // Null if the rows are never centered.
  T* get_center() const { return center_; }
  T* get_tangent_center() const { return tangent_center_; }
  std::vector<Block<T>>& get_blocks() { return blocks_; }
  bool is_quantized() const { return quantized_panels_ != nullptr; }
  int64_t get_panel_rows() const { return panel_rows_; }
  int64_t get_block_panels() const { return block_panels_; }

 private:
  static constexpr int64_t kMaxBlockBytes = 1 << 20;
  static constexpr int64_t kMaxPaddingElements = 1 << 14;

  int64_t get_input_row_count(size_t panel) const {
    return panel < x_panel_count_ ? problem_.x_row_count : problem_.y_row_count;
  }
  void* get_input_gradient(size_t panel) const {
    return panel < x_panel_count_ ? problem_.buffers.grad_x : problem_.buffers.grad_y;
  }

  // Assigns each array its address in `memory`, which may be null, and returns the number of elements
  // required.
  int64_t assign_workspace_offsets(T* memory) {
    int64_t offset = 0;
    const auto allocate = [&](int64_t elements) {
      T* pointer = memory ? memory + offset : nullptr;
      offset += round_up(elements, 64 / sizeof(T));
      return pointer;
    };
    if (is_centered_) center_ = allocate(problem_.dim);
    if (is_centered_ && !tangent_panels_.empty()) tangent_center_ = allocate(problem_.dim);
    // Arrays of one kind are adjacent, so that prefetching past the end of one reaches the next panel's.
    for (auto* panels : {&panels_, &tangent_panels_}) {
      for (auto& panel : *panels)
        panel.scaled_squared_norms = allocate(round_up(panel.row_count, lane_count_));
      for (auto& panel : *panels) panel.origin_factors = allocate(round_up(panel.row_count, lane_count_));
      for (auto& panel : *panels) panel.weights = allocate(round_up(panel.row_count, lane_count_));
      for (auto& panel : *panels) panel.centered = allocate(is_centered_ ? count_elements(panel) : 0);
    }
    for (size_t index = 0; index < panels_.size(); ++index) {
      panels_[index].gradient =
          get_input_gradient(index) ? allocate(count_elements(panels_[index])) : nullptr;
      if (tangent_panels_.empty()) continue;
      panels_[index].tangent = &tangent_panels_[index];
      tangent_panels_[index].is_tangent = true;
      tangent_panels_[index].gradient = panels_[index].gradient;
    }
    for (auto* panels : {&panels_, &tangent_panels_}) {
      for (auto& panel : *panels) panel.uncentered = allocate(count_elements(panel));
    }
    if (quantized_panels_) assign_quantized_offsets(allocate);
    return offset;
  }

  template <class Allocate>
  void assign_quantized_offsets(Allocate allocate) {
    const int64_t dim = problem_.dim;
    const auto allocate_pairs = [&](int64_t count) { return reinterpret_cast<int32_t*>(allocate(count)); };
    for (size_t index = 0; index < panels_.size(); ++index) {
      QuantizedPanel<T>& panel = *(panels_[index].quantized = &quantized_panels_[index]);
      // A panel also uses the row_count seeds that follow its own.
      panel.seed = 2 * panels_[index].row_offset + (index < x_panel_count_ ? 0 : 1u << 31);
      panel.coordinate_pairs = allocate_pairs(divide_up(dim, 2) * panels_[index].stride);
    }
    if (!problem_.buffers.grad_x && !problem_.buffers.grad_y) return;
    for (auto& panel : panels_) {
      QuantizedPanel<T>& quantized = *panel.quantized;
      quantized.row_pair_stride = round_up(panel.stride, 2 * lane_count_) / 2;
      quantized.row_pairs = allocate_pairs(dim * quantized.row_pair_stride);
      for (T** array : {&quantized.coordinate_steps, &quantized.coordinate_sums, &quantized.deferred_offsets})
        *array = allocate(dim);
    }
  }

  void group_panels() {
    const int64_t counts[] = {int64_t(x_panel_count_), int64_t(panels_.size() - x_panel_count_)};
    blocks_ =
        std::vector<Block<T>>(divide_up(counts[0], block_panels_) + divide_up(counts[1], block_panels_));
    Block<T>* block = blocks_.data();
    for (const bool is_y : {false, true}) {
      PackedPanel<T>* panels = panels_.data() + (is_y ? x_panel_count_ : 0);
      const int64_t count = counts[is_y], block_count = divide_up(count, block_panels_);
      for (int64_t block_index = 0; block_index < block_count; ++block_index, ++block) {
        block->first = panels + count * block_index / block_count;
        block->last = block->capacity_end = panels + count * (block_index + 1) / block_count;
        block->is_y = is_y;
      }
    }
  }

  const Problem& problem_;
  const int lane_count_;
  const bool is_centered_;
  T* center_ = nullptr;
  T* tangent_center_ = nullptr;
  int64_t panel_rows_ = kMaxPanelRows<T>, block_panels_;
  size_t x_panel_count_;
  std::vector<PackedPanel<T>> panels_, tangent_panels_;
  std::vector<Block<T>> blocks_;
  AlignedBuffer<QuantizedPanel<T>> quantized_panels_;
  AlignedBuffer<T> memory_;
};

}  // namespace cw::cpu
