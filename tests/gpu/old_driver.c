/* Answers as NVIDIA's driver 550 (CUDA 12.4) would with one GPU, until real work would start.
 * test_old_driver.py builds it as both libcuda.so.1 and libnvidia-ml.so.1. */
#include <string.h>

enum { SUCCESS = 0, SYMBOL_NOT_FOUND = 1 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return SUCCESS; }

int cuInit(unsigned flags) { return SUCCESS; }
int cuDriverGetVersion(int *version) { *version = 12040; return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 1; return SUCCESS; }

/* The CUDA runtime looks up the driver's functions through this one. */
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags,
                        int *status) {
  *function = NULL;
  if (strcmp(name, "cuInit") == 0) *function = (void *)cuInit;
  if (strcmp(name, "cuDriverGetVersion") == 0) *function = (void *)cuDriverGetVersion;
  if (strcmp(name, "cuGetProcAddress") == 0) *function = (void *)cuGetProcAddress_v2;
  if (status) *status = *function ? SUCCESS : SYMBOL_NOT_FOUND;
  return SUCCESS;
}
