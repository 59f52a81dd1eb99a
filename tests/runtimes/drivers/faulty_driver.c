/* An OpenCL driver that offers two GPUs and then misbehaves. FAULT picks how: see `enum fault`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum fault { ABORT_ON_LOAD, HANG_ON_LOAD, ABORT_ON_USE, HIDES };
enum query { DEVICE_TYPE = 0x1000, MEMORY_SIZE = 0x101F, DEVICE_NAME = 0x102B, DEVICE_PLATFORM = 0x1031,
             SHARES_MEMORY = 0x1035, PLATFORM_NAME = 0x902, EXTENSIONS = 0x904 };

static void *dispatch[256];
static void *platform = dispatch, *devices[2] = {dispatch, dispatch};

static int answer(const void *value, size_t size, void *out, size_t *out_size) {
  if (out) memcpy(out, value, size);
  if (out_size) *out_size = size;
  return 0;
}

static int platform_info(void *self, unsigned query, size_t room, void *out, size_t *size) {
  const char *text = query == EXTENSIONS ? "cl_khr_icd" : query == PLATFORM_NAME ? "Faulty" : "OpenCL 1.1 mock";
  return answer(text, strlen(text) + 1, out, size);
}

static int list_platforms(unsigned room, void **out, unsigned *count) {
  if (out) *out = &platform;
  if (count) *count = 1;
  return 0;
}

static int list_devices(void *self, unsigned long type, unsigned room, void **out, unsigned *count) {
  if (FAULT == HIDES && getenv("CARDS_ARE_BUSY")) return -1;
  for (unsigned i = 0; out && i < room && i < 2; i++) out[i] = &devices[i];
  if (count) *count = type & 4 ? 2 : 0;
  return 0;
}

static int device_info(void *self, unsigned query, size_t room, void *out, size_t *size) {
  unsigned long gpu = 4, bytes = 1UL << 33;
  unsigned no = 0;
  void *owner = &platform;
  if (query == DEVICE_TYPE) return answer(&gpu, sizeof gpu, out, size);
  if (query == MEMORY_SIZE) return answer(&bytes, sizeof bytes, out, size);
  if (query == SHARES_MEMORY) return answer(&no, sizeof no, out, size);
  if (query == DEVICE_PLATFORM) return answer(&owner, sizeof owner, out, size);
  const char *text = query != DEVICE_NAME ? "1.0" : self == &devices[0] ? "Card A" : "Card B";
  return answer(text, strlen(text) + 1, out, size);
}

static void create_context(void) {
  fputs("error: unknown target CPU 'generic'\n", stderr);
  abort();
}

void *clGetExtensionFunctionAddress(const char *name) {
  if (!strcmp(name, "clGetPlatformInfo")) return platform_info;
  return strcmp(name, "clIcdGetPlatformIDsKHR") ? NULL : list_platforms;
}

__attribute__((constructor)) static void load(void) {
  if (FAULT == ABORT_ON_LOAD) abort();
  while (FAULT == HANG_ON_LOAD) pause();
  dispatch[1] = platform_info, dispatch[2] = list_devices, dispatch[3] = device_info, dispatch[4] = create_context;
}
