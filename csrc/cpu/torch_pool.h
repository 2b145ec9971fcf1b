// torch's own thread pool, found at run time through its stable C interface so that nothing links to torch.
#pragma once

#include "run.h"

namespace cw::cpu {

// Follows torch.set_num_threads for the calling thread.
ThreadPool get_torch_pool();

}  // namespace cw::cpu
