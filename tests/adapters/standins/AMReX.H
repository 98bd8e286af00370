// Stands in for AMReX's header of this name, as it behaves with amrex.throw_exception=1.
#pragma once

#include <stdexcept>

namespace amrex {
inline void Abort(const char* message) { throw std::runtime_error(message); }
}  // namespace amrex
