// A stand-in for CUDA's runtime, on the stand-in driver, with the calls that PyTorch's allocators make. It also has the
// few calls of NVML that PyTorch's out-of-memory message needs.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <utility>

namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t noted(CUresult result) { return result ? last_error = cudaError_t(result) : cudaSuccess; }

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

// As in the real runtime, a thread with no context gets the first device's.
template <class... Parameters, class... Arguments>
cudaError_t call(CUresult (*function)(Parameters...), Arguments... arguments) {
  CUcontext context = nullptr;
  if (cuCtxGetCurrent(&context) || !context) cudaSetDevice(0);
  return noted(function((Parameters)arguments...));
}

}  // namespace

#define PASS(name, parameters, ...) \
  cudaError_t name parameters { return call(__VA_ARGS__); }

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char *cudaGetErrorString(cudaError_t error) {
  const char *text = "an unknown error";
  cuGetErrorString(CUresult(error), &text);
  return text;
}

// PyTorch looks up all the functions that it might ever need, and insists on finding them.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
  if (cuGetProcAddress(name, function, version, 0, nullptr) || !*function) *function = (void *)unsupported;
  return *result = cudaDriverEntryPointSuccess, cudaSuccess;
}
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult *result) {
  return cudaGetDriverEntryPointByVersion(name, function, 12000, flags, result);
}

cudaError_t cudaGetDeviceCount(int *count) { return cuInit(0), noted(cuDeviceGetCount(count)); }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cuCtxGetDevice(device), cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  cuInit(0);
  const CUresult result = cuDevicePrimaryCtxRetain(&context, device);
  return noted(result ? result : cuCtxSetCurrent(context));
}

// The one field that is filled has the same place in CUDA 12 and 13.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  return cuInit(0), noted(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}
cudaError_t cudaGetDeviceProperties_v2(cudaDeviceProp *properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = *most = 0, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return call(cuCtxSynchronize); }

PASS(cudaDriverGetVersion, (int *version), cuDriverGetVersion, version)
PASS(cudaDeviceCanAccessPeer, (int *can, int device, int peer), cuDeviceCanAccessPeer, can, device, peer)
PASS(cudaMalloc, (void **ptr, size_t size), cuMemAlloc, ptr, size)
PASS(cudaFree, (void *ptr), cuMemFree, ptr)
PASS(cudaMemGetInfo, (size_t * free, size_t *total), cuMemGetInfo, free, total)
PASS(cudaMemcpyAsync, (void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t stream), cuMemcpyAsync,
     to, from, size, stream)
PASS(cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t function, void *data), cuLaunchHostFunc, stream,
     function, data)

PASS(cudaStreamCreateWithFlags, (cudaStream_t * stream, unsigned flags), cuStreamCreate, stream, flags)
PASS(cudaStreamCreateWithPriority, (cudaStream_t * stream, unsigned flags, int), cuStreamCreate, stream, flags)
PASS(cudaStreamDestroy, (cudaStream_t stream), cuStreamDestroy, stream)
PASS(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize, stream)
PASS(cudaStreamQuery, (cudaStream_t stream), cuStreamQuery, stream)
PASS(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags), cuStreamWaitEvent, stream,
     event, flags)
PASS(cudaEventCreateWithFlags, (cudaEvent_t * event, unsigned flags), cuEventCreate, event, flags)
PASS(cudaEventDestroy, (cudaEvent_t event), cuEventDestroy, event)
PASS(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), cuEventRecord, event, stream)
PASS(cudaEventQuery, (cudaEvent_t event), cuEventQuery, event)
PASS(cudaEventSynchronize, (cudaEvent_t event), cuEventSynchronize, event)

PASS(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode * mode), cuThreadExchangeStreamCaptureMode, mode)
PASS(cudaStreamBeginCapture, (cudaStream_t stream, cudaStreamCaptureMode mode), cuStreamBeginCapture, stream, mode)
PASS(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *graph), cuStreamEndCapture, stream, graph)
PASS(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus *status), cuStreamIsCapturing, stream, status)
PASS(cudaGraphDestroy, (cudaGraph_t graph), cuGraphDestroy, graph)

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count, void *) { return *count = 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 0; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 0; }
int nvmlSystemGetCudaDriverVersion_v2() { return 0; }
}
