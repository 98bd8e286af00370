// The AMReX arena in AMReX's own containers. Its build in conda-forge runs on the CPU.
#include <AMReX_Config.H>
// The package does not bring the headers that its SIMD templates need, and nothing here uses those.
#undef AMREX_USE_SIMD

#include <AMReX_GpuAllocators.H>
#include <AMReX_GpuElixir.H>
#include <AMReX_MultiFab.H>
#include <AMReX_PODVector.H>
#include <AMReX_ParmParse.H>

#include "adapters/amrex_cases.hpp"
#include "docs/hosts/amrex.h"

void start_amrex() {
  int count = 0;
  char** arguments = nullptr;
  amrex::Initialize(count, arguments, true, amrex::mpidatatypes::MPI_COMM_WORLD, [] {
    amrex::ParmParse settings("amrex");
    settings.add("throw_exception", true);
    settings.add("signal_handling", false);
    settings.add("verbose", 0);
  });
}

CASE(the_page_puts_a_multifab_on_the_pool_over_many_regrids) {
  start_amrex();
  const int components = 2, ghosts = 1;
  for (int regrid = 0; regrid < 20; ++regrid) {
    amrex::BoxArray boxes(amrex::Box(amrex::IntVect(0), amrex::IntVect(31 + regrid)));
    boxes.maxSize(16);
    const amrex::DistributionMapping owners(boxes);
#include "docs/hosts/amrex.inc"
    field.setVal(3);
    field.FillBoundary();
    CHECK_EQ(field.sum(1), 3.0 * static_cast<double>(boxes.numPts()));
    CHECK_GE(arena.get_pool().stats().live_bytes, static_cast<std::size_t>(boxes.numPts()) * components * sizeof(amrex::Real));
  }
  CHECK_EQ(gpuarena::pool::default_pool().stats().live_blocks, 0u);
}

CASE(a_vector_grows_sees_exhaustion_and_goes_on) {
  gpuarena::amrex_arena arena(small_amrex_pool());
  amrex::PODVector<int, amrex::PolymorphicArenaAllocator<int>> values;
  values.setArena(&arena);
  for (int i = 0; i < 100000; ++i) values.push_back(i);
  CHECK_THROWS(amrex::RuntimeError, "limit", values.reserve(16 * harness::MiB));
  values.shrink_to_fit();
  CHECK(values[99999] == 99999 && arena.get_pool().block_info(values.data()).size == 100000 * sizeof(int));
}

CASE(an_elixir_frees_through_the_arena) {
  gpuarena::amrex_arena arena(small_amrex_pool());
  amrex::Elixir(arena.alloc(32 * harness::MiB), &arena).clear();
  CHECK_EQ(arena.freeUnused(), 32 * harness::MiB);
}
