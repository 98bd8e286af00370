// The stand-in libcuda.so.1: copies between devices. Only the peer calls copy pages that the stream's device cannot use.
#include <cstring>

#include "cuda_entry.hpp"

using namespace standin;

namespace {

void copy_peer_async(Address to, Handle to_context, Address from, Handle from_context, size_t size, Handle stream) {
  for (const auto &[address, context] : {std::pair(to, to_context), std::pair(from, from_context)}) {
    require(find_extent(address) && find_extent(address)->device == device_of(context), invalid_value);
  }
  enqueue(stream, [=] { std::memmove((void *)to, (void *)from, size); });
}

// Calls `copy_row` with each row's destination and source.
template <class Box, class CopyRow>
void for_rows(const Box &box, CopyRow copy_row) {
  for (size_t z = 0; z < box.Depth; z++) {
    for (size_t y = 0; y < box.Height; y++) {
      copy_row(box.dstDevice + ((box.dstZ + z) * box.dstHeight + box.dstY + y) * box.dstPitch + box.dstXInBytes,
               box.srcDevice + ((box.srcZ + z) * box.srcHeight + box.srcY + y) * box.srcPitch + box.srcXInBytes);
    }
  }
}

void copy_box_async(const CUDA_MEMCPY3D_v2 *box, Handle stream) {
  for_rows(*box, [&](Address to, Address from) { copy_async(to, from, box->WidthInBytes, stream); });
}

void copy_box_peer_async(const CUDA_MEMCPY3D_PEER *box, Handle stream) {
  for_rows(*box, [&](Address to, Address from) {
    copy_peer_async(to, Handle(box->dstContext), from, Handle(box->srcContext), box->WidthInBytes, stream);
  });
}

void copy_rows_async(const CUDA_MEMCPY2D_v2 *rows, Handle stream) {
  for (size_t y = 0; y < rows->Height; y++) {
    copy_async(rows->dstDevice + (rows->dstY + y) * rows->dstPitch + rows->dstXInBytes,
               rows->srcDevice + (rows->srcY + y) * rows->srcPitch + rows->srcXInBytes, rows->WidthInBytes, stream);
  }
}

// Queues a copy on the legacy stream, and waits for it.
template <class Function, class... Arguments>
CUresult call_and_wait(Function function, Arguments... arguments) {
  const CUresult queued = call(function, arguments..., 0);
  return queued ? queued : call(synchronize_stream, 0);
}

}  // namespace

ENTRY(cuMemcpyDtoD, _v2, 3020, (CUdeviceptr to, CUdeviceptr from, size_t size)) { return call(copy, to, from, size); }
STREAM_ENTRY(cuMemcpyDtoDAsync, _v2, 3020, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream), copy_async,
             to, from, size, stream)
ENTRY(cuMemcpy2D, _v2, 3020, (const CUDA_MEMCPY2D *rows)) { return call_and_wait(copy_rows_async, rows); }
STREAM_ENTRY(cuMemcpy3DAsync, _v2, 3020, (const CUDA_MEMCPY3D *box, CUstream stream), copy_box_async, box, stream)

ENTRY(cuMemcpyPeer, , 4000, (CUdeviceptr to, CUcontext into, CUdeviceptr from, CUcontext out_of, size_t size)) {
  return call_and_wait(copy_peer_async, to, into, from, out_of, size);
}
STREAM_ENTRY(cuMemcpyPeerAsync, , 4000,
             (CUdeviceptr to, CUcontext into, CUdeviceptr from, CUcontext out_of, size_t size, CUstream stream),
             copy_peer_async, to, into, from, out_of, size, stream)
ENTRY(cuMemcpy3DPeer, , 4000, (const CUDA_MEMCPY3D_PEER *box)) { return call_and_wait(copy_box_peer_async, box); }
STREAM_ENTRY(cuMemcpy3DPeerAsync, , 4000, (const CUDA_MEMCPY3D_PEER *box, CUstream stream), copy_box_peer_async, box,
             stream)
