//! The table of all options. Each row generates an option's field, default, key, flag and line in the docs.

use std::path::PathBuf;
use std::time::Duration;

use super::value::Value;
use super::{Backend, PageMode, Size, SizeRange};

pub struct OptionRow {
    pub key: &'static str,
    pub placeholder: &'static str,
    /// Whether the key without a value means `true`.
    pub is_switch: bool,
    /// The default, in words.
    pub default: &'static str,
    pub help: &'static str,
    pub(super) read: fn(&mut Options, &str) -> Result<(), String>,
    pub(super) write: fn(&Options) -> Option<String>,
    pub(super) reset: fn(&mut Options),
}

macro_rules! options {
    ($($key:ident: $type:ty $(where $range:literal..=$end:literal)? = $value:expr, $default:literal, $help:literal;)*) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Options {
            $(#[doc = $help] pub $key: $type,)*
        }

        impl Default for Options {
            fn default() -> Self {
                Self { $($key: $value,)* }
            }
        }

        pub const OPTIONS: &[OptionRow] = &[$(OptionRow {
            key: stringify!($key),
            placeholder: <$type>::PLACEHOLDER,
            is_switch: <$type>::IS_SWITCH,
            default: $default,
            help: $help,
            read: |options, text| {
                let value = <$type as Value>::read(text)?;
                $(if !($range..=$end).contains(&value) {
                    return Err(format!("choose from {} to {}", $range, $end));
                })?
                options.$key = value;
                Ok(())
            },
            write: |options| Value::write(&options.$key),
            reset: |options| options.$key = $value,
        },)*];
    };
}

// key: type = default, the default in words, help. `UPDATE_DOCS=1 cargo test --lib options` rewrites the docs.
options! {
    backend: Option<Backend> = None, "the GPU driver that is installed",
        "Whose memory to manage. `host` is ordinary RAM, and is never chosen for you.";
    device: Option<i32> = None, "the current device",
        "The device's ordinal.";
    limit: Option<Size> = None, "all of the device",
        "The most physical device memory that the pool holds.";
    host_limit: Option<Size> = None, "RAM less 4 GiB, or half of RAM up to 8 GiB",
        "The most pinned host memory that the pool holds. A percentage is of RAM, within a cgroup's limit.";
    reserve: Size = Size::Bytes(0), "0",
        "Device memory to map when the pool is created.";
    headroom: Option<Size> = None, "0.5%, at most 96 MiB",
        "Device memory to leave free for modules, kernel stacks and other libraries.";
    max_idle: Option<Size> = None, "no cap",
        "The most idle memory that the pool keeps; the rest goes back to the driver. Device and pinned memory count apart, so it may keep this much of each.";
    trim_after: Option<Duration> = None, "never",
        "Give idle memory back once the pool has had no call for this long, as in `30s` or `500ms`. It is for a GPU that is shared.";
    max_arenas: usize where 2..=1280 = 1280, "1280",
        "The most streams that have an arena at once, from 2 to 1280. Past 128, the pool adds arenas only for streams that keep coming back.";
    max_unclean: Option<Size> = None, "no hard bound",
        "Freed bytes still waiting for the GPU past which the pool waits rather than grows, however long that takes.";
    pages: PageMode = PageMode::Auto, "auto",
        "Take device memory through the virtual memory API, or as slabs from plain allocations.";
    host_pages: PageMode = PageMode::Auto, "auto",
        "The same choice for pinned host memory.";
    max_page: Option<Size> = None, "a 4096th of the limit, from 2 to 20 MiB; more in a large reserve",
        "The largest page. Large pages are quicker to map, but one live block keeps all of a page from other use, and splitting one waits for the GPU. `2MiB` gives the tightest fit.";
    free_waits: bool = false, "false",
        "A free with no stream, a pop and a release of everything wait for the GPU, as `cudaFree` does.";
    late_frees: bool = true, "true",
        "A stack block may be freed after its pop. With `false` the program promises never to, and every early free releases its block.";
    peers: Vec<i32> = Vec::new(), "none",
        "Other devices that may access the pool's memory, as in `1+2+3`.";
    membarrier: bool = true, "true",
        "Speed up calls with the Linux system call of this name. To avoid it, turn it off for every pool of the process.";
    fallback: bool = false, "false",
        "When the device is full, use host memory rather than fail.";
    working_headroom: Size = Size::Bytes(32 << 20), "32 MiB",
        "With `fallback`, device memory that working and device-only blocks leave free, on top of `headroom`.";
    texture_headroom: Size = Size::Bytes(128 << 20), "128 MiB",
        "The same for textures and images.";
    ram_headroom: Size = Size::per_mille(20), "2%",
        "Available RAM that blocks going to the host must leave, so that the system does not swap.";
    pitch_alignment: usize where 1..=65536 = 512, "512",
        "The rows of a pitched block are padded to a multiple of this many bytes.";
    whole_blocks: Option<bool> = None, "true once an MPI or UCX library is loaded",
        "Preload only: cache the driver's own allocations unsplit, for RDMA, and for IPC with processes that are not preloaded.";
    stream_ordered: bool = true, "true",
        "Preload only: serve `cudaMallocAsync` from the pool. With `false` the driver's own pools serve it.";
    pass_through: Option<SizeRange> = None, "none",
        "Preload only: sizes to leave to the driver, as in `1MiB..1GiB`, `..4KiB` or `10%..`.";
    summary: bool = false, "false",
        "Preload only: at exit, print the calls pooled and passed on, and the peaks.";
    trace: Option<PathBuf> = None, "none",
        "Write every call to this file, in RMM's CSV format. `%p` is the process id, and `%d` the device.";
    dump: Option<PathBuf> = None, "none",
        "When memory runs out, write the pool's whole state to this file as JSON. `%p` and `%d` work here too.";
    call_stacks: bool = false, "false",
        "Note the call stack of every allocation, for the out-of-memory message, the leak report, snapshots and traces.";
    leak_report: bool = false, "false",
        "Log the blocks that are still live when the pool is destroyed, or the process exits.";
    guard_bytes: bool = false, "false",
        "Put a pattern after each block, and report a block whose free finds it changed. Frees wait for the GPU.";
    poison: bool = false, "false",
        "Fill new and freed blocks with patterns, and report a write to a freed one. Frees wait for the GPU.";
    guard_pages: bool = false, "false",
        "Give each block pages of its own and an unmapped one after it, so that an overrun or a late use faults.";
    nvtx: bool = false, "false",
        "Under compute-sanitizer, tell it the bounds of every block. The pool then uses slabs.";
}
