"""`python cuda_probe.py` prints the driver's CUDA version, such as 13000, and how many GPUs it shows this process."""

import ctypes

if __name__ == "__main__":
    driver = ctypes.CDLL("libcuda.so.1")
    version = ctypes.c_int(0)
    count = ctypes.c_int(0)
    driver.cuDriverGetVersion(ctypes.byref(version))
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    print(version.value, count.value)
