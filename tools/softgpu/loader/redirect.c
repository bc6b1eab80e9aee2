/* An LD_AUDIT library: whoever asks for a library that has a stand-in, by name or by path, gets the
 * stand-in. JAX and CuPy load NVIDIA's wheels by path, so LD_LIBRARY_PATH would not do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

unsigned la_version(unsigned version) { return (void)version, LAV_CURRENT; }

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned stage) {
  static char path[PATH_MAX]; /* the loader holds its lock */
  Dl_info self;
  (void)cookie;
  if (stage != LA_SER_ORIG || !dladdr(la_version, &self)) return (char *)name;
  int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
  snprintf(path, sizeof path, "%.*s/lib/%s", folder, self.dli_fname, basename(name));
  return access(path, R_OK) ? (char *)name : path;
}
