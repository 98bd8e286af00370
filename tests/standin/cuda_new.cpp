// The stand-in libcuda.so.1: what drivers have added since CUDA 11.4.
#include <map>

#include "cuda_entry.hpp"

using namespace standin;

// Unlike the first version, this one succeeds on a name that it does not know.
ENTRY(cuGetProcAddress, _v2, 12000,
      (const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *result)) {
  int status = 0;
  find_entry(name, function, version, flags, &status);
  if (result) *result = static_cast<CUdriverProcAddressQueryResult>(status);
  return CUDA_SUCCESS;
}
ENTRY(cuCtxGetId, , 12000, (CUcontext context, unsigned long long *id)) { return call(get_context_id, context, id); }
STREAM_ENTRY(cuStreamGetId, , 12000, (CUstream stream, unsigned long long *id), get_stream_id, stream, id)
ENTRY(cuCtxRecordEvent, , 12050, (CUcontext context, CUevent event)) {
  return call(record_context_event, context, event);
}
ENTRY(cuCtxCreate, _v4, 12050, (CUcontext *context, CUctxCreateParams *, unsigned, CUdevice device)) {
  return call(create_context, context, device);
}
ENTRY(cuDeviceGetDevResource, , 12040, (CUdevice, CUdevResource *, CUdevResourceType)) { return CUDA_SUCCESS; }
ENTRY(cuDevResourceGenerateDesc, , 12040, (CUdevResourceDesc *, CUdevResource *, unsigned)) { return CUDA_SUCCESS; }
ENTRY(cuGreenCtxCreate, , 12040, (CUgreenCtx *green, CUdevResourceDesc, CUdevice device, unsigned)) {
  return call(create_green, green, device);
}
ENTRY(cuGreenCtxDestroy, , 12040, (CUgreenCtx green)) { return call(destroy_green, green); }
ENTRY(cuCtxFromGreenCtx, , 12040, (CUcontext *context, CUgreenCtx green)) {
  return *context = reinterpret_cast<CUcontext>(green), CUDA_SUCCESS;
}
ENTRY(cuStreamGetGreenCtx, , 12040, (CUstream stream, CUgreenCtx *green)) {
  return call(get_stream_green, stream, green);
}
STREAM_ENTRY(cuStreamGetCaptureInfo, _v3, 12030,
             (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **,
              const CUgraphEdgeData **, size_t *),
             get_capture, stream, status, id, graph)
ENTRY(cuCtxSynchronize, _v2, 13000, (CUcontext context)) {
  auto synchronize = [](Handle context) { context ? wait_for_context(context) : synchronize_context(); };
  return call(synchronize, context);
}

static auto &context_flags = *new std::map<Handle, unsigned>;
ENTRY(cuCtxGetFlags, , 7000, (unsigned *flags)) {
  return call([](unsigned *flags) { *flags = context_flags[current_context()]; }, flags);
}
ENTRY(cuCtxSetFlags, , 12010, (unsigned flags)) {
  return call([](unsigned flags) { context_flags[current_context()] = flags; }, flags);
}
