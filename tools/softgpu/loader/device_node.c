/* An LD_PRELOAD library: JAX starts its CUDA backend only if it sees the driver's device node. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

int stat64(const char *path, struct stat64 *out) {
  return fstatat64(AT_FDCWD, strcmp(path, "/dev/nvidiactl") ? path : "/dev/null", out, 0);
}

/* Programs that were built for a glibc before 2.33 call this instead. */
int __xstat64(int version, const char *path, struct stat64 *out) { return (void)version, stat64(path, out); }
