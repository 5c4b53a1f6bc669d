// What the shim asks about a stream. A handle that is passed here must be that of a stream that exists.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <optional>

namespace segalloc_torch {

// PyTorch never destroys its own streams, and gives them the id 0 or an odd one. The id of any other is its handle.
inline bool isExternal(c10::cuda::CUDAStream stream) { return stream.id() != 0 && stream.id() % 2 == 0; }

// Returns the id of the capture that a stream is in, if any.
inline std::optional<unsigned long long> captureOf(cudaStream_t stream) {
  auto status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  if (stream) C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, &id));
  return status == cudaStreamCaptureStatusNone ? std::nullopt : std::optional(id);
}

// Returns a number that tells apart the streams that have had one handle. To ask for it would break a capture.
inline std::optional<unsigned long long> serialOf(cudaStream_t stream) {
  if (captureOf(stream)) return std::nullopt;
  unsigned long long serial = 0;
  C10_CUDA_CHECK(cudaStreamGetId(stream, &serial));
  return serial;
}

}  // namespace segalloc_torch
