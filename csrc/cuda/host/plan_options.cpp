#include <stdexcept>

#include "plan_options.h"

namespace cw::cuda {
namespace {

struct OptionInfo {
  const char* name;
  int64_t PlanOptions::* member;
  int64_t min_value, max_value;
};

constexpr int64_t kMaxCount = 1 << 20, kUnlimited = int64_t(1) << 60;

#define CW_OPTION(name, min_value, max_value) {#name, &PlanOptions::name, min_value, max_value}
constexpr OptionInfo kOptions[] = {
    CW_OPTION(max_simt_work, 0, kUnlimited),
    CW_OPTION(max_simt_dim, 0, kUnlimited),
    CW_OPTION(max_fused_dim, 0, kMaxFusedDim),
    CW_OPTION(max_split_count, 1, 1024),
    CW_OPTION(max_unfused_split_count, 1, kMaxChunkWidth),
    CW_OPTION(simt_block_overhead, 0, kMaxCount),
    CW_OPTION(fused_block_overhead, 0, kMaxCount),
    CW_OPTION(min_chunk_height, 1, kMaxCount),
    CW_OPTION(max_chunk_width, 1, kMaxChunkWidth),
    CW_OPTION(min_batched_chunk_width, 1, kMaxChunkWidth),
    CW_OPTION(max_chunk_tile_count, 1, kMaxCount),
    CW_OPTION(min_split_k_dim, 0, kUnlimited),
    CW_OPTION(min_dim_per_split_k, kUnfusedDimAlignment, kUnlimited),
    CW_OPTION(max_split_k_count, 1, kMaxUnfusedDim / kMaxSplitKDim),
    CW_OPTION(min_block_per_row_dim, 4 * kPackThreads, kUnlimited),  // a thread loads 4 coordinates
    CW_OPTION(max_block_per_row_count, 0, kMaxCount),
    CW_OPTION(max_pack_scan_row_count, 0, kUnlimited),
    CW_OPTION(extra_workspace_bytes, 4096, kUnlimited),  // the alignment padding of the smallest plan
};
#undef CW_OPTION

static_assert(sizeof kOptions / sizeof(OptionInfo) == sizeof(PlanOptions) / sizeof(int64_t));

}  // namespace

void set_plan_option(PlanOptions& options, const std::string& name, int64_t value) {
  std::string known_names;
  for (const OptionInfo& option : kOptions) {
    known_names += std::string(known_names.empty() ? "" : ", ") + option.name;
    if (name != option.name) continue;
    if (value < option.min_value || value > option.max_value) {
      throw std::invalid_argument(name + " must be from " + std::to_string(option.min_value) + " to " +
                                  std::to_string(option.max_value) + ", got " + std::to_string(value));
    }
    options.*option.member = value;
    return;
  }
  throw std::invalid_argument("unknown plan option " + name + "; expected one of " + known_names);
}

}  // namespace cw::cuda
