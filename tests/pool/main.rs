//! Pools on the simulated driver, which flags any reuse or unmapping under unfinished work.

mod boundary;
mod captures;
mod changing_sizes;
mod controls;
mod errors;
mod exchange;
mod fallback;
mod host_functions;
mod large_pages;
mod model;
mod range;
mod reallocate;
mod rig;
mod space;
mod streams;
mod tags;
mod threads;
mod traps;
mod views;
mod waits;
