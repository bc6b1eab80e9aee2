// Loaded PTX and its kernels.
#pragma once
#include <map>

#include "../core/memory.h"

struct CUfunc_st {
  softgpu::Context &context;
  std::string name;
  std::vector<size_t> parameter_sizes{};
  std::function<void(const unsigned *grid, const unsigned *block, size_t shared_bytes, void **arguments)> run{};
  int dynamic_shared_limit = 49152;
};

namespace softgpu {

extern Handles<CUfunc_st> functions;
inline CUfunc_st &function(CUfunction handle) { return functions.get(handle); }
// Host code that does the job of a precompiled kernel, for the current context.
CUfunction substitute_for(const std::string &demangled_name);

}  // namespace softgpu
