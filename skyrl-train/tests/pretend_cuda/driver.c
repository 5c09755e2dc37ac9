/* The two questions that torch's C++ side asks of NVIDIA's driver before it lets a tensor claim to be on a GPU. */

signed char pretend_devices;

/* c10::cuda::device_count() */
signed char _ZN3c104cuda12device_countEv(void) { return pretend_devices; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = *active = 0;
  return 0;
}
