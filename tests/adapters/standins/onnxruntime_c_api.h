// Stands in for ONNX Runtime's header of this name, with the calls that gpuarena/onnxruntime.hpp uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#define ORT_API_VERSION 24

enum OrtAllocatorType { OrtDeviceAllocator };
enum OrtMemType { OrtMemTypeDefault };
enum OrtErrorCode { ORT_FAIL = 1 };

using OrtStatus = std::string;
using OrtMemoryInfo = std::string;
using OrtKeyValuePairs = std::map<std::string, std::string>;
struct OrtSyncStream {
  void* handle;
};

struct OrtAllocator {
  std::uint32_t version;
  void* (*Alloc)(OrtAllocator*, std::size_t);
  void (*Free)(OrtAllocator*, void*);
  const OrtMemoryInfo* (*Info)(const OrtAllocator*);
  OrtStatus* (*GetStats)(const OrtAllocator*, OrtKeyValuePairs**) noexcept;
  void* (*AllocOnStream)(OrtAllocator*, std::size_t, OrtSyncStream*);
};

struct OrtApi {
  static OrtStatus* CreateStatus(OrtErrorCode, const char* message) { return new OrtStatus(message); }
  static const char* GetErrorMessage(const OrtStatus* status) { return status->c_str(); }
  static void ReleaseStatus(OrtStatus* status) { delete status; }
  static OrtStatus* CreateMemoryInfo(const char* name, OrtAllocatorType, int device, OrtMemType, OrtMemoryInfo** out) {
    *out = new OrtMemoryInfo(name + std::to_string(device));
    return nullptr;
  }
  static void ReleaseMemoryInfo(OrtMemoryInfo* info) { delete info; }
  static void CreateKeyValuePairs(OrtKeyValuePairs** out) { *out = new OrtKeyValuePairs; }
  static void AddKeyValuePair(OrtKeyValuePairs* pairs, const char* key, const char* value) { (*pairs)[key] = value; }
  static void* SyncStream_GetHandle(OrtSyncStream* stream) { return stream->handle; }
};
