// NCCL's settings, log and error texts.
#include <unistd.h>

#include <cstring>

#include "comm.h"

using namespace softgpu;

static char last_warning[1024];

bool softgpu::setting(const char *name) { return atoi(getenv(name) ?: "0"); }

void softgpu::log(const char *level, const Context &context, const std::string &text, const std::string &source) {
  static const char *wanted = getenv("NCCL_DEBUG") ?: "";
  if (strcasecmp(wanted, "INFO") && strcasecmp(wanted, level)) return;
  static FILE *file = fopen(getenv("NCCL_DEBUG_FILE") ?: "", "w") ?: stdout;
  char host[256] = "";
  gethostname(host, sizeof host - 1);
  fprintf(file, "%s:%d:%d [%d] %sNCCL %s %s\n", host, getpid(), gettid(), context.ordinal, source.c_str(), level, text.c_str());
  fflush(file);
}

void softgpu::log_start(const Context &context, const std::string &text) {
  if (strcasestr(getenv("NCCL_DEBUG_SUBSYS") ?: "INIT", "INIT")) log("INFO", context, text);
}

void softgpu::fail(ncclResult_t status, const Context &context, const char *source, const std::string &text) {
  log("WARN", context, text, source + std::string(" "));
  snprintf(last_warning, sizeof last_warning, "%s", text.c_str());
  throw Failure{status, ""};
}

void softgpu::refuse(ncclResult_t status, const Context &context, const std::string &text) {
  log("WARN", context, text);
  snprintf(last_warning, sizeof last_warning, "%s", text.c_str());
  throw Failure{status, text};
}

extern "C" {
const char *ncclGetLastError(ncclComm_t) { return last_warning; }
const char *ncclGetErrorString(ncclResult_t status) {
  switch (status) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error (run with NCCL_DEBUG=INFO for details)";
    case ncclSystemError: return "unhandled system error (run with NCCL_DEBUG=INFO for details)";
    case ncclInternalError: return "internal error - please report this issue to the NCCL developers";
    case ncclInvalidArgument: return "invalid argument (run with NCCL_DEBUG=WARN for details)";
    case ncclInvalidUsage: return "invalid usage (run with NCCL_DEBUG=WARN for details)";
    case ncclRemoteError: return "remote process exited or there was a network error";
    default: return "unknown result code";
  }
}
}
